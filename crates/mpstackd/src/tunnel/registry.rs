//! The channels to or from one peer, whether they wait or carry a flow.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use mpstack::{Control, SubflowState};

use crate::{lock, tally::Traffic};

/// How many channels are looked at to learn the peer's links.
const SAMPLE: usize = 8;

#[derive(Clone, Default)]
pub struct Registry {
    members: Arc<Mutex<Members>>,
    traffic: Arc<Traffic>,
}

#[derive(Default)]
struct Members {
    enrolled: u64,
    /// Each with the bytes that it had exchanged when last looked at.
    present: BTreeMap<u64, (Control, u64)>,
    /// Since when there has been a channel without a break.
    since: Option<Instant>,
}

/// A place in the registry, until it is dropped.
pub struct Enrolment(Registry, u64);

impl Enrolment {
    pub fn traffic(&self) -> &Traffic {
        self.0.traffic()
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        let mut members = self.0.members();
        members.present.remove(&self.1);
        if members.present.is_empty() {
            members.since = None;
        }
    }
}

impl Registry {
    pub fn enrol(&self, stream: &Control) -> Enrolment {
        let mut members = self.members();
        members.enrolled += 1;
        let number = members.enrolled;
        members.present.insert(number, (stream.clone(), 0));
        members.since.get_or_insert_with(Instant::now);
        Enrolment(self.clone(), number)
    }

    pub fn reset_all(&self) {
        for (stream, _) in self.members().present.values() {
            stream.abort();
        }
    }

    /// Whether the peer has sent or acknowledged a byte on any channel since the last call.
    pub fn has_heard(&self) -> bool {
        let mut has_heard = false;
        for (stream, before) in self.members().present.values_mut() {
            if let Ok(stats) = stream.stats() {
                let received = stats.subflows.iter().map(|subflow| subflow.bytes_received);
                let now = stats.bytes_acked + received.sum::<u64>();
                has_heard |= now > std::mem::replace(before, now);
            }
        }
        has_heard
    }

    /// Asks whether the peer is still there, so that [`Self::peer_addresses`] soon tells.
    pub fn probe(&self) {
        for (stream, _) in self.members().present.values().rev().take(SAMPLE) {
            stream.probe().ok();
        }
    }

    pub fn traffic(&self) -> &Arc<Traffic> {
        &self.traffic
    }

    /// How long there has been a channel, if there is one.
    pub fn present_for(&self) -> Option<Duration> {
        self.members().since.map(|since| since.elapsed())
    }

    /// The peer's addresses that answer, on the newest channels.
    pub fn peer_addresses(&self) -> BTreeSet<IpAddr> {
        let members = self.members();
        let newest = members.present.values().rev().take(SAMPLE);
        let subflows = newest.flat_map(|(stream, _)| stream.stats().unwrap_or_default().subflows);
        let active = subflows.filter(|subflow| subflow.state == SubflowState::Active);
        active.map(|subflow| subflow.remote.ip()).collect()
    }

    fn members(&self) -> MutexGuard<'_, Members> {
        lock(&self.members)
    }
}
