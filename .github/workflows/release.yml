name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  macos:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - run: cargo build --locked --profile fast -p mpstackd
      - run: cp target/fast/mpstackd "mpstackd_${GITHUB_REF_NAME#v}_macos_aarch64"
      - uses: actions/upload-artifact@v4
        with:
          name: macos
          path: mpstackd_*_macos_aarch64

  release:
    needs: macos
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: sudo apt-get update && sudo apt-get install -y debian-archive-keyring
      - run: rustup toolchain install
      - run: packaging/release
      - uses: actions/download-artifact@v4
        with:
          name: macos
          path: target/dist
      - run: cd target/dist && sha256sum mpstackd* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md target/dist/*
        env:
          GH_TOKEN: ${{ github.token }}
