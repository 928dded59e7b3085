//! Addresses, and the kernel's TCP sockets on the near side of the relay.

mod destination;
mod dial;
pub mod tcp;

pub use destination::Destination;
pub use dial::{connect_multipath, connect_tcp};
