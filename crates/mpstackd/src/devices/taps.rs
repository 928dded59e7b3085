//! Counts each open connection's payload, and books it on the links in the proportion that they carried.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use mpstack::Control;

use super::{
    Devices, Links,
    register::{Record, Register},
};
use crate::{lock, tally::Traffic};

/// How a connection leaves.
pub enum Via {
    Tunnel(Control),
    /// From this address of the host.
    Direct(IpAddr),
}

pub struct Tap {
    pub traffic: Arc<Traffic>,
    devices: Arc<Devices>,
    id: u64,
}

#[derive(Default)]
pub struct Taps {
    open: HashMap<u64, Count>,
    last_id: u64,
}

struct Count {
    device: u16,
    via: Via,
    traffic: Arc<Traffic>,
    booked: [u64; 2],
    weights: Weights,
}

/// What each of a sender's paths has carried, both ways.
#[derive(Default)]
pub struct Weights {
    totals: Vec<(SocketAddr, [u64; 2])>,
    /// For each way, from the last interval in which anything moved.
    latest: [Vec<(IpAddr, u64)>; 2],
}

impl Weights {
    pub fn read(&mut self, totals: impl Iterator<Item = (SocketAddr, [u64; 2])>) {
        let before = std::mem::replace(&mut self.totals, totals.collect());
        for (way, latest) in self.latest.iter_mut().enumerate() {
            let grown = self.totals.iter().map(|&(path, bytes)| {
                let earlier = before
                    .iter()
                    .find(|it| it.0 == path)
                    .map_or(0, |it| it.1[way]);
                (path.ip(), bytes[way].saturating_sub(earlier))
            });
            let grown = Vec::from_iter(grown.filter(|&(_, bytes)| bytes > 0));
            if !grown.is_empty() {
                *latest = grown;
            }
        }
    }

    pub fn book(&self, bytes: [u64; 2], links: &Links, record: &mut Record) {
        for (way, weights) in self.latest.iter().enumerate() {
            let (mut left, mut weight_left) =
                (bytes[way], weights.iter().map(|it| it.1).sum::<u64>());
            let mut book = |link: Option<&String>, part| {
                let bytes = if way == 0 { [part, 0] } else { [0, part] };
                record.book(link.unwrap_or(&links.preferred), bytes);
            };
            for (ip, weight) in weights {
                let part =
                    (u128::from(left) * u128::from(*weight) / u128::from(weight_left)) as u64;
                book(links.by_address.get(ip), part);
                (left, weight_left) = (left - part, weight_left - weight);
            }
            book(None, left);
        }
    }
}

impl Count {
    fn weigh(&mut self, payload: [u64; 2]) {
        match &self.via {
            Via::Direct(ip) => self.weights.read([((*ip, 0).into(), payload)].into_iter()),
            Via::Tunnel(control) => {
                let subflows = control.stats().unwrap_or_default().subflows.into_iter();
                self.weights
                    .read(subflows.map(|it| (it.local, [it.bytes_sent, it.bytes_received])));
            }
        }
    }

    fn settle(&mut self, links: &Links, register: &mut Register) {
        let payload = [self.traffic.sent.get(), self.traffic.received.get()];
        let booked = std::mem::replace(&mut self.booked, payload);
        if payload != booked {
            self.weigh(payload);
            let bytes = [0, 1].map(|way| payload[way] - booked[way]);
            self.weights
                .book(bytes, links, register.get_mut(self.device));
        }
    }
}

impl Taps {
    pub fn open(&mut self, devices: Arc<Devices>, device: u16, via: Via) -> Tap {
        self.last_id += 1;
        let (traffic, id) = (Arc::<Traffic>::default(), self.last_id);
        let mut count = Count {
            device,
            via,
            traffic: traffic.clone(),
            booked: [0; 2],
            weights: Weights::default(),
        };
        // A channel may have carried other flows before.
        count.weigh([0; 2]);
        self.open.insert(id, count);
        Tap {
            traffic,
            devices,
            id,
        }
    }

    pub fn settle_all(&mut self, links: &Links, register: &mut Register) {
        self.open
            .values_mut()
            .for_each(|count| count.settle(links, register));
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let state = &mut *lock(&self.devices.state);
        if let Some(mut count) = state.taps.open.remove(&self.id) {
            count.settle(&state.links, &mut state.register);
        }
    }
}
