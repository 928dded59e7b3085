//! The devices that have been seen, up to a limit, and each one's bytes in this period.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    net::IpAddr,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::leases::Leases;
use crate::config::{Mac, Source};

const MAX_DEVICES: usize = 256;
/// IPv6 hosts take a new one each day.
const MAX_ADDRESSES: usize = 8;
const MAX_LINKS: usize = 16;
/// An address may pass to another device, so it is looked up again after this.
const TRUSTED_FOR: Duration = Duration::from_secs(5);
/// A new IPv4 address is the same device's if its last has begun nothing for so long.
const RENUMBERED_AFTER: Duration = Duration::from_secs(600);
/// The record of all that have lost their own.
const OTHERS: u16 = 0;

#[derive(Clone, Copy, PartialEq)]
pub enum Id {
    Others,
    ThisHost,
    Hardware(Mac),
    /// One more IPv4 host with that hardware address, as a WiFi repeater makes of its clients.
    Behind(Mac, IpAddr),
    /// One behind another router, or on a link without hardware addresses.
    Address(IpAddr),
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Others => f.write_str("others"),
            Self::ThisHost => f.write_str("this host"),
            Self::Hardware(mac) => mac.fmt(f),
            Self::Behind(mac, ip) => write!(f, "{mac} {ip}"),
            Self::Address(ip) => ip.fmt(f),
        }
    }
}

impl Id {
    fn parse(text: &str) -> Option<Self> {
        if let Some((mac, ip)) = text.split_once(' ').filter(|_| text.contains(':')) {
            return Some(Self::Behind(mac.parse().ok()?, ip.parse().ok()?));
        }
        let named = [Self::Others, Self::ThisHost]
            .into_iter()
            .find(|id| id.to_string() == text);
        named
            .or(text.parse().map(Self::Hardware).ok())
            .or(text.parse().map(Self::Address).ok())
    }
}

#[derive(Clone)]
pub struct Record {
    pub id: Id,
    /// The one that it gave its DHCP server.
    pub name: Option<String>,
    /// The latest first.
    pub addresses: Vec<IpAddr>,
    /// Bytes sent and received on each link.
    pub links: BTreeMap<String, [u64; 2]>,
    pub mbit: [f32; 2],
    /// Booked since the rates were last taken.
    unsampled: [u64; 2],
    seen_at: Option<Instant>,
    is_stored: bool,
}

/// A record in the history's file. A later one replaces an earlier, and one without links deletes it.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct Stored {
    id: String,
    name: Option<String>,
    addresses: Vec<IpAddr>,
    counted_at: i64,
    links: BTreeMap<String, [u64; 2]>,
}

impl Record {
    fn new(id: Id) -> Self {
        Self {
            id,
            name: None,
            addresses: Vec::new(),
            links: BTreeMap::new(),
            mbit: [0.0; 2],
            unsampled: [0; 2],
            seen_at: None,
            is_stored: true,
        }
    }

    pub fn is(&self, source: &Source) -> bool {
        match source {
            Source::Range(range) => self.addresses.iter().any(|ip| range.0.contains(ip)),
            Source::Mac(mac) => {
                matches!(self.id, Id::Hardware(own) | Id::Behind(own, _) if own == *mac)
            }
        }
    }

    /// What people know it by.
    pub fn label(&self) -> String {
        let address = self.addresses.iter().min_by_key(|ip| ip.is_ipv6());
        let address = address
            .filter(|_| self.id != Id::ThisHost)
            .map(IpAddr::to_string);
        self.name
            .clone()
            .or(address)
            .unwrap_or_else(|| self.id.to_string())
    }

    pub fn total(&self) -> [u64; 2] {
        self.links
            .values()
            .fold([0; 2], |sum, &bytes| add(sum, bytes))
    }

    pub fn book(&mut self, link: &str, bytes: [u64; 2]) {
        if bytes != [0; 2] {
            self.unsampled = add(self.unsampled, bytes);
            self.keep(link, bytes);
        }
    }

    fn keep(&mut self, link: &str, bytes: [u64; 2]) {
        let has_room = self.links.len() < MAX_LINKS || self.links.contains_key(link);
        let count = self
            .links
            .entry(if has_room { link } else { "others" }.into())
            .or_default();
        (*count, self.is_stored) = (add(*count, bytes), false);
    }
}

fn add(first: [u64; 2], second: [u64; 2]) -> [u64; 2] {
    [0, 1].map(|way| first[way].saturating_add(second[way]))
}

pub struct Register {
    /// A device's number is its place.
    records: Vec<Record>,
    /// With the time of the lookup.
    by_address: HashMap<IpAddr, (u16, Instant)>,
    /// Those that were stored, and have since lost their place.
    removed: Vec<Id>,
    counted_at: Option<i64>,
    sampled_at: Instant,
}

impl Default for Register {
    fn default() -> Self {
        Self {
            records: vec![Record::new(Id::Others)],
            by_address: HashMap::new(),
            removed: Vec::new(),
            counted_at: None,
            sampled_at: Instant::now(),
        }
    }
}

impl Register {
    pub fn known(&self, ip: IpAddr) -> Option<u16> {
        let &(number, at) = self.by_address.get(&ip)?;
        (at.elapsed() < TRUSTED_FOR).then_some(number)
    }

    /// A device that is not known by its hardware address now stays the one that it was.
    pub fn enter(&mut self, ip: IpAddr, id: Id) -> u16 {
        let before = self.by_address.get(&ip).map(|&(number, _)| number);
        let kept = before.filter(|_| id == Id::Address(ip));
        let number = kept.unwrap_or_else(|| self.number_of(self.told_apart(ip, id)));
        if number == OTHERS {
            return number;
        }
        if let Some(before) = before {
            self.records[usize::from(before)]
                .addresses
                .retain(|&it| it != ip);
        }
        let record = &mut self.records[usize::from(number)];
        record.addresses.retain(|&it| it != ip);
        record.addresses.insert(0, ip);
        record.seen_at = Some(Instant::now());
        if record.addresses.len() > MAX_ADDRESSES {
            let oldest = record.addresses.iter().rposition(IpAddr::is_ipv6);
            let oldest = oldest.filter(|&place| place > 0).unwrap_or(MAX_ADDRESSES);
            self.by_address.remove(&record.addresses.remove(oldest));
        }
        self.by_address.insert(ip, (number, Instant::now()));
        number
    }

    /// A device has one IPv4 address at a time.
    fn told_apart(&self, ip: IpAddr, id: Id) -> Id {
        let (Id::Hardware(mac), IpAddr::V4(_)) = (id, ip) else {
            return id;
        };
        let is_in_use = |other: &IpAddr| {
            let seen = self
                .by_address
                .get(other)
                .filter(|_| other.is_ipv4() && *other != ip);
            seen.is_some_and(|(_, at)| at.elapsed() < RENUMBERED_AFTER)
        };
        let apart = Id::Behind(mac, ip);
        let is_apart =
            |it: &Record| it.id == apart || (it.id == id && it.addresses.iter().any(is_in_use));
        if self.records.iter().any(is_apart) {
            apart
        } else {
            id
        }
    }

    /// At the limit, it takes the place of the idle device that has used least. So forged sources
    /// replace each other.
    fn number_of(&mut self, id: Id) -> u16 {
        if let Some(place) = self.records.iter().position(|it| it.id == id) {
            return place as u16;
        }
        if self.records.len() <= MAX_DEVICES {
            self.records.push(Record::new(id));
            return self.records.len() as u16 - 1;
        }
        let is_idle = |it: &Record| {
            it.mbit == [0.0; 2] && it.seen_at.is_none_or(|at| at.elapsed() > TRUSTED_FOR)
        };
        let idle = self
            .records
            .iter()
            .enumerate()
            .skip(1)
            .filter(|(_, it)| is_idle(it));
        let Some((place, _)) = idle.min_by_key(|(_, it)| it.total().into_iter().max()) else {
            return OTHERS;
        };
        let old = std::mem::replace(&mut self.records[place], Record::new(id));
        self.by_address
            .retain(|_, (number, _)| usize::from(*number) != place);
        if old.is_stored && !old.links.is_empty() && self.removed.len() < MAX_DEVICES {
            self.removed.push(old.id);
        }
        for (link, bytes) in old.links {
            self.records[usize::from(OTHERS)].keep(&link, bytes);
        }
        place as u16
    }

    pub fn get(&self, number: u16) -> &Record {
        &self.records[usize::from(number)]
    }

    pub fn get_mut(&mut self, number: u16) -> &mut Record {
        &mut self.records[usize::from(number)]
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|it| !it.links.is_empty())
    }

    /// `has_ended` says whether the period of that time is over.
    pub fn follow_calendar(&mut self, now: i64, has_ended: impl Fn(i64) -> bool) {
        if self.counted_at.is_some_and(has_ended) {
            for record in self.records.iter_mut().filter(|it| !it.links.is_empty()) {
                (record.links, record.is_stored) = (BTreeMap::new(), false);
            }
        }
        self.counted_at = self.counted_at.max(Some(now));
    }

    /// Takes the rates over a second or more.
    pub fn sample_rates(&mut self) {
        let seconds = self.sampled_at.elapsed().as_secs_f64();
        if seconds > 0.9 {
            for record in &mut self.records {
                let bytes = std::mem::take(&mut record.unsampled);
                record.mbit =
                    bytes.map(|bytes| (bytes as f64 * 8e-3 / seconds).round() as f32 / 1e3);
            }
            self.sampled_at = Instant::now();
        }
    }

    /// A device keeps its name after its lease has gone.
    pub fn name_all(&mut self, leases: &Leases) {
        for record in &mut self.records {
            let name = match record.id {
                Id::Hardware(mac) => leases.name(Some(mac), &record.addresses),
                Id::Address(ip) | Id::Behind(_, ip) => leases.name(None, &[ip]),
                Id::Others | Id::ThisHost => None,
            };
            record.name = name.map(String::from).or(record.name.take());
        }
    }

    pub fn restore(&mut self, stored: Stored) {
        let Some(id) = Id::parse(&stored.id) else {
            return;
        };
        let number = self.number_of(id);
        let record = self.get_mut(number);
        (record.name, record.links) = (
            stored.name,
            stored.links.into_iter().take(MAX_LINKS + 1).collect(),
        );
        record.addresses = stored.addresses.into_iter().take(MAX_ADDRESSES).collect();
        self.counted_at = Some(stored.counted_at);
    }

    pub fn take_unstored(&mut self, is_whole: bool) -> Vec<Stored> {
        let mut removed = Vec::from_iter(self.removed.drain(..).map(Record::new));
        removed
            .iter_mut()
            .for_each(|record| record.is_stored = false);
        let stored = removed
            .iter_mut()
            .chain(&mut self.records)
            .filter_map(|record| {
                let was_stored = std::mem::replace(&mut record.is_stored, true);
                let is_due = if is_whole {
                    !record.links.is_empty()
                } else {
                    !was_stored
                };
                is_due.then(|| Stored {
                    id: record.id.to_string(),
                    name: record.name.clone(),
                    addresses: record.addresses.clone(),
                    counted_at: self.counted_at.unwrap_or(0),
                    links: record.links.clone(),
                })
            });
        stored.collect()
    }
}

#[test]
fn forged_sources_neither_grow_it_nor_push_out_a_real_device() {
    let (mut register, tv) = (Register::default(), Id::Hardware(Mac([2, 0, 0, 0, 0, 7])));
    let [v4, v6]: [IpAddr; 2] = ["192.168.1.7", "2001:db8::7"].map(|ip| ip.parse().unwrap());
    let number = register.enter(v4, tv);
    assert_eq!(register.enter(v6, tv), number);
    register.get_mut(number).book("wan1", [10, 5000]);
    let repeated = register.enter([192, 168, 1, 8].into(), tv);
    let id = register.get(repeated).id;
    assert!(repeated != number && Id::parse(&id.to_string()) == Some(id));
    for ip in (0..10_000).map(|bits| IpAddr::from(std::net::Ipv4Addr::from_bits(bits))) {
        let forged = register.enter(ip, Id::Address(ip));
        register.get_mut(forged).book("wan1", [1, 0]);
        register.records.iter_mut().for_each(|it| it.seen_at = None);
    }
    assert!(
        register.by_address.len() <= MAX_DEVICES + 1 && register.records.len() == MAX_DEVICES + 1
    );
    assert_eq!(
        register.records().map(|it| it.total()[0]).sum::<u64>(),
        10_010
    );

    let mut restarted = Register::default();
    register
        .take_unstored(true)
        .into_iter()
        .for_each(|it| restarted.restore(it));
    let number = restarted.enter(v4, tv);
    assert_eq!(restarted.get(number).total(), [10, 5000]);
    assert_eq!(restarted.get(number).addresses, [v4, v6]);
}
