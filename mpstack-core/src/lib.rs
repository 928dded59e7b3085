//! TCP and Multipath TCP (RFC 8684) as a state machine without I/O.
//!
//! An [`Endpoint`] is one host. It has no clock, socket, thread or source of randomness: the caller
//! passes in the time and IP packets, and takes out packets, events and the next deadline. The same
//! code therefore runs on a TUN device and in the simulator.
//!
//! ```
//! use mpstack_core::{Checksum, ConnectionConfig, Endpoint, EndpointConfig, Event, Instant, LocalAddress};
//!
//! /// Carries everything that `from` has to send.
//! fn carry(now: Instant, from: &mut Endpoint, to: &mut Endpoint) {
//!     while let Some(burst) = from.poll_transmit(now) {
//!         for index in 0..burst.segment_count() {
//!             let mut packet = Vec::new();
//!             burst.write_segment(index, &mut packet);
//!             to.handle_packet(now, &packet, Checksum::Verify);
//!         }
//!     }
//! }
//!
//! let now = Instant::ZERO;
//! let address = "192.0.2.1:80".parse()?;
//! // Outside tests, seed each endpoint from the operating system.
//! let mut server = Endpoint::new(EndpointConfig::default(), [1; 32]);
//! server.listen(address, ConnectionConfig::default())?;
//! let mut client = Endpoint::new(EndpointConfig::default(), [2; 32]);
//! client.add_address(now, LocalAddress::new("198.51.100.1".parse()?));
//! client.add_address(now, LocalAddress::new("203.0.113.1".parse()?));
//!
//! let id = client.connect(now, address, ConnectionConfig::default())?;
//! client.stream(now, id).unwrap().write(b"hello")?;
//! for _ in 0..4 {
//!     carry(now, &mut client, &mut server);
//!     carry(now, &mut server, &mut client);
//! }
//!
//! let Some((accepted, Event::Accepted { .. })) = server.poll_event() else { panic!() };
//! let mut stream = server.stream(now, accepted).unwrap();
//! assert_eq!(stream.read_bytes(100)?.unwrap(), "hello");
//! assert_eq!(stream.stats().subflows.len(), 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod common;
mod config;
mod congestion;
mod connection;
pub mod datagram;
mod endpoint;
mod error;
mod event;
mod guarded;
mod keys;
mod memory;
mod path;
mod range_set;
mod send_queue;
mod stats;
mod subflow;
mod table;
mod tcp;
mod transmit;
mod wire;

pub use config::{ConnectionConfig, EndpointConfig};
pub use congestion::{
    AckReport, CongestionControl, CongestionController, ControllerFactory, Group, IdleRestart,
    Priority, Reserve, Tenant, UnknownCongestionControl,
};
pub use connection::{Frame, Stream};
pub use endpoint::{Endpoint, Sessions};
pub use error::{OpenError, StreamError};
pub use event::{ConnectionId, Event, ObjectReport, PathChange, PathEvent};
pub use mpstack_sched::Instant;
pub use path::LocalAddress;
pub use stats::{AddressStats, ConnectionStats, Counters, Health, SubflowState, SubflowStats};
pub use transmit::Transmit;
pub use wire::Checksum;
