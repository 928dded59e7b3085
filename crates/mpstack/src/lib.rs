//! Multipath TCP ([RFC 8684]) in user space, with streams and listeners like those of `tokio::net`.
//!
//! A [`Stack`] spreads each connection over all of the host's uplinks. It talks to Linux's MPTCP,
//! and falls back to plain TCP with any other peer.
//!
//! ```no_run
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # async fn fetch() -> std::io::Result<()> {
//! let stack = mpstack::Stack::builder().path("wlan0").path("wwan0").build().await?;
//! let mut stream = stack.connect("example.org:80").await?;
//! stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
//! let mut page = Vec::new();
//! stream.read_to_end(&mut page).await?;
//! # Ok(()) }
//! ```
//!
//! | Runs on | Needs | Talks to |
//! |---|---|---|
//! | [`Carrier::Tun`], the default | `CAP_NET_ADMIN` and `nft` | any TCP or MPTCP peer |
//! | [`Carrier::Udp`] | nothing | mpstack on the same carrier |
//! | `memory` links | the feature `memory` | stacks in the same process |
//!
//! The first needs Linux. The others also build for macOS, Windows and Android, where uplinks may
//! be [sockets that you hand over](Builder::build_on_sockets).
//!
//! With the feature `axum`, `axum::serve` takes a [`Listener`]. With `hyper`, `HttpConnector` connects
//! hyper-util's client. With `datagram`, `datagram::Socket` bonds unreliable datagrams.
//!
//! The stack's work is done by tasks on the runtime that builds it, which needs its I/O and time
//! drivers. It is fastest on a current-thread runtime.
//!
//! [RFC 8684]: https://www.rfc-editor.org/rfc/rfc8684

mod adapters;
mod batch_limit;
mod builder;
mod carrier;
pub mod datagram;
mod event;
mod flows;
pub mod host;
#[cfg(target_os = "linux")]
mod intercept;
mod limits;
mod listener;
#[cfg(feature = "memory")]
pub mod memory;
mod options;
mod platform;
mod site;
mod stack;
mod status;
mod stream;
mod watch;
mod wire;
mod worker;

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "hyper")]
pub use adapters::HttpConnector;
pub use builder::Builder;
pub use bytes::Bytes;
pub use carrier::Carrier;
pub use event::Event;
pub use flows::{Device, Flows, Incoming};
#[cfg(target_os = "linux")]
pub use intercept::Interceptor;
pub use listener::Listener;
pub use mpstack_core::{
    AckReport, CongestionControl, CongestionController, ConnectionStats, ControllerFactory,
    Counters, Frame, Group, ObjectReport, PathChange, PathEvent, Priority, Reserve, SubflowState,
    SubflowStats, Tenant, UnknownCongestionControl,
};
#[doc(no_inline)]
pub use mpstack_sched as sched;
pub use mpstack_sched::{SchedulerFactory, SchedulerKind};
pub use mpstack_tun::PathSpec;
pub use mpstack_tun::{Captured, Ends, IcmpError, Protocol};
#[cfg(target_os = "linux")]
pub use mpstack_tun::{InterceptRules, Verdict};
pub use options::Options;
pub use stack::Stack;
pub use status::{UplinkState, UplinkStatus};
pub use stream::{Control, Events, OwnedReadHalf, OwnedWriteHalf, Stream};
pub use watch::UplinkWatch;

/// Locks even after a panic elsewhere, because the host must still be restored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Turns an IPv4-mapped IPv6 address into the IPv4 address that it stands for.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn shut_down() -> std::io::Error {
    std::io::Error::new(
        std::io::ErrorKind::NotConnected,
        "the stack has been shut down",
    )
}
