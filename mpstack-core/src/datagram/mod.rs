//! Unreliable, encrypted datagrams over all of a client's links, as a state machine without I/O.
//!
//! A [`Session`] runs among an endpoint's [`Sessions`](crate::Sessions). It takes and gives UDP payloads,
//! and shares each path's congestion control with the connections of its [`Group`](crate::Group).
//! A call goes first and is copied across two links; a transfer is spread over them, repaired and put
//! back in order. `docs/datagram-wire.md` has the format and the reasons.

mod config;
mod crypto;
mod dialer;
mod inbound;
mod outbound;
mod path;
mod piece;
mod session;
mod stats;
mod transit;
mod window;
mod wire;

pub use config::{Route, SessionConfig, Uplink};
pub use crypto::{Cipher, PacketKey, Ticket};
pub use session::{Session, SessionId, TooLarge};
pub use stats::{PathState, PathStats, Rejection, Rejections, SessionStats};
pub use wire::{MAX_DATAGRAM, is_packet};
