//! UDP and ping through the tunnel. `docs/datagrams.md` describes what users see, and the formats.
//!
//! ```text
//! ways in ─ Switch ─ Conduit ══ tunnel ══ Conduit ─ Nat ─ the world
//! ```
//!
//! A flow is all that one inner address and port sends and gets, whatever the destination.

mod conduit;
pub mod forward;
mod frames;
mod gateway;
pub mod message;
mod meter;
mod nat;
mod socket;
mod switch;
mod table;
mod token_bucket;

use std::time::Duration;

use crate::lock;
pub use conduit::{Opened, session_options};
pub use frames::split_frame;
pub use gateway::Gateway;
pub use meter::{Meter, Reading};
pub use nat::{Screen, can_ping};
pub use socket::{Batch, bind, for_each};
pub use switch::{Switch, Way};

/// How often flows are checked for their end.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// UDP flows of one client.
const MAX_FLOWS: usize = 4096;

/// Calls `sweep` at intervals, for ever.
async fn keep_sweeping(sweep: impl Fn()) -> std::convert::Infallible {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        sweep();
    }
}
