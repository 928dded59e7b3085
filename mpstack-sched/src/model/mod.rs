//! Estimates and mechanisms that schedulers build on.

mod delay;
mod follower;
mod growth;
mod inflow;
mod limits;
mod split;
mod tagging;
mod unblock;

pub(crate) use delay::DelayEstimator;
pub(crate) use follower::Follower;
pub(crate) use growth::{GrowthMeter, Window, later_rounds_sooner};
pub(crate) use inflow::{Coming, Inflow, TRAIN_SEGMENTS, measures_first, unwritten};
pub(crate) use limits::Limits;
pub(crate) use split::PathBound;
pub(crate) use tagging::{MAX_RUNS, can_send_new, keep_tags, nearest, ranked, retag, starved};
pub(crate) use unblock::Unblocker;
