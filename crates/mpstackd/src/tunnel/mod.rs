//! The authenticated, encrypted tunnel. `docs/tunnel.md` describes its wire format.
//!
//! Every flow has a multipath connection, a channel, to itself, so one that stalls holds up no
//! other. Channels are opened ahead of need and serve one flow after another.

mod channel;
mod client;
mod fields;
pub mod gauge;
pub mod handshake;
pub mod key;
mod measure;
pub mod message;
pub mod offer;
pub mod records;
mod registry;
mod server;

use std::time::Duration;

pub use channel::Channel;
pub use client::{
    Claim, Client, Health, Lease, LinkGauges, Publication, Remote, Report, ServerId, Servers,
    carry_datagrams, try_server,
};
pub use server::{Account, Accounts, Doors, SPARE_CHANNELS, Server};

/// How long a peer has to prove that it holds the key.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client leaves a channel unused before it pings: just under [`IDLE_TIMEOUT`].
const PING_INTERVAL: Duration = Duration::from_secs(80);
/// How long a server keeps a channel that carries neither a flow nor a ping.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// How long a server may take to resolve and reach a destination.
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);
