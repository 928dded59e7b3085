//! UDP and ping through the tunnel. `docs/datagrams.md` describes what users see, and the formats.
//!
//! ```text
//! ways in ─ Switch ─ DatagramTunnel ══ tunnel ══ DatagramTunnel ─ Subscriber ─ Nat ─ the world
//! ```
//!
//! A flow is all that one inner address and port sends and gets, whatever the destination.

mod bootstrap;
mod datagram_tunnel;
mod direct;
mod flows;
pub mod forward;
mod frames;
pub mod message;
mod meter;
mod nat;
mod published;
mod routes;
mod socket;
mod switch;
mod token_bucket;
mod way;

use std::time::Duration;

use crate::lock;
pub use datagram_tunnel::{Opened, session_options};
pub use frames::split_frame;
pub use meter::{Meter, Reading};
pub use nat::{Nat, Subscriber, Terms, can_ping};
pub use published::PublishedPort;
pub use socket::{Batch, Ends, bind, for_each};
pub use switch::{Route, Switch};
pub use way::Way;

/// How often flows are checked for their end.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// UDP flows of one client.
const MAX_FLOWS: usize = 4096;

/// Calls `sweep` at intervals, for ever.
pub async fn keep_sweeping(sweep: impl Fn()) -> std::convert::Infallible {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        sweep();
    }
}
