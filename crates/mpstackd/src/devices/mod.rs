//! The household's devices: which addresses are one device, what it is called, and what it has used.

mod leases;
mod register;
mod taps;

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{Arc, Mutex, OnceLock},
    time::Instant,
};

use tokio::sync::watch;

use crate::{
    config::{ClientSettings, Mac, Rank, Source},
    fair::Device,
    history, lock, usage,
};
use leases::Leases;
pub use leases::parse as parse_leases;
use register::{Id, Register};
pub use register::{Record, Stored};
pub use taps::{Tap, Via};
use taps::{Taps, Weights};

type HardwareAddresses = Box<dyn Fn(IpAddr) -> Option<[u8; 6]> + Send + Sync>;

pub struct Devices {
    settings: watch::Receiver<ClientSettings>,
    state: Mutex<State>,
    leases: Mutex<Leases>,
    /// Knows the sender of a packet before the kernel's table of neighbours does.
    witness: OnceLock<HardwareAddresses>,
}

#[derive(Default)]
struct State {
    register: Register,
    taps: Taps,
    links: Links,
    /// Datagrams' payload that is not booked on a link yet, by device and whether it went direct.
    datagrams: HashMap<(u16, bool), [u64; 2]>,
    /// Of the datagram sessions.
    sessions: Weights,
    neighbours: Option<(Instant, HashMap<IpAddr, [u8; 6]>)>,
}

/// The uplinks, as bytes are booked on them.
#[derive(Default)]
pub struct Links {
    pub by_address: BTreeMap<IpAddr, String>,
    /// The one that takes what goes outside the tunnel.
    pub preferred: String,
}

impl Devices {
    pub fn new(settings: watch::Receiver<ClientSettings>) -> Arc<Self> {
        Arc::new(Self {
            settings,
            state: Mutex::default(),
            leases: Mutex::default(),
            witness: OnceLock::new(),
        })
    }

    pub fn set_witness(&self, witness: impl Fn(IpAddr) -> Option<[u8; 6]> + Send + Sync + 'static) {
        self.witness.set(Box::new(witness)).ok();
    }

    /// The device that sends from this address.
    pub fn at(&self, ip: IpAddr) -> Device {
        let (ip, state) = (ip.to_canonical(), &mut *lock(&self.state));
        let number = state.register.known(ip).unwrap_or_else(|| {
            let id = self.identify(ip, state);
            state.register.enter(ip, id)
        });
        Device::new(number, self.rank(state.register.get(number)))
    }

    fn identify(&self, ip: IpAddr, state: &mut State) -> Id {
        if ip.is_loopback() || state.links.by_address.contains_key(&ip) {
            return Id::ThisHost;
        }
        let seen = self.witness.get().and_then(|witness| witness(ip));
        let found = seen.or_else(|| {
            // Forged sources must not have the table read for each packet.
            state
                .neighbours
                .take_if(|(at, _)| at.elapsed().as_millis() > 100);
            let read = || {
                (
                    Instant::now(),
                    crate::os::neighbours().into_iter().flatten().collect(),
                )
            };
            state
                .neighbours
                .get_or_insert_with(read)
                .1
                .get(&ip)
                .copied()
        });
        found.map_or(Id::Address(ip), |mac| Id::Hardware(Mac(mac)))
    }

    fn rank(&self, record: &Record) -> Rank {
        let settings = self.settings.borrow();
        let rule = settings
            .priority
            .iter()
            .find(|rule| record.is(&rule.device));
        rule.map(|rule| rule.level).unwrap_or_default()
    }

    /// Whether `--bypass-source` names its hardware address. The firewall deals with ranges.
    pub fn is_bypassed(&self, device: Device) -> bool {
        let macs = self.settings.borrow().bypass_macs.clone();
        !macs.is_empty() && {
            let state = lock(&self.state);
            let record = state.register.get(device.number());
            macs.into_iter().any(|mac| record.is(&Source::Mac(mac)))
        }
    }

    /// Books a connection's payload on the device, until the tap is dropped.
    pub fn tap(self: &Arc<Self>, device: Device, via: Via) -> Tap {
        lock(&self.state)
            .taps
            .open(self.clone(), device.number(), via)
    }

    /// Bytes sent and received.
    pub fn count_datagram(&self, device: Device, is_direct: bool, bytes: [usize; 2]) {
        let mut state = lock(&self.state);
        let pending = state
            .datagrams
            .entry((device.number(), is_direct))
            .or_default();
        *pending = [0, 1].map(|way| pending[way] + bytes[way] as u64);
    }

    /// Books all that has been carried so far. `sessions` has the payload on each datagram path.
    pub fn settle(&self, links: Links, sessions: Vec<(IpAddr, [u64; 2])>) {
        let reset_day = self
            .settings
            .borrow()
            .uplinks
            .iter()
            .find_map(|it| it.reset_day);
        let state = &mut *lock(&self.state);
        let now = history::now() as i64;
        state.register.follow_calendar(now, |then| {
            usage::is_new_period(then, now, reset_day.map_or(1, |day| day.0))
        });
        state.links = links;
        state.taps.settle_all(&state.links, &mut state.register);
        state.sessions.read(
            sessions
                .into_iter()
                .map(|(ip, bytes)| ((ip, 0).into(), bytes)),
        );
        for ((number, is_direct), bytes) in state.datagrams.drain() {
            let weights = if is_direct {
                &Weights::default()
            } else {
                &state.sessions
            };
            weights.book(bytes, &state.links, state.register.get_mut(number));
        }
        state.register.sample_rates();
    }

    /// Those that have used most come first.
    pub fn list(&self) -> Vec<(Record, Rank)> {
        let mut leases = lock(&self.leases);
        leases.refresh(&self.settings.borrow().leases);
        let register = &mut lock(&self.state).register;
        register.name_all(&leases);
        let mut all = Vec::from_iter(register.records().map(|it| (it.clone(), self.rank(it))));
        all.sort_by_key(|(record, _)| std::cmp::Reverse(record.total().iter().sum::<u64>()));
        all
    }

    pub fn restore(&self, stored: Stored) {
        lock(&self.state).register.restore(stored);
    }

    pub fn take_unstored(&self, is_whole: bool) -> Vec<Stored> {
        self.list();
        lock(&self.state).register.take_unstored(is_whole)
    }
}
