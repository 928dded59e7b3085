//! Picks out of a device's packets those that are not for the endpoint yet: SYNs and datagrams.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use mpstack_core::{Checksum, Endpoint};
use mpstack_tun::{Captured, Ends, Reassembly, Syn};
use tokio::sync::mpsc;

/// SYNs that may wait for their answer. One address gets half of what the others leave.
const MAX_HELD: usize = 16_384;
/// Datagrams that may wait for their reader: several of the driver's batches.
const MAX_WAITING: usize = 512;

/// All but the payload, and that.
pub(crate) type Datagram = (Captured<'static>, Vec<u8>);

pub(crate) struct Sorter {
    held: HashSet<Ends>,
    held_by: HashMap<IpAddr, usize>,
    requests: mpsc::UnboundedSender<Syn>,
    reassembly: Reassembly,
    datagrams: mpsc::Sender<Datagram>,
}

impl Sorter {
    pub(crate) fn new() -> (Self, mpsc::UnboundedReceiver<Syn>, mpsc::Receiver<Datagram>) {
        let (requests, requested) = mpsc::unbounded_channel();
        let (datagrams, arrived) = mpsc::channel(MAX_WAITING);
        let sorter = Self {
            held: HashSet::new(),
            held_by: HashMap::new(),
            requests,
            reassembly: Reassembly::default(),
            datagrams,
        };
        (sorter, requested, arrived)
    }

    /// Returns whether it has taken the packet.
    pub(super) fn take(&mut self, packet: &[u8], checksum: Checksum, endpoint: &Endpoint) -> bool {
        if let Some(syn) = Syn::read(packet).filter(|_| !endpoint.claims(packet)) {
            self.hold(syn);
            return true;
        }
        let mut is_datagram = false;
        let is_trusted = checksum == Checksum::Trusted;
        self.reassembly.read(packet, is_trusted, |datagram| {
            is_datagram = true;
            if let Ok(place) = self.datagrams.try_reserve() {
                place.send((datagram.with_payload(&[]), datagram.payload.to_vec()));
            }
        });
        is_datagram
    }

    /// A SYN that finds no room is dropped, and its sender repeats it.
    fn hold(&mut self, syn: Syn) {
        let source = syn.ends.inner.ip();
        let own = self.held_by.get(&source).copied().unwrap_or(0);
        if own < MAX_HELD - self.held.len() && self.held.insert(syn.ends) {
            self.held_by.insert(source, own + 1);
            self.requests.send(syn).ok();
        }
    }

    pub(crate) fn release(&mut self, flow: Ends) {
        if self.held.remove(&flow)
            && let Entry::Occupied(mut count) = self.held_by.entry(flow.inner.ip())
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
