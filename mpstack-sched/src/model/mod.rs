//! Estimates and mechanisms that schedulers build on.

mod delay;
mod follower;
mod growth;
mod guess;
mod inflow;
mod limits;
mod split;
mod tagging;
mod unblock;

pub(crate) use delay::DelayEstimator;
pub use follower::Follower;
pub(crate) use growth::GrowthMeter;
pub use growth::{Window, later_rounds_sooner};
pub(crate) use guess::Guess;
pub use inflow::unwritten;
pub(crate) use inflow::{Coming, Inflow, TRAIN_SEGMENTS, measures_first};
pub(crate) use limits::Limits;
pub(crate) use split::PathBound;
pub use tagging::{MAX_RUNS, can_send_new, keep_tags, nearest, ranked, retag, starved};
pub use unblock::{Blocking, Unblocker};
