//! Programs that send datagrams: a steady flow to an echo, and a sender that acts like QUIC.

use std::{collections::BTreeMap, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use mpstack_core::Tenant;
use mpstack_sim::{Network, Side};

use super::{Outcome, ms, secs};

pub trait Program {
    fn on_datagram(&mut self, net: &mut Network, at: Side, datagram: Bytes);

    /// Sends what is due, and returns when more is.
    fn on_time(&mut self, net: &mut Network, flow: u32) -> Option<Duration>;
}

/// Runs the programs for `time`. Each one's flow is its index.
pub fn run(net: &mut Network, programs: &mut [&mut dyn Program], time: Duration) -> Outcome {
    let mut alarm = Duration::ZERO;
    let step = |net: &mut Network| {
        for side in Side::BOTH {
            while let Some((flow, datagram)) = net.recv_datagram(side) {
                if let Some(program) = programs.get_mut(flow as usize) {
                    program.on_datagram(net, side, datagram);
                }
            }
        }
        let times = (0..).zip(&mut *programs);
        let next = times.filter_map(|(flow, p)| p.on_time(net, flow)).min();
        if let Some(next) = next.filter(|&next| next < alarm || alarm <= net.now()) {
            alarm = next;
            net.after(next.saturating_sub(net.now()), |_| {});
        }
        false
    };
    net.run_for_or_until(time, step).map(drop)
}

/// Datagrams of one size at one rate, which the server sends back. It panics at one that is changed
/// or comes twice.
pub struct Echo {
    size: usize,
    interval: Duration,
    next_at: Option<Duration>,
    flow: u32,
    pub is_stopped: bool,
    /// For each datagram: when it left, whether the server had it, and its round trip.
    log: Vec<(Duration, bool, Option<Duration>)>,
    highest: usize,
    reordered: usize,
    last_arrival: Option<Duration>,
    longest_gap: Duration,
}

/// Loss and reordering are in percent.
#[derive(Debug)]
pub struct Quality {
    pub lost: f64,
    pub reordered: f64,
    pub p99: Duration,
    pub longest_gap: Duration,
}

impl Echo {
    pub fn new(size: usize, per_second: u32) -> Self {
        Self {
            size: size.max(4),
            interval: secs(1) / per_second,
            next_at: None,
            flow: 0,
            is_stopped: false,
            log: Vec::new(),
            highest: 0,
            reordered: 0,
            last_arrival: None,
            longest_gap: Duration::ZERO,
        }
    }

    pub fn call() -> Self {
        Self::new(200, 50)
    }

    pub fn video() -> Self {
        Self::new(1200, 1200)
    }

    fn datagram(&self, number: usize) -> Bytes {
        let mut bytes = (number as u32).to_be_bytes().to_vec();
        bytes.extend((4..self.size).map(|index| ((index + number) % 251) as u8));
        bytes.into()
    }

    /// Of what left at `since` or later, once the last has had time to come back.
    pub fn quality(&self, since: Duration, now: Duration) -> Quality {
        let counted = |at: Duration| at >= since && (self.is_stopped || at + ms(500) < now);
        let log: Vec<_> = self.log.iter().filter(|entry| counted(entry.0)).collect();
        let mut times: Vec<_> = log.iter().filter_map(|entry| entry.2).collect();
        times.sort();
        Quality {
            lost: 100.0 * (log.len() - times.len()) as f64 / log.len() as f64,
            reordered: 100.0 * self.reordered as f64 / self.log.len() as f64,
            p99: *times.get(times.len() * 99 / 100).unwrap_or(&Duration::MAX),
            longest_gap: self.longest_gap,
        }
    }
}

impl Program for Echo {
    fn on_datagram(&mut self, net: &mut Network, at: Side, datagram: Bytes) {
        let (number, now) = ((&datagram[..]).get_u32() as usize, net.now());
        assert!(datagram == self.datagram(number), "{number} was changed");
        let (sent_at, was_echoed, rtt) = &mut self.log[number];
        if at == Side::Server {
            assert!(!std::mem::replace(was_echoed, true), "{number} came twice");
            return net.send_datagram(at, self.flow, datagram);
        }
        assert!(rtt.replace(now - *sent_at).is_none(), "{number} came twice");
        self.reordered += usize::from(number < self.highest);
        self.highest = self.highest.max(number);
        let gap = now - self.last_arrival.replace(now).unwrap_or(now);
        self.longest_gap = self.longest_gap.max(gap);
    }

    fn on_time(&mut self, net: &mut Network, flow: u32) -> Option<Duration> {
        let mut next_at = self.next_at.unwrap_or(net.now());
        while next_at <= net.now() && !self.is_stopped {
            net.send_datagram(Side::Client, flow, self.datagram(self.log.len()));
            self.log.push((net.now(), false, None));
            next_at += self.interval;
        }
        (self.flow, self.next_at) = (flow, Some(next_at));
        self.next_at.filter(|_| !self.is_stopped)
    }
}

/// An endless transfer with CUBIC (RFC 9438), which takes three reordered packets for a loss as
/// RFC 9002 does. Windows are in packets.
pub struct Strict {
    pub tenant: Tenant,
    from: Side,
    flow: u32,
    next_number: u64,
    in_flight: BTreeMap<u64, Duration>,
    window: f64,
    /// The window at the last loss, when that was, and what Reno would have now.
    last_loss: Option<(f64, Duration, f64)>,
    rtt: Duration,
    release_at: Duration,
    /// The receiver's highest number, a bit for it and each below, and what it has not acknowledged.
    receiver: (u64, u128, u32),
    pub delivered: u64,
}

impl Strict {
    /// What QUIC's search for the MTU finds on Ethernet.
    const SIZE: usize = 1452;

    pub fn new(from: Side) -> Self {
        Self {
            tenant: Tenant::default(),
            from,
            flow: 0,
            next_number: 0,
            in_flight: BTreeMap::new(),
            window: 10.0,
            last_loss: None,
            rtt: ms(50),
            release_at: Duration::ZERO,
            receiver: (0, 0, 0),
            delivered: 0,
        }
    }

    fn on_loss(&mut self, now: Duration, sent_at: Duration) {
        if self.last_loss.is_none_or(|(_, at, _)| sent_at > at) {
            let before = self.window;
            self.window = (0.7 * before).max(2.0);
            self.last_loss = Some((before, now, self.window));
        }
    }

    fn grow(&mut self, now: Duration) {
        let Some((most, at, reno)) = &mut self.last_loss else {
            self.window += 1.0;
            return;
        };
        let time = (now - *at + self.rtt).as_secs_f64() - (*most * 0.3 / 0.4).cbrt();
        *reno += 0.53 / self.window;
        let target = (0.4 * time.powi(3) + *most).max(*reno);
        self.window += (target.clamp(self.window, 1.5 * self.window) - self.window) / self.window;
    }

    fn on_ack(&mut self, now: Duration, highest: u64, bits: u128) {
        while let Some(oldest) = self.in_flight.first_entry() {
            let Some(behind) = highest.checked_sub(*oldest.key()) else {
                break;
            };
            let arrived = behind < 128 && bits >> behind & 1 == 1;
            if !arrived && behind < 3 {
                break;
            }
            let sent_at = oldest.remove();
            if arrived {
                self.rtt = (7 * self.rtt + (now - sent_at)) / 8;
                self.grow(now);
            } else {
                self.on_loss(now, sent_at);
            }
        }
    }
}

impl Program for Strict {
    fn on_datagram(&mut self, net: &mut Network, at: Side, mut datagram: Bytes) {
        let number = datagram.get_u64();
        if at == self.from {
            return self.on_ack(net.now(), number, datagram.get_u128());
        }
        self.delivered += Self::SIZE as u64;
        let (highest, bits, owed) = &mut self.receiver;
        let shifted = |bits: u128, by: u64| bits.checked_shl(by as u32).unwrap_or(0);
        *owed += if number == *highest + 1 { 1 } else { 2 };
        *bits = shifted(*bits, number.saturating_sub(*highest));
        *highest = number.max(*highest);
        *bits |= shifted(1, *highest - number);
        if *owed >= 2 {
            *owed = 0;
            let mut ack = highest.to_be_bytes().to_vec();
            ack.put_u128(*bits);
            ack.resize(40, 0);
            net.send_datagram(at, self.flow, ack.into());
        }
    }

    fn on_time(&mut self, net: &mut Network, flow: u32) -> Option<Duration> {
        let (now, patience) = (net.now(), (3 * self.rtt).max(secs(1)));
        self.flow = flow;
        if let Some((_, &last)) = self.in_flight.last_key_value()
            && now >= last + patience
        {
            self.in_flight.clear();
            self.on_loss(now, last);
        }
        while (self.in_flight.len() as f64) < self.window {
            if self.release_at > now {
                return Some(self.release_at);
            }
            let mut packet = self.next_number.to_be_bytes().to_vec();
            packet.resize(Self::SIZE, 0);
            net.send_datagram_as(self.from, self.tenant, flow, packet.into());
            self.in_flight.insert(self.next_number, now);
            self.next_number += 1;
            let earliest = now.saturating_sub(ms(1));
            self.release_at = self.release_at.max(earliest) + self.rtt.div_f64(1.25 * self.window);
        }
        self.in_flight.values().last().map(|&last| last + patience)
    }
}
