//! How fast a path may be used, and who uses it next.
//!
//! Each sender holds a [`Share`] of a shared path, which has the one window, pacer and estimate for
//! all senders of a [`Group`] that cross it (RFC 3124, RFC 8699). Nothing here knows of sequence
//! numbers or packet formats.

mod ack_thinning;
mod algorithms;
mod classifier;
mod fair_queue;
mod group;
mod loss;
mod pacer;
mod rate;
mod reserve;
mod rtt;
mod share;
mod shared_path;
mod turn;
mod validation;
mod wakeups;

pub(crate) use ack_thinning::AckThinning;
pub(crate) use algorithms::Sibling;
pub use algorithms::{
    AckReport, CongestionControl, CongestionController, ControllerFactory, UnknownCongestionControl,
};
pub(crate) use classifier::Classifier;
pub use classifier::Priority;
pub(crate) use fair_queue::Class;
pub use fair_queue::Tenant;
pub use group::Group;
pub(crate) use group::PathKey;
pub(crate) use loss::LossRate;
#[cfg(test)]
pub(crate) use rate::RateSampler;
pub(crate) use rate::Stamp;
pub use reserve::Reserve;
pub(crate) use reserve::{Demand, Entitlement};
pub(crate) use rtt::{INITIAL_TIMEOUT, Rtt, backed_off, backed_off_from};
pub(crate) use share::{Load, Share};
pub(crate) use shared_path::{Delivered, PathSettings, RttSample};
pub(crate) use turn::Turn;
pub use validation::IdleRestart;
pub(crate) use wakeups::{Wakeup, Wakeups};
