//! Addresses, and the kernel's TCP sockets on the near side of the relay.

mod accept;
mod destination;
mod dial;
mod groups;
mod guard;
mod links;
mod port;
mod resolver;
mod response;
pub mod tcp;

pub use accept::retry_accept;
pub use destination::Destination;
pub use dial::{HEAD_START, connect_by, connect_multipath, connect_tcp, race};
pub use groups::Groups;
pub use guard::{Guard, Reach, Rule};
pub use links::{Links, Route};
pub use port::{Ports, ServerPort};
pub use resolver::{Resolver, ask_over_every_link, own_name_server};
pub use response::response;
