//! Path management: the host's addresses, what is known of each path, which paths a connection opens
//! subflows on, and what the peer must be told of them.
//!
//! Each type here owns its state and returns decisions, which the connection carries out.

mod addresses;
mod attempts;
mod estimates;
mod history;
mod manager;
mod race;
mod signals;
mod situation;
mod standby;
mod table;

pub use addresses::LocalAddress;
pub(crate) use history::Finding;
pub(crate) use manager::{Action, PathManager};
pub(crate) use race::{Race, Step};
pub(crate) use signals::{Signal, Signals};
pub(crate) use situation::Situation;
pub(crate) use table::PathTable;
