//! Link models and a virtual-clock network that runs the mpstack core.
//!
//! A [`Network`] joins a client with up to eight paths to a server. Both run the same code as the
//! daemon, on a clock that jumps from one event to the next, so a run depends on nothing but its
//! seed. The network writes known data for you and checks every byte that is read.
//!
//! ```
//! use std::time::Duration;
//! use mpstack_sim::{ConnectionConfig, Network, Path, Side};
//!
//! let mut net = Network::builder()
//!     .path(Path::new(50.0, Duration::from_millis(20)))
//!     .path(Path::new(30.0, Duration::from_millis(60)))
//!     .config(ConnectionConfig::default()) // your scheduler goes here
//!     .build();
//! let (_client, server) = net.establish()?;
//! let took = net.transfer(server, 5_000_000)?;
//! assert!(took < Duration::from_secs(2));
//! assert!(net.traffic(1, Side::Client).payload_delivered > 0);
//! # Ok::<(), mpstack_sim::SimError>(())
//! ```
//!
//! The settings and statistics that it takes and gives are re-exported, and the rest of the core and
//! the schedulers are [`engine`] and [`sched`], so this crate is the only one that a user needs.
//!
//! With `MPSTACK_SIM_LOG=1` in the environment, every packet and event is printed on stderr.

mod ends;
mod link;
mod network;
mod packet;

pub use ends::{Side, Socket};
pub use link::{DelayTrace, Link, LinkConfig, LinkStats, Trace, TraceError};
pub use network::{
    Delivery, Middlebox, Network, NetworkBuilder, Path, SimError, SocketStatus, Traffic, Wire,
};
pub use packet::{MptcpOption, Segment};
#[doc(no_inline)]
pub use {
    bytes::Bytes,
    mpstack_core as engine,
    mpstack_core::{
        AckReport, CongestionControl, CongestionController, ConnectionConfig, ConnectionStats,
        ControllerFactory, EndpointConfig, Frame, Group, Instant, ObjectReport, StreamError,
        SubflowState, SubflowStats,
    },
    mpstack_sched as sched,
    mpstack_sched::{SchedulerFactory, SchedulerKind},
};
