//! The cost per segment of deciding, tagging and pulling.

mod by_segment;
mod load;
mod rig;
mod tagged;
#[cfg(test)]
mod tests;

use mpstack_sched::SchedulerKind;

use by_segment::{BUFFER, Labelled, Moving};
use load::{Load, Traffic};
use rig::{Queue, Rig};
use tagged::Tagged;

/// The numbers of paths measured.
pub const PATHS: [usize; 3] = [2, 4, 8];

/// The numbers of segments that are kept waiting.
pub const WAITING: [u64; 3] = [10, 1000, 100_000];

/// The bits of a full segment's packet: 1 Gbit/s is one segment every 12 µs.
pub const SEGMENT_BITS: f64 = 1500.0 * 8.0;

/// A sender that always has more to send.
pub trait Connection {
    /// Handles ACKs until at least `segments` more new ones have left, and returns how many did.
    fn send(&mut self, segments: u64) -> u64;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sender {
    Tagged(SchedulerKind),
    Labelled,
    Moving,
}

/// One benchmark: a scheduler under a load.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    sender: Sender,
    load: Load,
    paths: usize,
}

impl Case {
    /// Every built-in scheduler and then the baselines, each by its paths and then its loads.
    pub fn all() -> impl Iterator<Item = Self> {
        let built_in = SchedulerKind::ALL.iter().copied().map(Sender::Tagged);
        let senders = built_in.chain([Sender::Labelled, Sender::Moving]);
        let cases = |sender| {
            PATHS.map(|paths| {
                Load::ALL.map(|load| Self {
                    sender,
                    load,
                    paths,
                })
            })
        };
        // The baselines' buffer cannot hold a round trip at 10 Gbit/s.
        let fits = |case: &Self| matches!(case.sender, Sender::Tagged(_)) || case.load.gbit == 1;
        senders.flat_map(cases).flatten().filter(fits)
    }

    /// The scheduler's name.
    pub fn scheduler(&self) -> &'static str {
        match self.sender {
            Sender::Tagged(kind) => kind.name(),
            Sender::Labelled => "sttf-labelled",
            Sender::Moving => "sttf-moving",
        }
    }

    /// The load's name.
    pub fn load(&self) -> &'static str {
        self.load.name
    }

    /// The rate of the load, in Gbit/s.
    pub fn gbit(&self) -> u64 {
        self.load.gbit
    }

    /// The number of paths.
    pub fn paths(&self) -> usize {
        self.paths
    }

    /// Its name among the scheduler's benchmarks.
    pub fn id(&self) -> String {
        format!("{}-paths-{}", self.paths, self.load.name)
    }

    /// A connection in its steady state.
    pub fn connection(&self) -> Box<dyn Connection> {
        match self.sender {
            // Five round trips of the slowest path, so that the backlog has all its holes.
            Sender::Tagged(kind) => self.warm(Tagged::new(kind), self.load, 40_000 * self.gbit()),
            Sender::Labelled => self.warm(Labelled::default(), self.buffered(), BUFFER),
            Sender::Moving => self.warm(Moving::default(), self.buffered(), BUFFER),
        }
    }

    fn warm(&self, queue: impl Queue + 'static, load: Load, segments: u64) -> Box<dyn Connection> {
        let mut rig = Rig::new(queue, self.paths, load);
        rig.send(segments);
        Box::new(rig)
    }

    /// The load, with no more waiting than the baselines' buffer holds.
    fn buffered(&self) -> Load {
        let mut load = self.load;
        if let Traffic::Endless(waiting) = &mut load.traffic {
            *waiting = BUFFER.min(*waiting);
        }
        load
    }
}

/// A scheduler, for measuring it with a backlog of your choice. [`Case`] has the other loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// A scheduler on the tagged send queue.
    Tagged(SchedulerKind),
    /// STTF as its paper built it, moving segments between queues.
    MovingSttf,
}

impl Subject {
    /// Every built-in scheduler, then the baseline.
    pub fn all() -> impl Iterator<Item = Self> {
        let built_in = SchedulerKind::ALL.iter().copied().map(Self::Tagged);
        built_in.chain([Self::MovingSttf])
    }

    /// Its name in benchmarks and tables.
    pub fn name(self) -> &'static str {
        self.case(2, 0).scheduler()
    }

    /// A connection in its steady state.
    pub fn connection(self, paths: usize, waiting: u64) -> Box<dyn Connection> {
        self.case(paths, waiting).connection()
    }

    fn case(self, paths: usize, waiting: u64) -> Case {
        let sender = match self {
            Self::Tagged(kind) => Sender::Tagged(kind),
            Self::MovingSttf => Sender::Moving,
        };
        let load = Load::endless("waiting", waiting);
        Case {
            sender,
            load,
            paths,
        }
    }
}
