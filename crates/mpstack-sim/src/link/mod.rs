//! One direction of a link: random loss, then a policer, a queue, a transmitter and a wire.

mod codel;
mod config;
mod delays;
mod fading;
mod policer;
#[cfg(test)]
mod tests;
mod trace;

use std::{collections::VecDeque, time::Duration};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use config::Capacity;
pub use config::LinkConfig;
pub use delays::DelayTrace;
pub use trace::{Trace, TraceError};

const ETHERNET_HEADER: usize = 14;

/// What a link has done with the packets given to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkStats {
    /// Packets that reached the far end, duplicates included.
    pub delivered: u64,
    /// Packets lost at random.
    pub lost: u64,
    /// Packets that found the queue full, or that CoDel dropped.
    pub overflowed: u64,
    /// Packets swallowed by a cut.
    pub black_holed: u64,
    /// Packets that the policer had no tokens for.
    pub policed: u64,
    /// Packets given to the link, whatever became of them.
    pub offered: u64,
    /// Bytes that have left the queue, in whole frames.
    pub transmitted_bytes: u64,
}

impl LinkStats {
    /// Packets that the queue or the policer turned away.
    pub fn refused(&self) -> u64 {
        self.overflowed + self.policed
    }
}

/// One direction of a link that carries packets of type `P`.
///
/// It has no clock: each call takes `now`, the time since any fixed origin, which must not go
/// backwards. The same seed and calls give the same results.
#[derive(Debug)]
pub struct Link<P> {
    config: LinkConfig,
    max_queued_bytes: usize,
    max_queued_packets: usize,
    rng: ChaCha8Rng,
    is_cut: bool,
    fading: fading::Fading,
    bucket: policer::Bucket,
    /// Shifts the grants, so that those of different links do not coincide.
    grant_phase: u64,
    /// Packets with their IP lengths and when they came. The first is being transmitted, until
    /// `transmitted_at`.
    queue: VecDeque<(P, usize, u64)>,
    codel: codel::CoDel,
    queued_bytes: usize,
    transmitted_at: u64,
    cursor: trace::Cursor,
    /// Packets with their arrival times, earliest first.
    wire: VecDeque<(u64, P)>,
    last_arrival: u64,
    stats: LinkStats,
}

impl<P: Clone> Link<P> {
    /// An idle link.
    pub fn new(config: LinkConfig, seed: u64) -> Self {
        let (max_queued_bytes, max_queued_packets) = config.queue_limits();
        Self {
            config,
            max_queued_bytes,
            max_queued_packets,
            rng: ChaCha8Rng::seed_from_u64(seed),
            is_cut: false,
            fading: fading::Fading::default(),
            bucket: policer::Bucket::default(),
            grant_phase: ChaCha8Rng::seed_from_u64(!seed).random::<u32>().into(),
            queue: VecDeque::new(),
            codel: codel::CoDel::default(),
            queued_bytes: 0,
            transmitted_at: 0,
            cursor: trace::Cursor::default(),
            wire: VecDeque::new(),
            last_arrival: 0,
            stats: LinkStats::default(),
        }
    }

    /// Offers a packet whose length from the IP header on is `ip_len`. The link adds the Ethernet
    /// header to it. Returns false if the packet was dropped.
    pub fn send(&mut self, now: Duration, packet: P, ip_len: usize) -> bool {
        let now = nanos(now);
        self.transmit_until(now);
        self.stats.offered += 1;
        if self.is_cut {
            self.stats.black_holed += 1;
            return false;
        }
        if self.loses(now) {
            self.stats.lost += 1;
            return false;
        }
        if let Some(policer) = self.config.policer
            && !self.bucket.admits(policer, now, ip_len + ETHERNET_HEADER)
        {
            self.stats.policed += 1;
            return false;
        }
        if self.queued_bytes > self.max_queued_bytes || self.queue.len() > self.max_queued_packets {
            self.stats.overflowed += 1;
            return false;
        }
        if self.queue.is_empty() {
            self.start_transmitting(now, ip_len);
        }
        self.queued_bytes += ip_len + ETHERNET_HEADER;
        self.queue.push_back((packet, ip_len, now));
        true
    }

    /// Takes the next packet that has arrived by `now`.
    pub fn receive(&mut self, now: Duration) -> Option<P> {
        let now = nanos(now);
        self.transmit_until(now);
        let (_, packet) = self.wire.pop_front_if(|(arrival, _)| *arrival <= now)?;
        self.stats.delivered += 1;
        Some(packet)
    }

    /// When to call [`receive`](Self::receive) next: no packet arrives earlier. With jitter, a
    /// delay trace or reordering, that call may find nothing yet.
    pub fn next_wake(&self) -> Option<Duration> {
        let on_wire = self.wire.front().map(|(arrival, _)| *arrival);
        let queued = self.queue.front().map(|_| {
            let steady = self.config.jitter.is_zero();
            self.leaves_at() + if steady { nanos(self.config.delay) } else { 0 }
        });
        let earliest = on_wire.into_iter().chain(queued).min();
        earliest.map(Duration::from_nanos)
    }

    /// How many packets are in the queue, the one being transmitted included.
    pub fn queue_len(&mut self, now: Duration) -> usize {
        self.transmit_until(nanos(now));
        self.queue.len()
    }

    /// How long the link needs, at its mean rate, to send what is in its queue.
    pub fn queue_delay(&mut self, now: Duration) -> Duration {
        self.transmit_until(nanos(now));
        Duration::from_secs_f64(self.queued_bytes as f64 * 8e-6 / self.config.mean_mbit())
    }

    /// Turns the link into a silent black hole. The packets on it are lost too.
    pub fn cut(&mut self) {
        self.is_cut = true;
        self.stats.black_holed += (self.queue.len() + self.wire.len()) as u64;
        self.queue.clear();
        self.wire.clear();
        self.queued_bytes = 0;
        self.cursor = trace::Cursor::default();
        self.last_arrival = 0;
    }

    /// Ends a cut.
    pub fn mend(&mut self) {
        self.is_cut = false;
    }

    /// Changes the rate, delay or anything else from `now` on. Queued packets stay queued.
    pub fn reconfigure(&mut self, now: Duration, change: impl FnOnce(LinkConfig) -> LinkConfig) {
        self.transmit_until(nanos(now));
        self.config = change(self.config.clone());
        (self.max_queued_bytes, self.max_queued_packets) = self.config.queue_limits();
        self.cursor = trace::Cursor::default();
    }

    /// The counts so far.
    pub fn stats(&self) -> LinkStats {
        self.stats
    }

    fn happens(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.random::<f64>() < probability
    }

    fn loses(&mut self, now: u64) -> bool {
        let (share, burst) = (self.config.loss, nanos(self.config.loss_burst));
        match burst > 0 && 0.0 < share && share < 1.0 {
            true => self.fading.is_bad(&mut self.rng, now, share, burst),
            false => self.happens(share),
        }
    }

    /// When the frame that is being transmitted goes on the wire.
    fn leaves_at(&self) -> u64 {
        match nanos(self.config.grant_interval) {
            0 => self.transmitted_at,
            interval => {
                let shifted = self.transmitted_at + self.grant_phase;
                shifted.next_multiple_of(interval) - self.grant_phase
            }
        }
    }

    fn start_transmitting(&mut self, at: u64, ip_len: usize) {
        self.transmitted_at = match &self.config.capacity {
            Capacity::BitsPerSecond(rate) => {
                at + (((ip_len + ETHERNET_HEADER) * 8) as f64 * 1e9 / rate) as u64
            }
            Capacity::Trace { trace, offset } => {
                let offset = nanos(*offset);
                self.cursor.send(trace, at + offset, ip_len) - offset
            }
        };
    }

    fn transmit_until(&mut self, now: u64) {
        while self.transmitted_at <= now
            && let Some((packet, ip_len, _)) = self.queue.pop_front()
        {
            self.queued_bytes -= ip_len + ETHERNET_HEADER;
            self.stats.transmitted_bytes += (ip_len + ETHERNET_HEADER) as u64;
            self.propagate(packet);
            self.manage_queue();
            if let Some(&(_, next_len, _)) = self.queue.front() {
                self.start_transmitting(self.transmitted_at, next_len);
            }
        }
    }

    fn manage_queue(&mut self) {
        let now = self.transmitted_at;
        while self.config.codel
            && let Some(&(_, ip_len, came_at)) = self.queue.front()
            && self
                .codel
                .drops(now, now.saturating_sub(came_at), self.queue.len() == 1)
        {
            self.queue.pop_front();
            self.queued_bytes -= ip_len + ETHERNET_HEADER;
            self.stats.overflowed += 1;
        }
    }

    fn propagate(&mut self, packet: P) {
        let mut delay = nanos(self.config.delay);
        if let Some((trace, offset)) = &self.config.delays {
            delay += nanos(trace.at(Duration::from_nanos(self.leaves_at()) + *offset));
        }
        if !self.config.jitter.is_zero() {
            let noise: f64 = self.rng.sample(StandardNormal);
            delay = (delay as f64 + noise * nanos(self.config.jitter) as f64).max(0.0) as u64;
        }
        self.last_arrival = self.last_arrival.max(self.leaves_at() + delay);
        let mut arrival = self.last_arrival;
        if self.happens(self.config.reorder) {
            arrival += self.rng.random_range(0..=nanos(self.config.reorder_by));
        }
        if self.happens(self.config.duplicate) {
            self.put_on_wire(arrival, packet.clone());
        }
        self.put_on_wire(arrival, packet);
    }

    fn put_on_wire(&mut self, arrival: u64, packet: P) {
        if self.wire.back().is_none_or(|(last, _)| *last <= arrival) {
            self.wire.push_back((arrival, packet));
        } else {
            let place = self.wire.partition_point(|(other, _)| *other <= arrival);
            self.wire.insert(place, (arrival, packet));
        }
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}
