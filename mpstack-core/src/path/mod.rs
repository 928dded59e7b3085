//! Path management: the host's addresses, which subflows to open, whether they still work, what the
//! peer must be told of them, and what is known of each path.

mod addresses;
mod estimates;
mod history;
mod liveness;
mod manager;
pub(crate) mod race;
mod signals;

pub(crate) use addresses::Addresses;
pub use addresses::LocalAddress;
pub(crate) use estimates::Estimates;
pub(crate) use history::{Finding, History, Route};
pub(crate) use liveness::Liveness;
pub(crate) use manager::PathManager;
pub(crate) use signals::Signals;
