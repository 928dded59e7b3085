//! What all connections of an endpoint share.

mod closed;

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::fast::FixedState;
use mpstack_sched::Instant;
use rand_chacha::ChaCha12Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

pub(crate) use closed::Remains;

use self::closed::Closed;
use crate::congestion::Wakeups;
use crate::keys::{Key, hmac_sha256};
use crate::memory::Memory;
use crate::path::PathTable;
use crate::table::Table;
use crate::tcp::Opening;
use crate::wire::mptcp::MptcpOption;
use crate::wire::{Flags, FourTuple, Header, Path, Segment};
use crate::{ConnectionId, Counters, EndpointConfig, Event};

/// RFC 6056 3.2 asks for a range as wide as possible.
const LOCAL_PORTS: RangeInclusive<u16> = 10_000..=u16::MAX;
/// Answers to packets without a connection are dropped while this many wait to be sent.
const MAX_ANSWERS: usize = 4096;

pub(crate) struct Common {
    pub config: EndpointConfig,
    /// Each subflow's connection.
    pub tuples: Table<FourTuple, u32>,
    /// Each token's connection.
    pub tokens: Table<u32, u32>,
    pub closed: Closed,
    pub paths: PathTable,
    pub events: VecDeque<(ConnectionId, Event)>,
    pub counters: Counters,
    /// Packets that belong to no subflow any more, or never did.
    pub answers: VecDeque<Header>,
    pub memory: Memory,
    /// The connections and sessions whose turn has come on a shared path.
    pub wakeups: Arc<Wakeups>,
    random: ChaCha12Rng,
    secret: [u8; 32],
    last_port: u16,
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

impl Common {
    pub fn new(config: EndpointConfig, seed: [u8; 32]) -> Self {
        let mut random = ChaCha12Rng::from_seed(seed);
        let hasher = FixedState::with_seed(random.next_u64());
        let mut secret = [0; 32];
        random.fill_bytes(&mut secret);
        Self {
            tuples: Table::with_hasher(hasher.clone()),
            tokens: Table::with_hasher(hasher.clone()),
            closed: Closed::new(hasher.clone()),
            paths: PathTable::new(config.share_path_estimates, hasher),
            events: VecDeque::new(),
            counters: Counters::default(),
            answers: VecDeque::new(),
            memory: Memory::new(config.max_memory),
            wakeups: Arc::default(),
            secret,
            last_port: LOCAL_PORTS.start() + (random.next_u32() % LOCAL_PORTS.len() as u32) as u16,
            random,
            config,
        }
    }

    pub fn nonce(&mut self) -> u32 {
        self.random.next_u32()
    }

    /// Whether a new connection may have this key: its token must be free, and lead to this shard.
    pub fn may_use(&self, key: &Key) -> bool {
        key.token % self.config.shards == self.config.shard && !self.tokens.contains_key(&key.token)
    }

    pub fn new_key(&mut self) -> Key {
        loop {
            let key = Key::new(self.random.next_u64());
            if self.may_use(&key) {
                return key;
            }
        }
    }

    /// Unpredictable, and the same for the same input.
    pub fn keyed_hash(&self, tuple: &FourTuple, context: &[u8]) -> u64 {
        let (local, remote) = (tuple.local, tuple.remote);
        let ports = [local.port().to_be_bytes(), remote.port().to_be_bytes()];
        let [a, b, c, d, e, f, g, h, ..] = hmac_sha256(
            &self.secret,
            &[
                &octets(local.ip()),
                &octets(remote.ip()),
                ports.as_flattened(),
                context,
            ],
        );
        u64::from_be_bytes([a, b, c, d, e, f, g, h])
    }

    /// Without `isn`, picks one as RFC 6528 says: it rises with time for the same addresses and ports.
    pub fn opening(&self, now: Instant, tuple: FourTuple, isn: Option<u32>) -> Opening {
        let hash = self.keyed_hash(&tuple, &[]);
        Opening {
            tuple,
            isn: isn.unwrap_or((hash as u32).wrapping_add((now.as_nanos() / 4000) as u32)),
            timestamp_offset: (hash >> 32) as u32,
            mtu: self.paths.addresses.mtu(tuple.local.ip()),
            overhead: self.paths.addresses.overhead(tuple.local.ip()),
            known_rtt: self
                .paths
                .estimates
                .rtt(now, tuple.local.ip(), tuple.remote.ip()),
        }
    }

    /// Goes round the ports in small random steps (RFC 6056 3.3.5), so each rests as long as possible.
    pub fn free_tuple(&mut self, path: Path) -> Option<FourTuple> {
        let Path { local, remote } = path;
        let (first, count) = (*LOCAL_PORTS.start(), LOCAL_PORTS.len() as u32);
        let start = u32::from(self.last_port - first) + 1 + self.random.next_u32() % 3;
        let ports = (start..start + count).map(|step| first + (step % count) as u16);
        let mut tuples = ports
            .filter(|&port| u32::from(port) % self.config.shards == self.config.shard)
            .map(|port| FourTuple {
                local: SocketAddr::new(local, port),
                remote,
            });
        let tuple = tuples.find(|tuple| !self.tuples.contains_key(tuple))?;
        self.last_port = tuple.local.port();
        self.closed.remove(&tuple);
        Some(tuple)
    }

    /// The last packet of a subflow.
    pub fn send(&mut self, header: Header) {
        self.answers.push_back(header);
    }

    pub fn send_reset(
        &mut self,
        reset: Option<Header>,
        options: impl IntoIterator<Item = MptcpOption>,
    ) {
        if let Some(mut header) = reset {
            header.options.mptcp.extend(options);
            self.send(header);
        }
    }

    /// An answer to a packet without a connection. A flood may cause it to be dropped.
    pub fn answer(&mut self, header: Header) {
        if self.answers.len() < MAX_ANSWERS {
            self.answers.push_back(header);
        }
    }

    /// Answers a segment that nobody wants with a reset (RFC 9293 3.10.7.1).
    pub fn refuse_with(&mut self, segment: &Segment<'_>, option: Option<MptcpOption>) {
        let flags = segment.flags;
        let length = segment.payload.len() as u32
            + u32::from(flags.has(Flags::SYN))
            + u32::from(flags.has(Flags::FIN));
        let seq = if flags.has(Flags::ACK) {
            segment.ack
        } else {
            0
        };
        // Linux reads MPTCP options only on a segment with an ACK.
        let acks = !flags.has(Flags::ACK) || option.is_some();
        let mut reset = if acks {
            Header::new(
                segment.tuple,
                seq,
                segment.seq.wrapping_add(length),
                Flags::RST | Flags::ACK,
            )
        } else {
            Header::new(segment.tuple, seq, 0, Flags::RST)
        };
        reset.options.mptcp.extend(option);
        if !flags.has(Flags::RST) {
            self.answer(reset);
        }
    }

    /// With an MP_TCPRST `reason` for a refused join.
    pub fn refuse(&mut self, segment: &Segment<'_>, reason: Option<u8>) {
        self.refuse_with(
            segment,
            reason.map(|reason| MptcpOption::Reset {
                transient: false,
                reason,
            }),
        );
    }
}
