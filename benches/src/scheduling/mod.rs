//! The cost per segment of deciding, tagging and pulling.

mod moving;
mod rig;
mod tagged;

use mpstack_sched::SchedulerKind;

use moving::MovingSttf;
use rig::Rig;
use tagged::Tagged;

/// The numbers of paths measured.
pub const PATHS: [usize; 3] = [2, 4, 8];

/// The numbers of segments that are kept waiting.
pub const WAITING: [u64; 3] = [10, 1000, 100_000];

/// The bits of a full segment's packet: 1 Gbit/s is one segment every 12 µs.
pub const SEGMENT_BITS: f64 = 1500.0 * 8.0;

/// What is measured.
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
        SchedulerKind::ALL
            .iter()
            .copied()
            .map(Self::Tagged)
            .chain([Self::MovingSttf])
    }

    /// Its name in benchmarks and tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tagged(kind) => kind.name(),
            Self::MovingSttf => "sttf-moving",
        }
    }

    /// A connection in its steady state.
    pub fn connection(self, paths: usize, waiting: u64) -> Box<dyn Connection> {
        match self {
            Self::Tagged(kind) => {
                let mut rig = Rig::new(Tagged::new(kind), paths, waiting);
                // Five round trips of the slowest path, so that the backlog has all its holes.
                rig.send(40_000);
                Box::new(rig)
            }
            // Its cost depends on the backlog alone, and a warm-up would take minutes.
            Self::MovingSttf => {
                let mut rig = Rig::new(MovingSttf::default(), paths, waiting);
                rig.send(1);
                Box::new(rig)
            }
        }
    }
}

/// A sender that always has data.
pub trait Connection {
    /// Handles ACKs until at least `segments` more have left, and returns how many did.
    fn send(&mut self, segments: u64) -> u64;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A scheduler that left paths idle would look cheaper than it is.
    #[test]
    fn every_scheduler_keeps_the_rig_near_a_gigabit() {
        for &kind in SchedulerKind::ALL {
            for paths in PATHS {
                let mut rig = Rig::new(Tagged::new(kind), paths, 100_000);
                rig.send(40_000);
                let start = rig.now();
                let bits = rig.send(80_000) as f64 * SEGMENT_BITS;
                let gbit = bits / rig.now().since(start).as_nanos() as f64;
                // ETC's simulated 4 MB are through before the farthest paths have answered.
                let least = if kind == SchedulerKind::Etc {
                    0.35
                } else {
                    0.7
                };
                assert!(
                    (least..1.05).contains(&gbit),
                    "{kind} on {paths} paths: {gbit} Gbit/s"
                );
            }
        }
    }

    #[test]
    fn the_baseline_shares_the_stream_out_as_tagged_sttf_does() {
        let mut tagged = Rig::new(Tagged::new(SchedulerKind::Sttf), 2, 100);
        let mut moving = Rig::new(MovingSttf::default(), 2, 100);
        assert_eq!(tagged.send(5000), moving.send(5000));
        assert_eq!(tagged.now(), moving.now());
    }
}
