//! A connection frozen at one instant, on which to ask a scheduler for one decision.

use std::time::Duration;

use mpstack_sched::{Backlog, Flight, Instant, Object, Path, PathId, Paths, Scheduler, View};

pub const MSS: u64 = 1000;

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn id(slot: usize) -> PathId {
    PathId::new(slot)
}

pub struct Frozen {
    pub paths: Vec<Path>,
    pub backlog: Backlog,
    pub now: Instant,
    pub acked: u64,
    pub written: u64,
    pub window_end: u64,
    pub buffer_end: u64,
    pub objects: Vec<Object>,
    pub oldest: Option<Flight>,
}

impl Frozen {
    /// Idle, probed paths given as (RTT in ms, window in segments), and `segments` to send.
    pub fn new(paths: &[(u64, u64)], segments: u64) -> Self {
        let path = |(slot, &(rtt_ms, cwnd)): (usize, &(u64, u64))| {
            let mut path = Path::new(id(slot));
            (path.mss, path.cwnd, path.bytes_acked) = (MSS, cwnd * MSS, 1);
            (path.srtt, path.min_rtt) = (ms(rtt_ms), ms(rtt_ms));
            path
        };
        let mut frozen = Self {
            paths: paths.iter().enumerate().map(path).collect(),
            backlog: Backlog::new(),
            now: Instant::ZERO,
            acked: 0,
            written: 0,
            window_end: u64::MAX,
            buffer_end: u64::MAX,
            objects: Vec::new(),
            oldest: None,
        };
        frozen.write(segments);
        frozen
    }

    pub fn write(&mut self, segments: u64) {
        self.backlog.push(segments * MSS);
        self.written += segments * MSS;
    }

    pub fn leave_slow_start(&mut self) {
        self.paths
            .iter_mut()
            .for_each(|path| path.ssthresh = path.cwnd);
    }

    /// Runs the scheduler, and returns the segments tagged for each path.
    pub fn schedule(&mut self, scheduler: &mut dyn Scheduler) -> Vec<u64> {
        let mut paths = Paths::new();
        self.paths.iter().for_each(|&path| paths.push(path));
        let mut view = View::new(self.now, &paths);
        (view.acked, view.written) = (self.acked, self.written);
        (view.window_end, view.buffer_end) = (self.window_end, self.buffer_end);
        (view.objects, view.oldest) = (&self.objects, self.oldest.clone());
        scheduler.schedule(&view, &mut self.backlog);
        self.paths
            .iter()
            .map(|path| self.backlog.tagged(path.id) / MSS)
            .collect()
    }

    /// Pulls all that is queued for a path, whatever its window, and returns the segments'
    /// numbers, counted from one as in the papers.
    pub fn pull(&mut self, slot: usize) -> Vec<u64> {
        let mut numbers = Vec::new();
        while let Some(pulled) = self
            .backlog
            .pull(id(slot), MSS, self.acked, self.window_end)
        {
            self.paths[slot].in_flight += MSS;
            numbers.push(pulled.range.start / MSS + 1);
        }
        numbers
    }
}
