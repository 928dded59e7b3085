//! Two of netfilter's netlink services: logged packets, and conntrack entries.
//!
//! The numbers are those of `linux/netfilter/nfnetlink_log.h` and `nfnetlink_conntrack.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NetlinkSerializable,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{Netlink, attribute, messages};
use crate::sys;

const CT_NEW: i32 = 0;
const CT_GET: i32 = 1;
const CT_DELETE: i32 = 2;
const CT_GET_STATS: i32 = 5;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_NAT_DST: u16 = 13;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
/// Each for the original direction, and for the reply.
const CTA_PROTOINFO_TCP_WSCALE: [u16; 2] = [2, 3];
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];
/// `CTA_IP_*_SRC`, `CTA_IP_*_DST` and `CTA_NAT_*_MINIP`.
const IPV4_KINDS: [u16; 3] = [1, 2, 1];
const IPV6_KINDS: [u16; 3] = [3, 4, 4];

const TCP_CONNTRACK_ESTABLISHED: u8 = 3;
/// `IP_CT_TCP_FLAG_WINDOW_SCALE | IP_CT_TCP_FLAG_BE_LIBERAL`.
const SCALED_AND_LIBERAL: u8 = 0x01 | 0x08;
/// RFC 7323 2.3.
const MAX_WINDOW_SCALE: u8 = 14;
/// Seconds until the handshake's last ACK must have come, as `nf_conntrack_tcp_timeout_syn_recv`.
const HANDSHAKE_TIMEOUT: u32 = 60;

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
pub(crate) struct PacketLog(Netlink);

impl PacketLog {
    /// Fails with `PermissionDenied` if somebody else has the group.
    pub(crate) fn open(group: u16) -> io::Result<Self> {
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
        Ok(Self(netlink))
    }

    /// Reads once, and calls `each` with the rule's prefix and the IP packet.
    pub(crate) fn receive(&mut self, mut each: impl FnMut(&str, &[u8])) -> io::Result<()> {
        let Netlink { socket, buffer, .. } = &mut self.0;
        buffer.clear();
        socket.recv(buffer, 0)?;
        let logged = messages(buffer).filter_map(|message| parse_logged(message.payload()));
        logged.for_each(|(prefix, packet)| each(prefix, packet));
        Ok(())
    }
}

pub(super) fn parse_logged(payload: &[u8]) -> Option<(&str, &[u8])> {
    let attributes = payload.get(HEADER_LEN..)?;
    let prefix = attribute(attributes, libc::NFULA_PREFIX as u16)?;
    let prefix = str::from_utf8(prefix).ok()?.trim_end_matches('\0');
    Some((prefix, attribute(attributes, libc::NFULA_PAYLOAD as u16)?))
}

impl AsFd for PacketLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.socket.as_fd()
    }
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

    /// Has TCP from `client` to `public` translated to `private`, and back.
    ///
    /// Conntrack never sees the SYN, so the entry starts as one for a connection that is picked up
    /// in mid-stream, with the widest windows.
    pub(crate) fn translate(
        &mut self,
        client: SocketAddr,
        public: SocketAddr,
        private: IpAddr,
    ) -> io::Result<()> {
        let (family, [source, destination, translated]) = match private {
            IpAddr::V4(_) => (libc::AF_INET, IPV4_KINDS),
            IpAddr::V6(_) => (libc::AF_INET6, IPV6_KINDS),
        };
        let tuple = |kind, from: SocketAddr, to: SocketAddr| {
            let ips = [address(source, from.ip()), address(destination, to.ip())];
            let ports = [
                plain(CTA_PROTO_NUM, &[libc::IPPROTO_TCP as u8]),
                plain(CTA_PROTO_SRC_PORT, &from.port().to_be_bytes()),
                plain(CTA_PROTO_DST_PORT, &to.port().to_be_bytes()),
            ];
            nested(
                kind,
                &[nested(CTA_TUPLE_IP, &ips), nested(CTA_TUPLE_PROTO, &ports)],
            )
        };
        let mut tcp = vec![plain(CTA_PROTOINFO_TCP_STATE, &[TCP_CONNTRACK_ESTABLISHED])];
        tcp.extend(CTA_PROTOINFO_TCP_WSCALE.map(|kind| plain(kind, &[MAX_WINDOW_SCALE])));
        // The flags, and the mask of those to set.
        tcp.extend(CTA_PROTOINFO_TCP_FLAGS.map(|kind| plain(kind, &[SCALED_AND_LIBERAL; 2])));
        let entry = [
            tuple(CTA_TUPLE_ORIG, client, public),
            tuple(CTA_TUPLE_REPLY, public, client),
            plain(CTA_TIMEOUT, &HANDSHAKE_TIMEOUT.to_be_bytes()),
            nested(CTA_NAT_DST, &[address(translated, private)]),
            nested(CTA_PROTOINFO, &[nested(CTA_PROTOINFO_TCP, &tcp)]),
        ];
        let request = Request::new(libc::NFNL_SUBSYS_CTNETLINK, CT_NEW, family, 0, &entry);
        self.0.request(request, NLM_F_CREATE | NLM_F_EXCL, |_| {})
    }

    /// Deletes the entries that have an end at an address that `is_dead` picks.
    pub(crate) fn forget(&mut self, is_dead: impl Fn(IpAddr) -> bool) -> io::Result<()> {
        let subsystem = libc::NFNL_SUBSYS_CTNETLINK;
        let mut deletions = Vec::new();
        let all = Request::new(subsystem, CT_GET, libc::AF_UNSPEC, 0, &[]);
        self.0.exchange(all, NLM_F_DUMP, |payload| {
            let entry = Entry::parse(payload).filter(|e| e.ends.into_iter().any(&is_dead));
            deletions
                .extend(entry.map(|e| Request::new(subsystem, CT_DELETE, e.family, 0, &e.key)));
        })?;
        for deletion in deletions {
            match self.0.request(deletion, 0, |_| {}) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                deleted => deleted?,
            }
        }
        Ok(())
    }
}

/// One connection in conntrack's table.
pub(super) struct Entry {
    family: i32,
    /// The source of each direction, which is the address before any translation.
    ends: [IpAddr; 2],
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
        Some(Self {
            family: payload[0].into(),
            ends: [source(original)?, source(reply)?],
            key,
        })
    }
}
