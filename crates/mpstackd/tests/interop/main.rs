//! The daemon on real packets, against Linux's MPTCP, plain TCP and itself.

mod errors;
mod failover;
mod host_faults;
mod resources;
mod rig;
mod schedulers;
mod signalling;
mod tools;
mod transfers;
