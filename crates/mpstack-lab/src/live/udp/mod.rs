//! UDP traffic: steady flows to an echo, QUIC and WebRTC.

mod call;
mod echo;
mod peers;
mod quic;

pub use call::Call;
pub use echo::Echo;
pub use peers::Peers;
pub use quic::QuicTransfer;

use std::time::Duration;

/// How soon a thread that waits for a datagram notices that it should end.
const POLL: Duration = Duration::from_millis(50);
const MAX_DATAGRAM: usize = 1 << 16;
