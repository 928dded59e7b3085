//! Addresses, and the kernel's TCP sockets on the near side of the relay.

mod accept;
mod destination;
mod dial;
mod guard;
mod resolver;
pub mod tcp;

pub use accept::retry_accept;
pub use destination::Destination;
pub use dial::{connect_multipath, connect_tcp};
pub use guard::{Guard, Reach, Rule, has_route};
pub use resolver::Resolver;
