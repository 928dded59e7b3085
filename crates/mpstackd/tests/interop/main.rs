//! The daemon on real packets, against Linux's MPTCP, plain TCP and itself.

mod errors;
mod failover;
mod host_faults;
mod library;
mod mtu;
mod opening;
mod resources;
mod schedulers;
mod signalling;
mod support;
mod tools;
mod transfers;
