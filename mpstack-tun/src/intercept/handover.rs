//! Taking a LAN's flow from the firewall, and making it one that the firewall knows.
//!
//! A flow gets its conntrack entry only with its first answer. Until then each of its packets is
//! judged as new and logged, so none leaks, and a flood takes no room in conntrack.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::marks::label;
use super::{Standing, batch};
use crate::netlink::{Conntrack, Logged, NewEntry, PacketLog};
use crate::{AddressPlan, Ends, Protocol, flow};

/// What a rule says of the packet that it logs.
pub(super) mod prefix {
    /// Its destination was translated. The same packet follows, with the one that it had.
    pub const TRANSLATED: &str = "translated";
    /// Its flow began on the ordinary route, and has an entry.
    pub const TRACKED: &str = "tracked";
    pub const NEW: &str = "new";
    /// These two go their way, and are only for the [`Witness`](super::super::Witness).
    pub const SENDER: &str = "sender";
    pub const ANSWER: &str = "answer";
}

/// Between one and two times this many of the latest flows are remembered.
const REMEMBERED: usize = 16_384;
/// An entry may expire or be flushed, so a flow that keeps getting answers has it made again.
const RENEWAL: Duration = Duration::from_secs(5);
/// A datagram flow that has sent this many is tracked unanswered, since the device serves it better.
const MAX_LOGGED: u8 = 32;
/// Each CPU logs one translated packet at a time, unless the log overflows.
const MAX_TRANSLATED: usize = 256;

/// Receives the packets that the host's rules would have let out. It never blocks.
#[derive(Debug)]
pub struct Handover {
    log: PacketLog,
    tracker: Tracker,
    standing: Arc<Standing>,
    /// Packets that wait to learn where they were first addressed.
    translated: HashMap<(Protocol, SocketAddr), Vec<u8>>,
}

/// Makes the conntrack entries of flows that were handed over. Clones share their state.
#[derive(Clone, Debug)]
pub struct Tracker(Arc<Mutex<Ledger>>);

#[derive(Debug)]
struct Ledger {
    conntrack: Conntrack,
    label: u8,
    /// The latest, and those before.
    flows: [HashMap<Ends, Note>; 2],
}

/// What the host's rules made of a flow.
#[derive(Clone, Copy, Debug, Default)]
struct Note {
    /// Its destination before any translation.
    addressed_to: Option<SocketAddr>,
    mark: u32,
    /// Packets logged since it was last tracked.
    logged: u8,
    tracked_at: Option<Instant>,
}

impl Handover {
    pub(super) fn new(log: PacketLog, tracker: Tracker, standing: Arc<Standing>) -> Self {
        Self {
            log,
            tracker,
            standing,
            translated: HashMap::new(),
        }
    }

    /// Reads once, and calls `deliver` with each packet. Conntrack has put it together from its
    /// fragments and checked its checksum, which is to be trusted.
    pub fn receive(&mut self, mut deliver: impl FnMut(&[u8])) -> io::Result<()> {
        self.log.receive(|logged: Logged<'_>| {
            let witness = &self.standing.witness;
            match (logged.prefix, logged.hardware_address) {
                (prefix::SENDER, Some(sender)) => {
                    return witness.note_sender(logged.packet, sender);
                }
                (prefix::SENDER, None) => return,
                (prefix::ANSWER, _) => return witness.note_answer(logged.packet).unwrap_or(()),
                _ => {}
            }
            let Some(addressed) = flow::ends(logged.packet) else {
                return;
            };
            let source = (addressed.protocol, addressed.inner);
            if logged.prefix == prefix::TRANSLATED {
                if self.translated.len() >= MAX_TRANSLATED {
                    self.translated.clear();
                }
                self.translated.insert(source, logged.packet.to_vec());
                return;
            }
            let translated = self.translated.remove(&source);
            let packet = translated.as_deref().unwrap_or(logged.packet);
            let mut ledger = self.tracker.lock();
            if logged.prefix == prefix::TRACKED {
                // A late answer by the ordinary route must not reach it any more.
                ledger.conntrack.delete(addressed).ok();
            }
            let flow = flow::ends(packet).unwrap_or(addressed);
            let parts = batch::split(packet, self.standing.classifier().mtu());
            let note = ledger.note(flow);
            *note = Note {
                addressed_to: Some(addressed.outer),
                mark: logged.mark,
                logged: (note.logged + 1) % MAX_LOGGED,
                tracked_at: None,
            };
            let note = *note;
            // The sender of a batch that is lost here will try again.
            let is_lost = parts.as_ref().is_some_and(Vec::is_empty);
            if (is_lost || (flow.protocol == Protocol::Udp && note.logged == 0))
                && let Some(entry) = ledger.create(flow, note)
            {
                ledger.conntrack.establish(entry).ok();
            }
            drop(ledger);
            match parts {
                Some(parts) => parts.iter().for_each(|part| deliver(part)),
                None => deliver(packet),
            }
        })
    }
}

impl AsFd for Handover {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.log.as_fd()
    }
}

impl Tracker {
    pub(super) fn open(plan: AddressPlan) -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Ledger {
            conntrack: Conntrack::open()?,
            label: label(plan),
            flows: Default::default(),
        }))))
    }

    /// Call before sending a packet to the flow's inner end. The firewall then sees it as an answer
    /// on an established flow, and what the inner end sends comes to the device.
    pub fn track(&self, flow: Ends) {
        let mut ledger = self.lock();
        let (note, now) = (ledger.note(flow), Instant::now());
        if flow.protocol == Protocol::Tcp || note.tracked_at.is_none_or(|at| now > at + RENEWAL) {
            note.tracked_at = Some(now);
            let note = *note;
            ledger.create(flow, note);
        }
    }

    /// Like [`track`](Self::track), for a connection that the outer end opens. Conntrack takes that
    /// for a simultaneous open (RFC 9293 3.5), so every flow has its inner end as the originator.
    pub fn track_inbound(&self, flow: Ends) {
        let mut ledger = self.lock();
        // An earlier connection with the same ends would make the SYN invalid.
        ledger.conntrack.delete(flow).ok();
        ledger.create(flow, Note::default());
    }

    /// Tracks a flow only while `send` turns it down.
    pub fn track_briefly<T>(&self, flow: Ends, send: impl FnOnce() -> T) -> T {
        let created = {
            let mut ledger = self.lock();
            let note = *ledger.note(flow);
            ledger.create(flow, note)
        };
        let result = send();
        if let Some(entry) = created {
            self.lock().conntrack.delete(entry).ok();
        }
        result
    }

    fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    fn note(&mut self, flow: Ends) -> &mut Note {
        let [latest, earlier] = &mut self.flows;
        if latest.len() >= REMEMBERED {
            *earlier = std::mem::take(latest);
        }
        let recall = || earlier.remove(&flow).unwrap_or_default();
        latest.entry(flow).or_insert_with(recall)
    }

    /// Returns the new entry's ends, unless the flow had one.
    fn create(&mut self, flow: Ends, note: Note) -> Option<Ends> {
        let ends = Ends {
            outer: note.addressed_to.unwrap_or(flow.outer),
            ..flow
        };
        let created = self.conntrack.create(&NewEntry {
            ends,
            translated_to: flow.outer,
            mark: note.mark,
            label: Some(self.label),
            is_opening: true,
        });
        match created {
            Ok(()) => return Some(ends),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => tracing::debug!("cannot track a flow from {}: {error}", flow.inner),
        }
        None
    }
}
