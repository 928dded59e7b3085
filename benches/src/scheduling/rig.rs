//! Paths that share a [`Load`]'s rate, with windows to match their round trips, and an application
//! that writes after each ACK. The rig's own work is part of every figure.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use mpstack_sched::{Ack, Flight, Instant, MAX_PATHS, Object, Path, PathId, Paths, View};

use super::load::{Load, Traffic};
use super::{Connection, SEGMENT_BITS};

pub const MSS: u64 = 1428;
/// The whole segments in 64 kB, the most that leaves at once with segmentation offload.
const BURST: u64 = 45 * MSS;
/// An endless stream is declared as objects of this size.
const OBJECT: u64 = 100 * MSS;
const INITIAL_WINDOW: u64 = 10 * MSS;

/// A send queue with its scheduler.
pub trait Queue {
    fn write(&mut self, bytes: u64);
    fn unsent(&self) -> u64;
    fn first_unsent(&self) -> u64;
    fn schedule(&mut self, view: &View<'_>);
    /// A range within the peer's `window`, and whether it is a copy.
    fn pull(
        &mut self,
        path: PathId,
        max: u64,
        window: Range<u64>,
        now: Instant,
    ) -> Option<(Range<u64>, bool)>;
    fn on_ack(&mut self, ack: &Ack);
    /// A lost segment has left again. The first of a round trip is a congestion event.
    fn on_repair(&mut self, _resent: &Flight, _is_first: bool) {}
}

#[derive(Default)]
struct Link {
    rtt: u64,
    /// The window that fills it.
    full: u64,
    flights: VecDeque<Sent>,
    /// When the bottleneck is next free.
    free_at: u64,
    /// When its latest repair ends.
    recovers_at: u64,
}

struct Sent {
    range: Range<u64>,
    at: u64,
    in_flight: u64,
}

pub struct Rig<Q> {
    queue: Q,
    load: Load,
    paths: Paths,
    links: Vec<Link>,
    /// For each path: when its next ACK comes, and the first byte that it covers.
    next_ack: [u64; MAX_PATHS],
    oldest: [u64; MAX_PATHS],
    /// The nanoseconds for which the segments of one ACK occupy a bottleneck.
    ack_spacing: u64,
    objects: Vec<Object>,
    first_object: usize,
    now: u64,
    written: u64,
    acked: u64,
    /// New segments.
    sent: u64,
    pulls: u64,
    acks: u64,
    /// The ACK that shows the next loss.
    next_loss: u64,
    objects_begun: usize,
}

impl<Q: Queue> Rig<Q> {
    pub fn new(queue: Q, count: usize, load: Load) -> Self {
        let segment_time = SEGMENT_BITS as u64 * count as u64 / load.gbit;
        let [nearest, farthest] = load.rtts;
        let (mut paths, mut links) = (Paths::new(), Vec::new());
        for slot in 0..count {
            let rtt = nearest + (farthest - nearest) * slot as u64 / (count as u64 - 1);
            let mut path = Path::new(PathId::new(slot));
            (path.mss, path.cwnd) = (
                MSS,
                (rtt / segment_time).next_multiple_of(load.per_ack) * MSS,
            );
            (path.ssthresh, path.bytes_acked) = (path.cwnd, 1);
            path.srtt = Duration::from_nanos(rtt);
            (path.min_rtt, path.latest_rtt, path.rttvar) = (path.srtt, path.srtt, path.srtt / 50);
            path.delivery_rate = MSS * 1_000_000_000 / segment_time;
            (path.link_rate, path.pacing_rate) = (path.delivery_rate, path.delivery_rate * 6 / 5);
            path.loss_rate = 1.0 / (load.per_ack * load.acks_per_loss) as f64;
            paths.push(path);
            links.push(Link {
                rtt,
                full: path.cwnd,
                ..Link::default()
            });
        }
        Self {
            queue,
            load,
            paths,
            links,
            next_ack: [u64::MAX; MAX_PATHS],
            oldest: [u64::MAX; MAX_PATHS],
            ack_spacing: load.per_ack * segment_time,
            objects: Vec::new(),
            first_object: 0,
            now: 0,
            written: 0,
            acked: 0,
            sent: 0,
            pulls: 0,
            next_loss: load.acks_per_loss,
            acks: 0,
            objects_begun: 0,
        }
    }

    pub fn now(&self) -> Instant {
        Instant::from_nanos(self.now)
    }

    /// What each path has carried, copies included.
    #[cfg(test)]
    pub fn path_bytes(&self) -> Vec<u64> {
        let paths = self.paths.as_slice().iter();
        paths
            .map(|path| path.bytes_acked + path.in_flight)
            .collect()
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
        let oldest = first.range.clone();
        let mut ack = Ack::new(PathId::new(slot), now, Instant::from_nanos(first.at));

        let per_ack = self.load.per_ack * MSS;
        while ack.bytes < per_ack
            && let Some(sent) = link.flights.front_mut()
        {
            let bytes = (sent.range.end - sent.range.start).min(per_ack - ack.bytes);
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
        if path.cwnd < link.full {
            path.cwnd = link.full.min(path.cwnd + ack.bytes);
        }
        path.in_recovery = self.now < link.recovers_at;
        // The window stays, as that of `lowq` or BBR does under random loss.
        if self.acks == self.next_loss {
            // An odd stride, so that the losses do not all fall on one path.
            self.next_loss += self.load.acks_per_loss | 1;
            let lost = oldest.start..oldest.end.min(oldest.start + MSS);
            let is_first = !std::mem::replace(&mut path.in_recovery, true);
            if is_first {
                link.recovers_at = self.now + link.rtt;
            }
            self.queue
                .on_repair(&Flight::new(path.id, lost, now), is_first);
        }
        self.note_oldest(slot);

        let in_flight = slots.map(|slot| self.oldest[slot]);
        self.acked = self
            .acked
            .max(in_flight.fold(self.queue.first_unsent(), u64::min));
        self.queue.on_ack(&ack);
    }

    fn note_oldest(&mut self, slot: usize) {
        let link = &self.links[slot];
        (self.next_ack[slot], self.oldest[slot]) = match link.flights.front() {
            Some(sent) => (link.free_at.max(sent.at + link.rtt), sent.range.start),
            None => (u64::MAX, u64::MAX),
        };
    }

    fn is_idle(&self) -> bool {
        self.next_ack[..self.links.len()]
            .iter()
            .all(|&at| at == u64::MAX)
    }

    fn write(&mut self) {
        match self.load.traffic {
            Traffic::Endless(waiting) => self.top_up(waiting),
            Traffic::Objects(sizes) if self.is_idle() && self.queue.unsent() == 0 => {
                self.begin_object(sizes[self.objects_begun % sizes.len()] * MSS);
            }
            Traffic::Objects(_) => {}
        }
    }

    fn top_up(&mut self, waiting: u64) {
        let bytes = waiting * MSS - self.queue.unsent();
        self.queue.write(bytes);
        self.written += bytes;
        while let end = self.objects.last().map_or(0, |last| last.end)
            && end <= self.written
        {
            self.objects.push(Object::new(end..end + OBJECT, true));
        }
        while self.objects[self.first_object].end <= self.acked {
            self.first_object += 1;
        }
        if self.first_object > self.objects.len() / 2 {
            self.objects.drain(..std::mem::take(&mut self.first_object));
        }
    }

    fn begin_object(&mut self, bytes: u64) {
        self.objects.clear();
        self.objects
            .push(Object::new(self.written..self.written + bytes, true));
        self.queue.write(bytes);
        (self.written, self.objects_begun) = (self.written + bytes, self.objects_begun + 1);
        for path in self.paths.as_mut_slice() {
            path.cwnd = INITIAL_WINDOW;
        }
    }

    fn window(&self) -> Range<u64> {
        self.acked..self.acked + self.load.window * MSS
    }

    /// Schedules and pulls, and again for as long as that leaves a path with room and no tags.
    fn transmit(&mut self) {
        let now = self.now();
        loop {
            let mut view = View::new(now, &self.paths);
            (view.acked, view.written) = (self.acked, self.written);
            view.window_end = self.window().end;
            view.objects = &self.objects[self.first_object..];
            if let Some(slot) = (0..self.links.len()).find(|&slot| self.oldest[slot] == self.acked)
            {
                let sent = &self.links[slot].flights[0];
                let sent_at = Instant::from_nanos(sent.at);
                view.oldest = Some(Flight::new(PathId::new(slot), sent.range.clone(), sent_at));
            }
            self.queue.schedule(&view);

            let (before, mut room_left) = (self.pulls, false);
            for slot in 0..self.links.len() {
                room_left |= self.fill(slot);
            }
            if self.pulls == before || !room_left {
                return;
            }
        }
    }

    /// Returns whether the path still has room.
    fn fill(&mut self, slot: usize) -> bool {
        let (now, window) = (self.now(), self.window());
        while self.paths.as_slice()[slot].room() >= MSS {
            let path = &mut self.paths.as_mut_slice()[slot];
            let max = (path.room() / MSS * MSS).min(BURST);
            let Some((range, is_copy)) = self.queue.pull(path.id, max, window.clone(), now) else {
                return true;
            };
            let (len, in_flight) = (range.end - range.start, path.in_flight);
            (path.in_flight, path.last_sent_at) = (in_flight + len, now);
            self.sent += if is_copy { 0 } else { len.div_ceil(MSS) };
            self.pulls += 1;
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
            assert!(!self.is_idle(), "the scheduler has stalled");
        }
        self.sent - start
    }
}
