# shellcheck shell=bash
# Sourced by the scripts beside it: installs what a fresh machine lacks.

# package_of COMMAND MANAGER
package_of() {
    case "$1:$2" in
        ip:dnf | ss:dnf) echo iproute ;;
        tc:dnf) echo iproute-tc ;;
        ip:* | ss:* | tc:*) echo iproute2 ;;
        nft:*) echo nftables ;;
        dnsmasq:apt-get) echo dnsmasq-base ;;
        aarch64-linux-gnu-gcc:apt-get) echo gcc-aarch64-linux-gnu libc6-dev-arm64-cross ;;
        x86_64-w64-mingw32-gcc:apt-get) echo gcc-mingw-w64-x86-64-win32 ;;
        cc:apt-get | c++:apt-get) echo build-essential ;;
        cc:apk | c++:apk) echo build-base ;;
        c++:dnf | c++:zypper) echo gcc-c++ ;;
        cc:* | c++:*) echo gcc ;;
        setpriv:apk) echo setpriv ;;
        setpriv:* | unshare:*) echo util-linux ;;
        iperf3:zypper) echo iperf ;;
        shellcheck:dnf | shellcheck:zypper) echo ShellCheck ;;
        *) echo "$1" ;;
    esac
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# install_packages MANAGER PACKAGE...
install_packages() {
    local manager=$1
    shift
    case "$manager" in
        apt-get)
            as_root apt-get update -qq
            as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
            ;;
        dnf) as_root dnf install -y "$@" ;;
        zypper) as_root zypper --non-interactive install "$@" ;;
        pacman) as_root pacman -S --needed --noconfirm "$@" ;;
        apk) as_root apk add "$@" ;;
    esac
}

# require COMMAND...: installs the packages of those that are missing, or exits and names them.
require() {
    local PATH="$PATH:/usr/sbin:/sbin" command manager='' names packages=()
    for command in apt-get dnf zypper pacman apk; do
        if command -v "$command" >/dev/null; then
            manager=$command
            break
        fi
    done
    for command in "$@"; do
        command -v "$command" >/dev/null && continue
        read -ra names <<<"$(package_of "$command" "$manager")"
        packages+=("${names[@]}")
    done
    [ "${#packages[@]}" = 0 ] && return

    if [ -n "$manager" ] && { [ "$(id -u)" = 0 ] || command -v sudo >/dev/null; }; then
        echo "Installing ${packages[*]} with $manager." >&2
        install_packages "$manager" "${packages[@]}" && return
    fi
    echo "These packages are missing: ${packages[*]}. Install them as root, then run this again." >&2
    exit 1
}

if [ "$(uname -s)" != Linux ]; then
    echo "mpstack's daemon and lab need Linux." >&2
    exit 1
fi
PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
if ! command -v cargo >/dev/null; then
    echo "Rust is missing: install it from https://rustup.rs, then run this again." >&2
    exit 1
fi
