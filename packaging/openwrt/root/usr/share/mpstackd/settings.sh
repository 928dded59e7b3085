# shellcheck shell=dash
# Turns /etc/config/mpstackd, and what netifd says of the networks, into the daemon's config file.

RENDERED=/var/etc/mpstackd.toml
# The networks that have had a default route since the boot, so that a dead one stays in the status.
SEEN=/var/run/mpstackd.links
# The routes that `add_routes` makes have this metric plus their interface's index.
METRIC=6400000

# A TOML string.
quoted() {
    printf '"%s"' "$(printf %s "$1" | tr '\r\n' '  ' | sed 's/[\\"]/\\&/g')"
}

item() {
    printf '%s, ' "$(quoted "$1")"
}

# setting SECTION KEY: prints its line, if it is set. UCI has only strings.
setting() {
    local value length
    config_get value "$1" "$2"
    config_get length "$1" "${2}_LENGTH"
    [ -n "$value" ] || return 0
    if [ -n "$length" ]; then
        printf '%s = [%s]\n' "$2" "$(config_list_foreach "$1" "$2" item)"
        return
    fi
    case "$2" in
        transparent_host | backup | metered | overflow | interactive | datagrams | offload | checksum)
            case $(get_bool "$value") in
                1) value=true ;;
                0) value=false ;;
                *) value=$(quoted "$value") ;;
            esac
            ;;
        name) value=$(quoted "$value") ;;
        *) case "$value" in *[!0-9]*) value=$(quoted "$value") ;; esac ;;
    esac
    printf '%s = %s\n' "$2" "$value"
}

keys_of() {
    uci -q show "mpstackd.$1" | sed -n 's/^mpstackd\.[^.=]*\.\([A-Za-z0-9_]*\)=.*/\1/p'
}

# ask_netifd CONDITION FIELD: that field of each network for which the condition holds.
ask_netifd() {
    printf %s "$networks" | jsonfilter -q -e "@.interface[$1].$2"
}

# A network that is down may have no device yet, and a name that is no network's is a device's.
device_of() {
    local device
    device=$(ask_netifd "@.interface='$1'" l3_device || ask_netifd "@.interface='$1'" device)
    printf %.15s "${device:-$1}"
}

# routed TARGET: the networks with such a default route, but for tunnels over the others.
routed() {
    ask_netifd "@.route[@.target='$1' && @.mask=0 && !@.table] && @.proto!='wireguard' && @.proto!='6in4'" interface
}

# Networks have the same metric unless they are given one, and the kernel then keeps only one's route.
add_routes() {
    local network device gateway
    for network in $(routed 0.0.0.0); do
        device=$(device_of "$network")
        ip -4 route show dev "$device" | grep -q '^default' && continue
        gateway=$(ask_netifd "@.interface='$network'" "route[@.target='0.0.0.0' && @.mask=0].nexthop" | head -n 1)
        ip -4 route add default via "$gateway" dev "$device" metric $((METRIC + $(cat "/sys/class/net/$device/ifindex")))
    done
}

remove_routes() {
    local metric
    for metric in $(ip -4 route show | sed -n 's/^default.* metric \([0-9]*\).*/\1/p'); do
        [ $((metric / 100000)) != $((METRIC / 100000)) ] || ip -4 route del default metric "$metric"
    done
}

# link NETWORK [SECTION]: prints its table, unless its device is taken, as wan6's is by wan.
link() {
    local device enabled key name
    device=$(device_of "$1")
    case "$taken" in *" $device "*) return ;; esac
    taken="$taken$device "
    config_get_bool enabled "${2:-none}" enabled 1
    [ "$enabled" = 1 ] || return 0
    # A modem's addresses belong to networks that netifd makes, such as wwan_4.
    config_get name "${2:-none}" name "${1%_[46]}"
    printf '\n[[path]]\ninterface = %s\nname = %s\n' "$(quoted "$device")" "$(quoted "$name")"
    for key in ${2:+$(keys_of "$2")}; do
        case "$key" in enabled | interface | name) ;; *) setting "$2" "$key" ;; esac
    done
    echo "Link:   $name ($device)" >&3
    has_link=1
}

path_section() {
    local network
    config_get network "$1" interface
    [ -z "$network" ] || link "$network" "$1"
}

print_config() {
    local key network lans seen device taken=' ' has_link=''
    echo '# Made from /etc/config/mpstackd.'
    echo 'role = "client"'
    echo 'allow_absent_paths = true'
    # /var is RAM here.
    keys_of main | grep -qx state_dir || echo 'state_dir = "/etc/mpstackd/state"'
    for key in $(keys_of main); do
        case "$key" in enabled | transparent | allow_absent_paths) ;; *) setting main "$key" ;; esac
    done
    config_get lans main transparent
    printf 'transparent = ['
    for network in $lans; do
        device=$(device_of "$network")
        taken="$taken$device "
        item "$device"
        echo "LAN:    $network ($device)" >&3
    done
    echo ']'

    config_foreach path_section path
    seen=$(cat "$SEEN" 2>/dev/null; routed 0.0.0.0; routed ::)
    echo "$seen" | sort -u >"$SEEN"
    while read -r network; do
        [ -z "$(ask_netifd "@.interface='$network'" interface)" ] || link "$network"
    done <"$SEEN"
    # With no link named, the daemon would take even one that is switched off here.
    [ -n "$has_link" ] || printf '\n[[path]]\ninterface = "wan"\n'
}

# Prints the LANs and the links. It fails, and keeps the last file, if the daemon would refuse the new one.
render() {
    local networks problem draft="$RENDERED.new"
    networks=$(ubus call network.interface dump) || return
    config_load mpstackd
    mkdir -p "${RENDERED%/*}"
    print_config 3>&1 >"$draft"
    if ! problem=$(mpstackd check --config "$draft" 2>&1 >/dev/null); then
        echo "/etc/config/mpstackd is refused: $(echo "$problem" | sed 's/^error: [^ ]* \(line [0-9]*: \)*//')" >&2
        return 1
    fi
    mv "$draft" "$RENDERED"
    add_routes
}
