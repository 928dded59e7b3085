//! The insides of the `mpstack-lab` command.
//!
//! This library serves that binary and the project's own tests. It is not a stable API: to run the
//! simulator from code, use `mpstack-sim`.

#[doc(hidden)]
pub mod calls;
#[doc(hidden)]
pub mod household;
#[doc(hidden)]
pub mod live;
#[doc(hidden)]
pub mod parallel;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod reproduce;
#[doc(hidden)]
pub mod scenario;
#[doc(hidden)]
pub mod sim;
#[doc(hidden)]
pub mod stats;
#[doc(hidden)]
pub mod sweep;
#[doc(hidden)]
pub mod table;
