//! The Linux host side of mpstack. It moves IP packets and knows nothing of Multipath TCP.
//!
//! Applications use the `mpstack` crate, which drives this one.
//!
//! The stack sends from private addresses ([`AddressPlan`]) that the host does not own. Each
//! [`Lane`] ties one of them to an uplink, and one of two carriers takes its packets there:
//!
//! - [`Host`] routes them from a TUN device ([`Queue`]) and translates their address;
//! - [`udp`] wraps them in datagrams, which needs no privilege.
//!
//! Types with a file descriptor never block, and [`Readable`] waits for them. The others block
//! briefly.

mod addresses;
mod device;
mod diagnose;
mod error;
mod finding;
mod forwarding;
mod gate;
mod host;
mod netlink;
mod nft;
#[doc(hidden)]
pub mod parsers;
mod procfs;
mod readable;
mod sys;
mod tap;
pub mod udp;
mod uplinks;

pub use addresses::AddressPlan;
pub use device::{Burst, Queue, Received};
pub use diagnose::{diagnose_tun, diagnose_udp, diagnose_uplinks};
pub use finding::{Finding, Severity};
pub use gate::Gate;
pub use host::{Host, InterceptRules, Verdict};
pub use netlink::{Monitor, QueueProbe, Snapshot};
pub use readable::Readable;
pub use sys::{Timer, unacknowledged_bytes, unlock_buffer_sizes};
pub use tap::{Captured, IcmpError, Protocol, Tap, TapBuffer};
pub use uplinks::{Lane, LinkProblem, PathSpec, Uplink, Uplinks};
