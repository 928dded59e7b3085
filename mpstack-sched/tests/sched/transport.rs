//! The least transport that can drive a scheduler: fixed windows and delays, no loss and no link
//! rate, as in the papers' worked examples. It has no guard against stalls, so that they show.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use mpstack_sched::{Ack, Backlog, Flight, Instant, Object, Path, Paths, Scheduler, View};

use crate::frozen::Frozen;

pub struct Transport {
    pub paths: Vec<Path>,
    pub window: u64,
    pub buffer: u64,
    /// The most that is pulled at once.
    pub burst: u64,
    pub objects: Vec<Object>,
    /// A path that stops being offered once this much is acknowledged.
    pub silent: Option<(usize, u64)>,
    backlog: Backlog,
    /// Each path's transmissions, with the bytes in flight when they left.
    flights: Vec<VecDeque<(Flight, u64)>>,
    /// Ranges delivered ahead of `acked`.
    early: BTreeMap<u64, u64>,
    now: Instant,
    acked: u64,
    written: u64,
}

#[derive(Debug, Default)]
pub struct Run {
    /// When the last byte first reached the receiver, and when its ACK came back.
    pub arrived: Duration,
    pub acked: Duration,
    pub path_bytes: Vec<u64>,
    pub new_bytes: u64,
    pub pulls: u64,
    /// By the scheduler and the backlog.
    pub allocations: u64,
}

impl Transport {
    /// Paths given as (RTT in ms, window in segments).
    pub fn new(paths: &[(u64, u64)]) -> Self {
        Self {
            paths: Frozen::new(paths, 0).paths,
            window: 1 << 40,
            buffer: 1 << 40,
            burst: 1 << 16,
            objects: Vec::new(),
            silent: None,
            backlog: Backlog::new(),
            flights: vec![VecDeque::new(); paths.len()],
            early: BTreeMap::new(),
            now: Instant::ZERO,
            acked: 0,
            written: 0,
        }
    }

    /// Writes `bytes` more, and runs until they are acknowledged. Panics on a stall.
    pub fn send(&mut self, scheduler: &mut dyn Scheduler, bytes: u64) -> Run {
        let mut run = Run {
            path_bytes: vec![0; self.paths.len()],
            ..Run::default()
        };
        let end = self.written + bytes;
        while self.acked < end {
            let writable = end.min(self.acked + self.buffer) - self.written;
            self.backlog.push(writable);
            self.written += writable;
            while self.transmit(scheduler, &mut run) {}
            self.acknowledge(scheduler, &mut run);
        }
        run.acked = self.now.since(Instant::ZERO);
        run
    }

    fn transmit(&mut self, scheduler: &mut dyn Scheduler, run: &mut Run) -> bool {
        let silent = self
            .silent
            .filter(|&(_, from)| self.acked >= from)
            .map(|(slot, _)| slot);
        let mut paths = Paths::new();
        self.paths
            .iter()
            .filter(|p| Some(p.id.index()) != silent)
            .for_each(|&p| paths.push(p));
        let mut view = View::new(self.now, &paths);
        (view.acked, view.written) = (self.acked, self.written);
        (view.window_end, view.buffer_end) = (self.acked + self.window, self.acked + self.buffer);
        view.objects = &self.objects[self.objects.partition_point(|o| o.end <= self.acked)..];
        let mut flights = self.flights.iter().flatten().map(|(flight, _)| flight);
        view.oldest = flights
            .find(|flight| flight.range.contains(&self.acked))
            .cloned();
        let backlog = &mut self.backlog;
        run.allocations +=
            allocation_counter::measure(|| scheduler.schedule(&view, backlog)).count_total;

        let pulls = run.pulls;
        for id in view.paths.iter().map(|path| path.id) {
            let path = &mut self.paths[id.index()];
            loop {
                let max = path
                    .sendable()
                    .min((self.burst / path.mss).max(1) * path.mss);
                let mut pulled = None;
                let pull = || pulled = backlog.pull(id, max, view.acked, view.window_end);
                run.allocations += allocation_counter::measure(pull).count_total;
                let Some(pulled) = pulled else { break };

                let len = pulled.range.end - pulled.range.start;
                assert!(len <= max && pulled.range.end <= view.window_end.min(view.written));
                path.in_flight += len;
                run.path_bytes[id.index()] += len;
                run.new_bytes += if pulled.duplicate { 0 } else { len };
                run.pulls += 1;
                let flight = Flight::new(id, pulled.range, self.now);
                scheduler.on_sent(&flight);
                self.flights[id.index()].push_back((flight, path.in_flight));
            }
        }
        run.pulls > pulls
    }

    /// Moves on to the next ACK, or to the time that the scheduler asked for.
    fn acknowledge(&mut self, scheduler: &mut dyn Scheduler, run: &mut Run) {
        let due = |slot: usize| {
            Some((
                self.flights[slot].front()?.0.sent_at + self.paths[slot].srtt,
                slot,
            ))
        };
        let next = (0..self.paths.len()).filter_map(due).min();
        let wake_at = self
            .backlog
            .take_requests()
            .wake_at
            .filter(|&at| at > self.now);
        if let Some(at) = wake_at.filter(|&at| next.is_none_or(|(ack_at, _)| at < ack_at)) {
            self.now = at;
            return;
        }
        let Some((at, slot)) = next else {
            panic!(
                "{} stalls at byte {} of {}",
                scheduler.name(),
                self.acked,
                self.written
            );
        };
        let (flight, in_flight_at_send) = self.flights[slot].pop_front().unwrap();
        let (path, len) = (&mut self.paths[slot], flight.range.end - flight.range.start);
        self.now = at;
        (path.in_flight, path.bytes_acked) = (path.in_flight - len, path.bytes_acked + len);
        (path.rtt_sampled_at, path.last_acked_at) = (at, at);
        let mut ack = Ack::new(path.id, at, flight.sent_at);
        (ack.bytes, ack.in_flight_at_send) = (len, in_flight_at_send);
        run.allocations += allocation_counter::measure(|| scheduler.on_ack(&ack)).count_total;

        if flight.range.end > self.acked {
            run.arrived = run
                .arrived
                .max(flight.sent_at.since(Instant::ZERO) + path.srtt / 2);
        }
        let end = self.early.entry(flight.range.start).or_default();
        *end = flight.range.end.max(*end);
        while let Some(first) = self
            .early
            .first_entry()
            .filter(|first| *first.key() <= self.acked)
        {
            self.acked = self.acked.max(first.remove());
        }
    }
}
