//! Addresses, and the kernel's TCP sockets on the near side of the relay.

mod accept;
mod destination;
mod dial;
mod groups;
mod guard;
mod port;
mod resolver;
mod response;
pub mod tcp;

pub use accept::retry_accept;
pub use destination::Destination;
pub use dial::{connect_multipath, connect_tcp, race};
pub use groups::Groups;
pub use guard::{Guard, Reach, Rule, has_route};
pub use port::{Port, Ports};
pub use resolver::{Resolver, ask_over_every_link, own_name_server};
pub use response::response;
