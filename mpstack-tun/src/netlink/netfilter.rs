//! Two of netfilter's netlink services: logged packets, and conntrack entries.
//!
//! The numbers are those of `linux/netfilter/nfnetlink_log.h` and `nfnetlink_conntrack.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NetlinkSerializable,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{Netlink, attribute, messages};
use crate::{Ends, Protocol, sys};

const CT_NEW: i32 = 0;
const CT_GET: i32 = 1;
const CT_DELETE: i32 = 2;
const CT_GET_STATS: i32 = 5;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_NAT_DST: u16 = 13;
const CTA_ZONE: u16 = 18;
const CTA_LABELS: u16 = 22;
const CTA_NAT_PROTO: u16 = 3;
const CTA_PROTONAT_PORT_MIN: u16 = 1;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
/// `CTA_PROTO_ICMP*_ID`, `_TYPE` and `_CODE`.
const ICMP_KINDS: [u16; 3] = [4, 5, 6];
const ICMPV6_KINDS: [u16; 3] = [7, 8, 9];
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
/// Each for the original direction, and for the reply.
const CTA_PROTOINFO_TCP_WSCALE: [u16; 2] = [2, 3];
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];
/// `CTA_IP_*_SRC`, `CTA_IP_*_DST` and `CTA_NAT_*_MINIP`.
const IPV4_KINDS: [u16; 3] = [1, 2, 1];
const IPV6_KINDS: [u16; 3] = [3, 4, 4];

/// `IPS_SEEN_REPLY | IPS_CONFIRMED`.
const ANSWERED: u32 = 0x02 | 0x08;
const TCP_CONNTRACK_SYN_SENT: u8 = 1;
const TCP_CONNTRACK_ESTABLISHED: u8 = 3;
/// `IP_CT_TCP_FLAG_WINDOW_SCALE | IP_CT_TCP_FLAG_BE_LIBERAL`.
const SCALED_AND_LIBERAL: u8 = 0x01 | 0x08;
/// RFC 7323 2.3.
const MAX_WINDOW_SCALE: u8 = 14;
/// Seconds until the handshake's last ACK must have come, as `nf_conntrack_tcp_timeout_syn_recv`.
const HANDSHAKE_TIMEOUT: u32 = 60;
/// As `nf_conntrack_udp_timeout`. The first packet replaces it with the host's own setting.
const DATAGRAM_TIMEOUT: u32 = 30;

/// Log groups to choose from: more than all stacks need, and far from ulogd's.
const LOG_GROUPS: Range<u16> = 0x6d70..0x6df0;

/// `struct nfgenmsg`, which starts every message.
const HEADER_LEN: usize = 4;
/// The longest attribute, with the other attributes of its message.
const LOG_BUFFER: usize = 68 * 1024;
/// Holds a burst of some thousand SYNs.
const LOG_SOCKET_BUFFER: usize = 4 << 20;

struct Request {
    kind: u16,
    payload: Vec<u8>,
}

impl Request {
    fn new(subsystem: i32, kind: i32, family: i32, id: u16, attributes: &[Vec<u8>]) -> Self {
        let [high, low] = id.to_be_bytes();
        let header = [family as u8, libc::NFNETLINK_V0 as u8, high, low];
        Self {
            kind: (subsystem << 8 | kind) as u16,
            payload: [&header[..], &attributes.concat()].concat(),
        }
    }
}

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

fn plain(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    plain(kind | NLA_F_NESTED, &attributes.concat())
}

fn address(kind: u16, ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => plain(kind, &ip.octets()),
        IpAddr::V6(ip) => plain(kind, &ip.octets()),
    }
}

/// Receives the packets of `log group N` rules. It never blocks.
#[derive(Debug)]
pub(crate) struct PacketLog {
    pub group: u16,
    netlink: Netlink,
}

/// A packet that a rule has logged.
pub(crate) struct Logged<'a> {
    pub prefix: &'a str,
    pub mark: u32,
    /// Its sender's, if it has just arrived by Ethernet or WiFi.
    pub hardware_address: Option<[u8; 6]>,
    pub packet: &'a [u8],
}

impl PacketLog {
    /// Takes a group that nobody else has.
    pub(crate) fn open() -> io::Result<Self> {
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        let mut attempts = LOG_GROUPS.map(Self::open_group);
        let free = attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken));
        free.unwrap_or(Err(io::ErrorKind::ResourceBusy.into()))
    }

    fn open_group(group: u16) -> io::Result<Self> {
        let mut netlink = Netlink::open_for(NETLINK_NETFILTER)?;
        let whole_packets = [0, 0, 0, 0, libc::NFULNL_COPY_PACKET as u8, 0];
        let settings = [
            plain(
                libc::NFULA_CFG_CMD as u16,
                &[libc::NFULNL_CFG_CMD_BIND as u8],
            ),
            plain(libc::NFULA_CFG_MODE as u16, &whole_packets),
            plain(libc::NFULA_CFG_QTHRESH as u16, &1u32.to_be_bytes()),
        ];
        let (subsystem, kind) = (libc::NFNL_SUBSYS_ULOG, libc::NFULNL_MSG_CONFIG);
        let request = Request::new(subsystem, kind, libc::AF_UNSPEC, group, &settings);
        netlink.request(request, 0, |_| {})?;
        netlink.socket.set_non_blocking(true)?;
        netlink.socket.set_no_enobufs(true)?;
        sys::set_buffer_sizes(&netlink.socket, LOG_SOCKET_BUFFER)?;
        netlink.buffer.reserve(LOG_BUFFER);
        Ok(Self { group, netlink })
    }

    /// Reads once, and calls `each` with every packet.
    pub(crate) fn receive(&mut self, each: impl FnMut(Logged<'_>)) -> io::Result<()> {
        let Netlink { socket, buffer, .. } = &mut self.netlink;
        buffer.clear();
        socket.recv(buffer, 0)?;
        let logged = messages(buffer).filter_map(|message| Logged::parse(message.payload()));
        logged.for_each(each);
        Ok(())
    }
}

impl<'a> Logged<'a> {
    pub(super) fn parse(payload: &'a [u8]) -> Option<Self> {
        let attributes = payload.get(HEADER_LEN..)?;
        let prefix = attribute(attributes, libc::NFULA_PREFIX as u16)?;
        let mark = attribute(attributes, libc::NFULA_MARK as u16).and_then(<[u8]>::first_chunk);
        Some(Self {
            prefix: str::from_utf8(prefix).ok()?.trim_end_matches('\0'),
            mark: mark.map_or(0, |mark| u32::from_be_bytes(*mark)),
            hardware_address: match attribute(attributes, libc::NFULA_HWADDR as u16) {
                // Its length, and padding.
                Some([0, 6, _, _, address @ ..]) => address.first_chunk().copied(),
                _ => None,
            },
            packet: attribute(attributes, libc::NFULA_PAYLOAD as u16)?,
        })
    }
}

impl AsFd for PacketLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.netlink.socket.as_fd()
    }
}

/// A flow for conntrack to track, whose inner end has opened it.
pub(crate) struct NewEntry {
    pub ends: Ends,
    /// Where its packets go in place of the outer end.
    pub translated_to: SocketAddr,
    pub mark: u32,
    pub label: Option<u8>,
    /// Its handshake is still to come, and either end may begin it.
    pub is_opening: bool,
}

fn family_and_kinds(flow: Ends) -> (i32, [u16; 3]) {
    match flow.inner {
        SocketAddr::V4(_) => (libc::AF_INET, IPV4_KINDS),
        SocketAddr::V6(_) => (libc::AF_INET6, IPV6_KINDS),
    }
}

/// `direction` is `CTA_TUPLE_ORIG` or `CTA_TUPLE_REPLY`.
fn tuple(direction: u16, flow: Ends) -> Vec<u8> {
    let is_reply = direction == CTA_TUPLE_REPLY;
    let (from, to) = match is_reply {
        true => (flow.outer, flow.inner),
        false => (flow.inner, flow.outer),
    };
    let ports = |protocol: i32| {
        vec![
            plain(CTA_PROTO_NUM, &[protocol as u8]),
            plain(CTA_PROTO_SRC_PORT, &from.port().to_be_bytes()),
            plain(CTA_PROTO_DST_PORT, &to.port().to_be_bytes()),
        ]
    };
    let echo = |protocol: i32, [id, kind, code]: [u16; 3], types: [u8; 2]| {
        vec![
            plain(CTA_PROTO_NUM, &[protocol as u8]),
            plain(id, &flow.inner.port().to_be_bytes()),
            plain(kind, &[types[usize::from(is_reply)]]),
            plain(code, &[0]),
        ]
    };
    let transport = match flow.protocol {
        Protocol::Tcp => ports(libc::IPPROTO_TCP),
        Protocol::Udp => ports(libc::IPPROTO_UDP),
        Protocol::Ping if from.is_ipv4() => echo(libc::IPPROTO_ICMP, ICMP_KINDS, [8, 0]),
        Protocol::Ping => echo(libc::IPPROTO_ICMPV6, ICMPV6_KINDS, [128, 129]),
    };
    let (_, [source, destination, _]) = family_and_kinds(flow);
    let ips = [address(source, from.ip()), address(destination, to.ip())];
    let parts = [
        nested(CTA_TUPLE_IP, &ips),
        nested(CTA_TUPLE_PROTO, &transport),
    ];
    nested(direction, &parts)
}

/// Edits the kernel's table of connections.
#[derive(Debug)]
pub(crate) struct Conntrack(Netlink);

impl Conntrack {
    /// Fails if the kernel lacks the service.
    pub(crate) fn open() -> io::Result<Self> {
        let mut netlink = Netlink::open_for(NETLINK_NETFILTER)?;
        let subsystem = libc::NFNL_SUBSYS_CTNETLINK;
        let request = Request::new(subsystem, CT_GET_STATS, libc::AF_UNSPEC, 0, &[]);
        netlink.request(request, 0, |_| {})?;
        Ok(Self(netlink))
    }

    /// Fails with `AlreadyExists` if the flow has an entry.
    ///
    /// Conntrack never sees the inner end's SYN, so a TCP entry has the widest windows.
    pub(crate) fn create(&mut self, new: &NewEntry) -> io::Result<()> {
        let (flow, to) = (new.ends, new.translated_to);
        let (family, [.., translated]) = family_and_kinds(flow);
        let mut entry = vec![tuple(CTA_TUPLE_ORIG, flow), tuple(CTA_TUPLE_REPLY, flow)];
        if to != flow.outer {
            let mut target = vec![address(translated, to.ip())];
            let port = [plain(CTA_PROTONAT_PORT_MIN, &to.port().to_be_bytes())];
            target.extend((to.port() != flow.outer.port()).then(|| nested(CTA_NAT_PROTO, &port)));
            entry.push(nested(CTA_NAT_DST, &target));
        }
        entry.extend((new.mark != 0).then(|| plain(CTA_MARK, &new.mark.to_be_bytes())));
        entry.extend(
            new.label
                .map(|bit| plain(CTA_LABELS, &(1u128 << bit).to_ne_bytes())),
        );
        let mut timeout = DATAGRAM_TIMEOUT;
        if flow.protocol == Protocol::Tcp {
            let state = match new.is_opening {
                true => TCP_CONNTRACK_SYN_SENT,
                false => TCP_CONNTRACK_ESTABLISHED,
            };
            let mut tcp = vec![plain(CTA_PROTOINFO_TCP_STATE, &[state])];
            tcp.extend(CTA_PROTOINFO_TCP_WSCALE.map(|kind| plain(kind, &[MAX_WINDOW_SCALE])));
            // The flags, and the mask of those to set.
            tcp.extend(CTA_PROTOINFO_TCP_FLAGS.map(|kind| plain(kind, &[SCALED_AND_LIBERAL; 2])));
            entry.push(nested(CTA_PROTOINFO, &[nested(CTA_PROTOINFO_TCP, &tcp)]));
            timeout = HANDSHAKE_TIMEOUT;
        }
        entry.push(plain(CTA_TIMEOUT, &timeout.to_be_bytes()));
        let request = Request::new(libc::NFNL_SUBSYS_CTNETLINK, CT_NEW, family, 0, &entry);
        self.0.request(request, NLM_F_CREATE | NLM_F_EXCL, |_| {})
    }

    /// Has the firewall see a flow as established although nothing has answered it.
    pub(crate) fn establish(&mut self, flow: Ends) -> io::Result<()> {
        let (family, _) = family_and_kinds(flow);
        let change = [
            tuple(CTA_TUPLE_ORIG, flow),
            plain(CTA_STATUS, &ANSWERED.to_be_bytes()),
        ];
        let request = Request::new(libc::NFNL_SUBSYS_CTNETLINK, CT_NEW, family, 0, &change);
        self.0.request(request, 0, |_| {})
    }

    /// The entries that `is_wanted` picks.
    pub(crate) fn list(&mut self, is_wanted: impl Fn(&Entry) -> bool) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let all = Request::new(libc::NFNL_SUBSYS_CTNETLINK, CT_GET, libc::AF_UNSPEC, 0, &[]);
        self.0.exchange(all, NLM_F_DUMP, |payload| {
            entries.extend(Entry::parse(payload).filter(&is_wanted));
        })?;
        Ok(entries)
    }

    /// Deletes the entry of a flow, by the ends that its first packet had.
    pub(crate) fn delete(&mut self, flow: Ends) -> io::Result<()> {
        let ((family, _), key) = (family_and_kinds(flow), [tuple(CTA_TUPLE_ORIG, flow)]);
        let request = Request::new(libc::NFNL_SUBSYS_CTNETLINK, CT_DELETE, family, 0, &key);
        self.0.request(request, 0, |_| {})
    }

    /// Deletes the entries that `is_dead` picks.
    pub(crate) fn forget(&mut self, is_dead: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let subsystem = libc::NFNL_SUBSYS_CTNETLINK;
        for entry in self.list(is_dead)? {
            let deletion = Request::new(subsystem, CT_DELETE, entry.family, 0, &entry.key);
            match self.0.request(deletion, 0, |_| {}) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                deleted => deleted?,
            }
        }
        Ok(())
    }
}

/// One connection in conntrack's table.
pub(crate) struct Entry {
    family: i32,
    /// The source of each direction, which is the address before any translation.
    pub ends: [IpAddr; 2],
    pub labels: u128,
    /// If it is TCP, its ends as its answers have them.
    pub connection: Option<Ends>,
    /// The attributes that name it.
    key: Vec<Vec<u8>>,
}

impl Entry {
    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let attributes = payload.get(HEADER_LEN..)?;
        let original = attribute(attributes, CTA_TUPLE_ORIG)?;
        let reply = attribute(attributes, CTA_TUPLE_REPLY)?;
        let source = |tuple| {
            let ips = attribute(tuple, CTA_TUPLE_IP)?;
            match attribute(ips, IPV4_KINDS[0]) {
                Some(ip) => ip.first_chunk::<4>().copied().map(IpAddr::from),
                None => {
                    (attribute(ips, IPV6_KINDS[0])?.first_chunk::<16>().copied()).map(IpAddr::from)
                }
            }
        };
        let mut key = vec![plain(CTA_TUPLE_ORIG | NLA_F_NESTED, original)];
        key.extend(attribute(attributes, CTA_ZONE).map(|zone| plain(CTA_ZONE, zone)));
        let labels = attribute(attributes, CTA_LABELS).and_then(<[u8]>::first_chunk);
        let connection = || {
            let transport = attribute(reply, CTA_TUPLE_PROTO)?;
            let port = |kind| {
                attribute(transport, kind)?
                    .first_chunk()
                    .copied()
                    .map(u16::from_be_bytes)
            };
            (attribute(transport, CTA_PROTO_NUM)? == [libc::IPPROTO_TCP as u8]).then_some(Ends {
                protocol: Protocol::Tcp,
                inner: (source(original)?, port(CTA_PROTO_DST_PORT)?).into(),
                outer: (source(reply)?, port(CTA_PROTO_SRC_PORT)?).into(),
            })
        };
        Some(Self {
            connection: connection(),
            labels: labels.map_or(0, |bits| u128::from_ne_bytes(*bits)),
            family: payload[0].into(),
            ends: [source(original)?, source(reply)?],
            key,
        })
    }
}
