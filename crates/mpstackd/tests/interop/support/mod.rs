//! What the tests share.

mod cases;
mod host_state;
mod rig;
mod sockets;

pub use cases::*;
pub use host_state::*;
pub use rig::*;
pub use sockets::*;
