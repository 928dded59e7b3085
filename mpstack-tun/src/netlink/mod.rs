//! Reading and changing the kernel's links, addresses, routes and rules.

mod monitor;
mod neighbours;
mod netfilter;
mod queue_probe;
mod routing;
mod snapshot;

use std::io;

use netlink_packet_core::{
    NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
    NlasIterator,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

pub use monitor::Monitor;
pub use neighbours::neighbours;
pub(crate) use netfilter::{Conntrack, Entry, Logged, NewEntry, PacketLog};
pub use queue_probe::QueueProbe;
pub(crate) use routing::{Rule, Selector, Via};

pub(crate) use crate::snapshot::{Link, Route};

/// The kernel sizes the parts of a dump to the reader's buffer, up to this.
const BUFFER_SIZE: usize = 32 * 1024;

/// A blocking netlink connection. The kernel answers within the call that asks, and restoring
/// the host has to work from `Drop`, where no runtime may be left.
#[derive(Debug)]
pub(crate) struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Self::open_for(NETLINK_ROUTE)
    }

    fn open_for(protocol: isize) -> io::Result<Self> {
        let socket = Socket::new(protocol)?;
        Ok(Self {
            socket,
            sequence: 0,
            buffer: Vec::with_capacity(BUFFER_SIZE),
        })
    }

    /// Sends `request` and waits for its acknowledgement, passing any replies to `each`.
    fn request(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.exchange(request, flags | NLM_F_ACK, each).map(drop)
    }

    /// Collects what `parse` makes of each entry of a table.
    fn dump<T, I: IntoIterator<Item = T>>(
        &mut self,
        request: RouteNetlinkMessage,
        parse: impl Fn(&[u8]) -> I,
    ) -> io::Result<Vec<T>> {
        let mut entries = Vec::new();
        // A table that changes under the dump may lose entries, and the kernel says so.
        for _ in 0..8 {
            entries.clear();
            let collect = |payload: &[u8]| entries.extend(parse(payload));
            if self.exchange(request.clone(), NLM_F_DUMP, collect)? & NLM_F_DUMP_INTR == 0 {
                break;
            }
        }
        Ok(entries)
    }

    /// Returns the union of the replies' flags.
    fn exchange(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<u16> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut message = NetlinkMessage::new(
            NetlinkHeader::default(),
            NetlinkPayload::InnerMessage(request),
        );
        message.header.flags = NLM_F_REQUEST | flags;
        message.header.sequence_number = self.sequence;
        message.finalize();
        self.buffer.clear();
        self.buffer.resize(message.buffer_len(), 0);
        message.serialize(&mut self.buffer);
        self.socket.send(&self.buffer, 0)?;

        let mut seen = 0;
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            for reply in messages(&self.buffer).filter(|m| m.sequence_number() == self.sequence) {
                seen |= reply.flags();
                if !matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    each(reply.payload());
                    continue;
                }
                return match reply
                    .payload()
                    .first_chunk()
                    .map(|code| i32::from_ne_bytes(*code))
                {
                    Some(code) if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                    _ => Ok(seen),
                };
            }
        }
    }
}

/// Reads each message of `datagram` as every kind of reply, and returns how many readings worked.
pub fn parse_as_every_reply(datagram: &[u8]) -> usize {
    let readings = messages(datagram).flat_map(|message| {
        let payload = message.payload();
        [
            Link::parse(payload).is_some(),
            snapshot::parse_address(payload).is_some(),
            neighbours::parse(payload).is_some(),
            Route::parse(payload).is_some(),
            Rule::parse(payload).is_some(),
            queue_probe::parse_backlog(payload).is_some(),
            Logged::parse(payload).is_some(),
            netfilter::Entry::parse(payload).is_some(),
        ]
    });
    readings.filter(|&worked| worked).count()
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        let length = (message.length() as usize).next_multiple_of(4);
        datagram = datagram.get(length..).unwrap_or_default();
        Some(message)
    })
}

/// The value of one attribute. Links and qdiscs are read this way because parsing them whole fails
/// whenever a newer kernel has grown an attribute that we do not even need.
fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    let found = all.find(|attribute| attribute.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(NLA_HEADER_SIZE..length)
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes
        .get(index * 4..)?
        .first_chunk()
        .map(|word| u32::from_ne_bytes(*word))
}
