//! The host side of mpstack. It moves IP packets and knows nothing of Multipath TCP.
//!
//! Applications use the `mpstack` crate, which drives this one.
//!
//! The stack sends from private addresses ([`AddressPlan`]) that the host does not own. Each
//! [`Lane`] ties one of them to an uplink, and one of two carriers takes its packets there:
//!
//! - [`Host`] routes them from a TUN device ([`Queue`]) and translates their address;
//! - [`udp`] wraps them in datagrams, which needs no privilege.
//!
//! Off Linux there are only the uplinks, the UDP carrier and the packets of other hosts' flows.
//!
//! Types with a file descriptor never block, and [`Readable`] waits for them. The others block
//! briefly.

mod addresses;
mod error;
mod finding;
mod flow;
#[doc(hidden)]
pub mod parsers;
mod snapshot;
pub mod udp;
mod uplinks;

pub use addresses::AddressPlan;
pub use finding::{Finding, Severity};
pub use flow::{Captured, Ends, IcmpError, Protocol, Reassembly, Syn};
pub use snapshot::{Interface, Snapshot};
pub use uplinks::{Lane, LinkProblem, PathSpec, Uplink, Uplinks};

#[cfg(target_os = "linux")]
mod device;
#[cfg(target_os = "linux")]
mod diagnose;
#[cfg(target_os = "linux")]
mod forwarding;
#[cfg(target_os = "linux")]
mod gate;
#[cfg(target_os = "linux")]
mod host;
#[cfg(target_os = "linux")]
mod intercept;
#[cfg(target_os = "linux")]
mod netlink;
#[cfg(target_os = "linux")]
mod nft;
#[cfg(target_os = "linux")]
mod privilege;
#[cfg(target_os = "linux")]
mod procfs;
#[cfg(target_os = "linux")]
mod readable;
#[cfg(target_os = "linux")]
mod sys;
#[cfg(target_os = "linux")]
mod udp_burst;

#[cfg(target_os = "linux")]
pub use self::{
    device::{Burst, Queue, Received},
    diagnose::{diagnose_lans, diagnose_tun, diagnose_udp, diagnose_uplinks},
    gate::Gate,
    host::Host,
    intercept::{
        Classifier, Handover, Intake, InterceptRules, Standing, Tracker, Verdict, Witness, exempt,
        lift_blocks,
    },
    netlink::{Monitor, QueueProbe, neighbours},
    readable::Readable,
    sys::{Timer, unacknowledged_bytes, unlock_buffer_sizes},
    udp_burst::UdpBurst,
    uplinks::UplinkRoute,
};
