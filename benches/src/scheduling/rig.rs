//! Paths that share 1 Gbit/s, with round trips spread evenly over 10 to 100 ms and windows to
//! match. Every second segment is acknowledged, and the application tops the backlog up after
//! each ACK. The rig's own work is part of every figure.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use mpstack_sched::{Ack, Flight, Instant, MAX_PATHS, Object, Path, PathId, Paths, View};

use super::{Connection, SEGMENT_BITS};

pub const MSS: u64 = 1428;
const BURST: u64 = 45 * MSS;
/// The application declares objects of this size.
const OBJECT: u64 = 100 * MSS;
const ACKS_PER_LOSS: u64 = 5000;

/// A send queue with its scheduler.
pub trait Queue {
    fn write(&mut self, bytes: u64);
    fn unsent(&self) -> u64;
    fn first_unsent(&self) -> u64;
    fn schedule(&mut self, view: &View<'_>);
    fn pull(&mut self, path: PathId, max: u64, acked: u64, now: Instant) -> Option<Range<u64>>;
    fn on_ack(&mut self, ack: &Ack, loss: bool);
}

#[derive(Default)]
struct Link {
    rtt: u64,
    flights: VecDeque<Sent>,
    /// When the bottleneck is next free.
    free_at: u64,
}

struct Sent {
    range: Range<u64>,
    at: u64,
    in_flight: u64,
}

pub struct Rig<Q> {
    queue: Q,
    waiting: u64,
    paths: Paths,
    links: Vec<Link>,
    /// For each path: when its next ACK comes, and the first byte that it covers.
    next_ack: [u64; MAX_PATHS],
    oldest: [u64; MAX_PATHS],
    /// The nanoseconds for which two segments occupy a bottleneck.
    ack_spacing: u64,
    objects: Vec<Object>,
    first_object: usize,
    now: u64,
    written: u64,
    acked: u64,
    sent: u64,
    acks: u64,
}

impl<Q: Queue> Rig<Q> {
    pub fn new(queue: Q, count: usize, waiting: u64) -> Self {
        let segment_time = SEGMENT_BITS as u64 * count as u64;
        let (mut paths, mut links) = (Paths::new(), Vec::new());
        for slot in 0..count {
            let rtt = 10_000_000 + 90_000_000 * slot as u64 / (count as u64 - 1);
            let mut path = Path::new(PathId::new(slot));
            (path.mss, path.cwnd) = (MSS, (rtt / segment_time).next_multiple_of(2) * MSS);
            (path.ssthresh, path.bytes_acked) = (path.cwnd, 1);
            path.srtt = Duration::from_nanos(rtt);
            (path.min_rtt, path.latest_rtt, path.rttvar) = (path.srtt, path.srtt, path.srtt / 50);
            path.delivery_rate = MSS * 1_000_000_000 / segment_time;
            (path.link_rate, path.pacing_rate) = (path.delivery_rate, path.delivery_rate * 6 / 5);
            path.loss_rate = 0.5 / ACKS_PER_LOSS as f64;
            paths.push(path);
            links.push(Link {
                rtt,
                ..Link::default()
            });
        }
        Self {
            queue,
            waiting,
            paths,
            links,
            next_ack: [u64::MAX; MAX_PATHS],
            oldest: [u64::MAX; MAX_PATHS],
            ack_spacing: 2 * segment_time,
            objects: vec![Object::new(0..OBJECT, true)],
            first_object: 0,
            now: 0,
            written: 0,
            acked: 0,
            sent: 0,
            acks: 0,
        }
    }

    pub fn now(&self) -> Instant {
        Instant::from_nanos(self.now)
    }

    fn acknowledge(&mut self) {
        let slots = 0..self.links.len();
        let slot = slots
            .clone()
            .min_by_key(|&slot| self.next_ack[slot])
            .unwrap_or(0);
        let link = &mut self.links[slot];
        let Some(first) = link.flights.front() else {
            return;
        };
        self.now = self.now.max(self.next_ack[slot]);
        self.acks += 1;
        let now = Instant::from_nanos(self.now);
        let mut ack = Ack::new(PathId::new(slot), now, Instant::from_nanos(first.at));

        while ack.bytes < 2 * MSS
            && let Some(sent) = link.flights.front_mut()
        {
            let bytes = (sent.range.end - sent.range.start).min(2 * MSS - ack.bytes);
            (sent.range.start, sent.in_flight) = (sent.range.start + bytes, sent.in_flight + bytes);
            (ack.bytes, ack.in_flight_at_send) = (ack.bytes + bytes, sent.in_flight);
            link.flights.pop_front_if(|sent| sent.range.is_empty());
        }
        link.free_at = self.now + self.ack_spacing;

        // The estimate wanders by a few per cent, so that no plan stays the same for long.
        let wander = (self.acks % 512).abs_diff(256) * link.rtt / 8192;
        let path = &mut self.paths.as_mut_slice()[slot];
        path.srtt = Duration::new(0, (link.rtt + wander) as u32);
        (path.in_flight, path.bytes_acked) =
            (path.in_flight - ack.bytes, path.bytes_acked + ack.bytes);
        (path.rtt_sampled_at, path.last_acked_at) = (now, now);
        self.note_oldest(slot);

        let in_flight = slots.map(|slot| self.oldest[slot]);
        self.acked = self
            .acked
            .max(in_flight.fold(self.queue.first_unsent(), u64::min));
        self.queue
            .on_ack(&ack, self.acks.is_multiple_of(ACKS_PER_LOSS));
    }

    fn note_oldest(&mut self, slot: usize) {
        let link = &self.links[slot];
        (self.next_ack[slot], self.oldest[slot]) = match link.flights.front() {
            Some(sent) => (link.free_at.max(sent.at + link.rtt), sent.range.start),
            None => (u64::MAX, u64::MAX),
        };
    }

    fn write(&mut self) {
        let bytes = self.waiting * MSS - self.queue.unsent();
        self.queue.write(bytes);
        self.written += bytes;
        while let Some(last) = self.objects.last().filter(|last| last.end <= self.written) {
            self.objects
                .push(Object::new(last.end..last.end + OBJECT, true));
        }
        while self.objects[self.first_object].end <= self.acked {
            self.first_object += 1;
        }
        if self.first_object > self.objects.len() / 2 {
            self.objects.drain(..std::mem::take(&mut self.first_object));
        }
    }

    /// Schedules and pulls, and again for as long as that leaves a path with room and no tags.
    fn transmit(&mut self) {
        let now = self.now();
        loop {
            let mut view = View::new(now, &self.paths);
            (view.acked, view.written) = (self.acked, self.written);
            view.objects = &self.objects[self.first_object..];
            if let Some(slot) = self.oldest.iter().position(|&start| start == self.acked) {
                let sent = &self.links[slot].flights[0];
                let sent_at = Instant::from_nanos(sent.at);
                view.oldest = Some(Flight::new(PathId::new(slot), sent.range.clone(), sent_at));
            }
            self.queue.schedule(&view);

            let (before, mut room_left) = (self.sent, false);
            for slot in 0..self.links.len() {
                room_left |= self.fill(slot);
            }
            if self.sent == before || !room_left {
                return;
            }
        }
    }

    /// Returns whether the path still has room.
    fn fill(&mut self, slot: usize) -> bool {
        let now = self.now();
        while self.paths.as_slice()[slot].room() >= MSS {
            let path = &mut self.paths.as_mut_slice()[slot];
            let max = (path.room() / MSS * MSS).min(BURST);
            let Some(range) = self.queue.pull(path.id, max, self.acked, now) else {
                return true;
            };
            let (len, in_flight) = (range.end - range.start, path.in_flight);
            (path.in_flight, path.last_sent_at) = (in_flight + len, now);
            self.sent += len.div_ceil(MSS);
            self.links[slot].flights.push_back(Sent {
                range,
                at: self.now,
                in_flight,
            });
            if in_flight == 0 {
                self.note_oldest(slot);
            }
        }
        false
    }
}

impl<Q: Queue> Connection for Rig<Q> {
    fn send(&mut self, segments: u64) -> u64 {
        let start = self.sent;
        while self.sent - start < segments {
            self.acknowledge();
            self.write();
            self.transmit();
            assert!(
                self.next_ack.iter().any(|&at| at != u64::MAX),
                "the scheduler has stalled"
            );
        }
        self.sent - start
    }
}
