//! An edge proxy that bonds several uplinks with Multipath TCP.
//!
//! This crate is a program. Its one interface is [`Tunnel`], with which an application on the `mpstack`
//! crate reaches the internet through a server.

mod admin;
mod bypass;
mod cipher;
mod cli;
mod config;
mod daemon;
mod datagrams;
mod devices;
mod doctor;
mod fair;
mod history;
mod ingress;
mod library;
mod log;
mod net;
mod objects;
mod os;
mod relay;
mod setup;
mod shared;
mod tally;
mod tunnel;
mod usage;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[doc(hidden)]
pub use cli::main;
pub use library::{Tunnel, TunnelStream};

/// Everything that reads untrusted bytes, free of I/O.
#[doc(hidden)]
pub mod parsers {
    pub use crate::{
        bypass::{hello, quic},
        config::parse as config,
        datagrams::{message as datagram, split_frame},
        devices::parse_leases as leases,
        fair::Device,
        history::parse as history,
        ingress::{
            http_proxy::{address_to_origin, destination},
            socks::wire as socks,
        },
        net::Destination,
        objects::{Boundary, Detector},
        setup::Invitation,
        tunnel::{gauge::Gauges, handshake, key::Key, message, offer::Offer, records},
    };
}

/// Ignores poisoning, so that a panic in one connection's task does not spread to the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
