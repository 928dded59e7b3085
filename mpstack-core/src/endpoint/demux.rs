//! Finding the connection that a packet is for, and dealing with packets that have none.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use super::{Endpoint, cookies};
use crate::common::Remains;
use crate::connection::{Connection, SynRequest};
use crate::memory::GUARANTEED_BUFFER;
use crate::tcp::{PeerOffer, Tcb};
use crate::wire::mptcp::{Capable, Join, MptcpOption, reason};
use crate::wire::{self, Flags, Header, Packet, ParseError, Segment};
use crate::{Checksum, ConnectionConfig};

/// Past this many unfinished handshakes, SYNs get cookies.
const MAX_HALF_OPEN: usize = 1024;
/// Outside a flood no ACK is taken for a cookie, so none can be guessed.
const COOKIE_VALIDITY: Duration = Duration::from_secs(130);

impl Endpoint {
    /// Takes one IP packet of up to 64 kB: a TCP segment, or an ICMP error about one. Anything
    /// malformed is dropped and counted.
    pub fn handle_packet(&mut self, now: Instant, packet: &[u8], checksum: Checksum) {
        self.on_packet(now, &wire::parse(packet, checksum));
    }

    /// Like [`handle_packet`](Self::handle_packet), but may keep the payload instead of copying it.
    /// Only the payload counts as memory in use, so it should fill most of its buffer.
    pub fn handle_shared_packet(&mut self, now: Instant, packet: &Bytes, checksum: Checksum) {
        let mut parsed = wire::parse(packet, checksum);
        if let Ok(Packet::Tcp(segment)) = &mut parsed {
            segment.buffer = Some(packet);
        }
        self.on_packet(now, &parsed);
    }

    fn on_packet(&mut self, now: Instant, packet: &Result<Packet<'_>, ParseError>) {
        let counters = &mut self.common.counters;
        match packet {
            Ok(Packet::Tcp(segment)) => match self.common.tuples.get(&segment.tuple) {
                Some(&index) => self.connections.update(index, |connection| {
                    connection.on_segment(now, &mut self.common, segment)
                }),
                None => self.on_stranger(now, segment),
            },
            Ok(Packet::Icmp(error)) => {
                if let Some(&index) = self.common.tuples.get(&error.tuple) {
                    self.connections.update(index, |connection| {
                        connection.on_icmp(now, &mut self.common, error)
                    });
                }
            }
            Ok(Packet::Other) => {}
            Err(ParseError::MalformedPacket) => counters.malformed_packets += 1,
            Err(ParseError::MalformedOption) => counters.malformed_options += 1,
            Err(ParseError::BadChecksum) => counters.bad_checksums += 1,
        }
    }

    /// Whether the packet belongs to a subflow of this endpoint, or asks to join one of its
    /// connections. It tells [shards](crate::EndpointConfig::shard) apart.
    pub fn claims(&self, packet: &[u8]) -> bool {
        let common = &self.common;
        match wire::parse(packet, Checksum::Trusted) {
            Ok(Packet::Tcp(segment)) if common.tuples.contains_key(&segment.tuple) => true,
            Ok(Packet::Tcp(segment)) => match segment.options.join() {
                Some(Join::Syn { token, .. }) => common.tokens.contains_key(&token),
                _ => !segment.is_bare_syn() && common.closed.contains(&segment.tuple),
            },
            Ok(Packet::Icmp(error)) => common.tuples.contains_key(&error.tuple),
            _ => false,
        }
    }

    fn on_stranger(&mut self, now: Instant, segment: &Segment<'_>) {
        if segment.is_bare_syn() {
            // RFC 6191: a new connection may take over from one in TIME-WAIT.
            self.common.closed.remove(&segment.tuple);
            return self.on_syn(now, segment);
        }
        match self.common.closed.get(now, &segment.tuple) {
            Some(Remains::TimeWait(last)) => {
                // Answering every ACK would loop with a peer that is in TIME-WAIT too.
                if segment.flags.has(Flags::FIN) || !segment.payload.is_empty() {
                    let mut ack = Header::new(segment.tuple, last.seq, last.ack, Flags::ACK);
                    ack.options.timestamp = last.timestamps.option(now);
                    self.common.answer(ack);
                }
            }
            Some(Remains::Aborted { remote_key }) => self.common.refuse_with(
                segment,
                Some(MptcpOption::FastClose {
                    receiver_key: remote_key,
                }),
            ),
            None => self.on_possible_cookie(now, segment),
        }
    }

    fn listener_for(&self, local: SocketAddr) -> Option<(SocketAddr, Arc<ConnectionConfig>)> {
        let on_port = self
            .listeners
            .iter()
            .filter(|(address, _)| address.port() == local.port());
        // As on Linux, IPv6's wildcard also takes IPv4.
        let matching = on_port.filter(|(address, _)| {
            address.ip() == local.ip()
                || (address.ip().is_unspecified() && (address.is_ipv6() || local.is_ipv4()))
        });
        matching
            .min_by_key(|(address, _)| (address.ip().is_unspecified(), address.is_ipv6()))
            .cloned()
    }

    fn on_syn(&mut self, now: Instant, segment: &Segment<'_>) {
        let is_full = self.is_full();
        let listener = self.listener_for(segment.tuple.local);
        let common = &mut self.common;
        if let Some(Join::Syn { token, .. }) = segment.options.join() {
            return match common.tokens.get(&token) {
                Some(&index) => self.connections.update(index, |connection| {
                    connection.on_join_syn(now, common, segment)
                }),
                None => {
                    common.counters.joins_refused += 1;
                    common.refuse(segment, Some(reason::MPTCP_ERROR));
                }
            };
        }
        let Some((listener, config)) = listener else {
            return common.refuse(segment, None);
        };
        if is_full {
            common.counters.connections_refused += 1;
            return common.refuse(segment, None);
        }
        let capable = segment
            .options
            .capable()
            .filter(|capable| config.multipath && capable.sender_key.is_none());
        let mut request = SynRequest {
            tuple: segment.tuple,
            offer: PeerOffer::of(segment),
            isn: common.opening(now, segment.tuple, None).isn,
            key: capable.map(|_| common.new_key()),
            checksum: capable.is_some_and(|capable| capable.wants_checksum || config.checksum),
        };
        if self.connections.half_open() < MAX_HALF_OPEN {
            self.connections.insert(true, |id| {
                Connection::accept(now, common, id, listener, request, config)
            });
            return;
        }
        request.isn = cookies::issue(common, now, &request);
        let opening = common.opening(now, segment.tuple, Some(request.isn));
        let mut syn_ack = Tcb::accept(now, opening, &config, request.offer).syn(
            now,
            config
                .receive_buffer
                .unwrap_or(u64::MAX)
                .min(GUARANTEED_BUFFER),
        );
        syn_ack.options.mptcp.extend(request.key.map(|key| {
            MptcpOption::Capable(Capable {
                wants_checksum: request.checksum,
                denies_joins: common.config.deny_initial_joins,
                sender_key: Some(key.value),
                ..Capable::default()
            })
        }));
        common.answer(syn_ack);
        common.counters.syn_cookies += 1;
        self.cookies_until = now + COOKIE_VALIDITY;
    }

    fn on_possible_cookie(&mut self, now: Instant, segment: &Segment<'_>) {
        let is_ack = segment.flags.has(Flags::ACK) && !segment.flags.has(Flags::SYN | Flags::RST);
        let listener = self
            .listener_for(segment.tuple.local)
            .filter(|_| is_ack && now < self.cookies_until && !self.is_full());
        let common = &mut self.common;
        let Some(((listener, config), request)) =
            listener.and_then(|listener| Some((listener, cookies::redeem(common, now, segment)?)))
        else {
            return common.refuse(segment, None);
        };
        let id = self.connections.insert(true, |id| {
            Connection::accept(now, common, id, listener, request, config)
        });
        self.connections.update(id.index, |connection| {
            connection.on_segment(now, common, segment)
        });
    }
}
