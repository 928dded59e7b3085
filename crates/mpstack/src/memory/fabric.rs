//! Moving packets over the simulator's link model: up the sender's link, then down the receiver's.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Weak;
use std::time::Duration;

use mpstack_sim::{Link, LinkConfig};
use tokio::time::Instant;

use super::attachment::{Inbox, Packet};

const UP: usize = 0;
const DOWN: usize = 1;

/// Each packet comes with its destination.
pub(super) type Direction = Link<(IpAddr, Packet)>;

/// One address's access to the network.
#[derive(Debug)]
pub(super) struct Access {
    /// From its host and towards it.
    pub directions: [Direction; 2],
    pub host: Weak<Inbox>,
}

/// All links of a network. It has no task: each call first advances it to the present.
#[derive(Debug, Default)]
pub(super) struct Fabric {
    accesses: BTreeMap<IpAddr, Access>,
    /// Time zero of the links. It is read at the first use, from the clock of the runtime.
    origin: Option<Instant>,
    now: Duration,
}

impl Fabric {
    /// Finds or creates the access of `address`, and returns it with the links' current time.
    pub fn access(&mut self, address: IpAddr) -> (&mut Access, Duration) {
        if self.origin.is_some() {
            self.advance();
        }
        // Fixed seeds, so that a test with a paused clock loses the same packets in every run.
        let seed = 2 * self.accesses.len() as u64;
        let access = self.accesses.entry(address).or_insert_with(|| Access {
            directions: [seed, seed + 1]
                .map(|seed| Link::new(LinkConfig::new(f64::INFINITY), seed)),
            host: Weak::new(),
        });
        (access, self.now)
    }

    pub fn send(&mut self, from: IpAddr, to: IpAddr, packet: Packet) {
        self.advance();
        // The receiver's driver sets the timer, since the sender may be gone before the arrival.
        let Some(receiver) = self.accesses.get(&to).and_then(|to| to.host.upgrade()) else {
            return;
        };
        if let Some(access) = self.accesses.get_mut(&from) {
            let length = packet.len();
            access.directions[UP].send(self.now, (to, packet), length);
            receiver.wake();
        }
    }

    /// Forwards every packet that is due, the earliest first. Returns when the next one is due.
    pub fn advance(&mut self) -> Option<Instant> {
        let origin = *self.origin.get_or_insert_with(Instant::now);
        let now = origin.elapsed().max(self.now);
        loop {
            let wakes = self.accesses.iter().flat_map(|(&address, access)| {
                [UP, DOWN].map(|way| Some((access.directions[way].next_wake()?, address, way)))
            });
            match wakes.flatten().min() {
                Some((at, address, way)) if at <= now => {
                    self.now = self.now.max(at);
                    self.pass_on(address, way);
                }
                next => {
                    self.now = now;
                    return next.map(|(at, ..)| origin + at);
                }
            }
        }
    }

    fn pass_on(&mut self, address: IpAddr, way: usize) -> Option<()> {
        let (to, packet) = self.accesses.get_mut(&address)?.directions[way].receive(self.now)?;
        let (receiver, length) = (self.accesses.get_mut(&to)?, packet.len());
        match way {
            UP => _ = receiver.directions[DOWN].send(self.now, (to, packet), length),
            _ => receiver.host.upgrade()?.put(packet),
        }
        Some(())
    }
}
