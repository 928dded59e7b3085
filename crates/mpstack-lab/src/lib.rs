//! The `mpstack-lab` command as a library.
//!
//! An [`Entrant`] takes your own scheduler or congestion control through a [`Scenario`], with
//! [`compare`], or through the random link sets of [`run_sweep`]. The hidden modules serve the binary
//! and the project's own tests. For a network of your own making, use `mpstack-sim`.

#[doc(hidden)]
pub mod calls;
#[doc(hidden)]
pub mod household;
#[doc(hidden)]
pub mod live;
#[doc(hidden)]
pub mod parallel;
#[doc(hidden)]
pub mod promise;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod reproduce;
#[doc(hidden)]
pub mod scenario;
#[doc(hidden)]
pub mod senders;
#[doc(hidden)]
pub mod sim;
#[doc(hidden)]
pub mod stats;
#[doc(hidden)]
pub mod sweep;
#[doc(hidden)]
pub mod table;
mod target;

#[doc(inline)]
pub use {
    scenario::Scenario,
    sim::{Comparison, Entrant, compare},
    sweep::run_beside as run_sweep,
};
