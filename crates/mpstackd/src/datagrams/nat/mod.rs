//! Where flows leave for the world: each by a socket of its own, whatever the destination, at which
//! anybody can answer it (RFC 4787 REQ-1, REQ-8).

mod errors;
mod names;
mod outside;

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
};

use mpstack::IcmpError;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::AbortHandle,
};

use super::{
    Batch, MAX_FLOWS, Meter, lock,
    message::{Kind, Message, Note, Peer},
    meter::Counted,
    table::Table,
    token_bucket::TokenBucket,
};
use crate::log::warn_throttled;
use names::Names;
use outside::Outside;
pub use outside::can_ping;

/// A raw socket reads every ICMP message of the host, so there must be few.
const MAX_PINGS: usize = 256;
/// Bytes a second from those that a client has not sent to: enough to be called, and too little to
/// fill a link or spend its data plan quickly.
const STRANGERS_RATE: u32 = 64_000;
/// What a packet costs on the links beside its payload.
const PACKET_OVERHEAD: usize = 80;

/// Whether the guard lets an address be sent to, and answer.
pub type Screen = Arc<dyn Fn(IpAddr) -> bool + Send + Sync>;

type Answer = dyn Fn(u32, Message<'_>) + Send + Sync;

pub struct Nat {
    /// UDP, then ping.
    flows: [Mutex<Table<u32, NatMapping>>; 2],
    names: Names,
    sockets: Arc<Semaphore>,
    inside: Arc<Inside>,
}

/// The way back to the client.
struct Inside {
    screen: Screen,
    answer: Box<Answer>,
    strangers: Mutex<TokenBucket>,
    meter: Arc<Meter>,
}

struct NatMapping {
    outside: Arc<Outside>,
    reader: AbortHandle,
    _room: (OwnedSemaphorePermit, Counted),
}

impl Nat {
    pub fn new(
        screen: Screen,
        answer: impl Fn(u32, Message<'_>) + Send + Sync + 'static,
        sockets: Arc<Semaphore>,
        meter: Arc<Meter>,
    ) -> Self {
        Self {
            flows: [MAX_FLOWS, MAX_PINGS].map(|capacity| Table::new(capacity).into()),
            names: Names::new(screen.clone(), meter.clone()),
            sockets,
            inside: Arc::new(Inside {
                screen,
                answer: Box::new(answer),
                strangers: TokenBucket::new(STRANGERS_RATE).into(),
                meter,
            }),
        }
    }

    pub fn close(&self, flow: u32) {
        self.flows
            .iter()
            .for_each(|flows| lock(flows).expire(&flow));
    }

    pub fn send(&self, flow: u32, message: &Message<'_>, batch: &mut Batch) {
        if let Peer::Address(to) = message.peer
            && !(self.inside.screen)(to.ip())
        {
            warn_throttled!(
                "refused a datagram for {to}: it is private or our own, and no --allow covers it"
            );
            return self.inside.meter.refused.add(1);
        }
        let hop_limit = match message.note {
            Some(Note::HopLimit(hops)) => Some(hops),
            _ => None,
        };
        match (self.outside(flow, message), &message.peer) {
            (Some(outside), &Peer::Address(to)) => {
                outside.send(to, message.payload, hop_limit, batch)
            }
            (Some(outside), Peer::Name(to)) => {
                self.names.send(outside, to.clone(), message.payload, batch)
            }
            (None, _) => self.inside.meter.over_limit.add(1),
        }
    }

    pub fn sweep(&self) {
        self.flows.iter().for_each(|flows| lock(flows).sweep());
        self.names.sweep();
    }

    fn outside(&self, flow: u32, message: &Message<'_>) -> Option<Arc<Outside>> {
        let mut flows = lock(&self.flows[usize::from(message.kind == Kind::Ping)]);
        if let Some(mapping) = flows.renew(&flow, message.lifetime()) {
            return Some(mapping.outside.clone());
        }
        if self.sockets.available_permits() == 0 {
            flows.push_one_out();
        }
        let mapping = flows.insert(flow, message.lifetime(), || self.open(flow, message))?;
        Some(mapping.outside.clone())
    }

    fn open(&self, flow: u32, first: &Message<'_>) -> Option<NatMapping> {
        let permit = self.sockets.clone().try_acquire_owned().ok()?;
        let opened = match (first.kind, &first.peer) {
            (Kind::Ping, Peer::Address(to)) => Outside::for_ping(to.ip()),
            (Kind::Ping, Peer::Name(_)) => return None,
            _ => Outside::for_udp(),
        };
        let opened = opened
            .inspect_err(|error| warn_throttled!("cannot open a socket for a datagram: {error}"));
        let outside = Arc::new(opened.ok()?);
        let (socket, inside, kind) = (outside.clone(), self.inside.clone(), first.kind);
        let reader = tokio::spawn(async move {
            let take = |peer: SocketAddr, payload: &[u8], error: Option<IcmpError>| {
                let message = Message {
                    note: error.map(Note::Error),
                    ..Message::new(kind, Peer::Address(peer), payload)
                };
                inside.take(flow, message, socket.has_sent_to(peer));
            };
            socket.for_each(take).await
        });
        Some(NatMapping {
            outside,
            reader: reader.abort_handle(),
            _room: (permit, self.inside.meter.count_flow()),
        })
    }
}

impl Inside {
    /// `is_known` says whether the flow has sent to the message's peer.
    fn take(&self, flow: u32, message: Message<'_>, is_known: bool) {
        let is_error = message.note.is_some();
        let is_welcome = || {
            let is_permitted =
                matches!(message.peer, Peer::Address(from) if (self.screen)(from.ip()));
            message.kind == Kind::Open && is_permitted && !is_error
        };
        if !is_known && !is_welcome() {
            return self.meter.refused.add(1);
        }
        // Anybody can forge an error.
        if (is_error || !is_known)
            && !lock(&self.strangers).spend(message.payload.len() + PACKET_OVERHEAD)
        {
            return self.meter.over_limit.add(1);
        }
        (self.answer)(flow, message);
    }
}

impl Drop for NatMapping {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn strangers_and_errors_share_a_small_budget_that_answers_do_not_need() {
        let passed = Arc::new(Mutex::new(0));
        let count = passed.clone();
        let answer = move |_, message: Message<'_>| *lock(&count) += message.payload.len();
        let screen = Arc::new(|ip: IpAddr| !ip.is_loopback());
        let nat = Nat::new(screen, answer, Arc::new(Semaphore::new(0)), Arc::default());
        let passes = |from: &str, note, is_known| {
            for _ in 0..1000 {
                let message =
                    Message::new(Kind::Open, Peer::Address(from.parse().unwrap()), &[0; 920]);
                nat.inside.take(1, Message { note, ..message }, is_known);
            }
            std::mem::take(&mut *lock(&passed)) / 920
        };
        let error = IcmpError::new([192, 0, 2, 1].into(), 3, 3).map(Note::Error);

        assert_eq!(passes("127.0.0.1:9", None, false), 0);
        assert_eq!(passes("192.0.2.1:9", error, false), 0);
        assert_eq!(passes("192.0.2.1:9", None, false), 64);
        assert_eq!(passes("192.0.2.1:9", error, true), 0);
        assert_eq!(passes("192.0.2.1:9", None, true), 1000);
        tokio::time::advance(std::time::Duration::from_secs(60)).await;
        assert_eq!(passes("192.0.2.1:9", error, true), 64);
    }
}
