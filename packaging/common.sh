# shellcheck shell=bash
# Sourced by the scripts beside it, which run from the project's root.

umask 022
built=${CARGO_TARGET_DIR:-target}
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# The same commit gives the same archives.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export built version SOURCE_DATE_EPOCH

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# archive FOLDER TAR_ARGUMENT...: prints a tar archive whose files are root's.
archive() {
    tar -C "$1" --create --sort=name --owner=root:0 --group=root:0 --mode=go-w,a+rX \
        --mtime="@$SOURCE_DATE_EPOCH" "${@:2}"
}

sha256() {
    sha256sum <"$1" | cut -d' ' -f1
}
