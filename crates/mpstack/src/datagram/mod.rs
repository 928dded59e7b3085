//! Unreliable, encrypted datagrams over all uplinks at once, for calls, games and QUIC.
//!
//! They travel in UDP on either [carrier](crate::Carrier), and only between two mpstack stacks. A
//! call is copied across two links, so it survives a cut without a gap. A transfer is spread
//! over the links and put back in order. Both share each link's congestion control with the
//! connections of their [`Group`](crate::Group).
//!
//! All of it needs the feature `datagram`. `Socket` is like `tokio::net::UdpSocket`. [`Session`] is
//! what lies under it, for a tunnel that carries many flows and has a handshake of its own.

#[cfg(feature = "datagram")]
mod cipher;
#[cfg(feature = "datagram")]
mod handshake;
mod listener;
mod session;
#[cfg(feature = "datagram")]
mod socket;

pub use mpstack_core::datagram::{
    Cipher, MAX_DATAGRAM, PacketKey, PathState, PathStats, Rejections, SessionStats, Ticket,
};
pub use session::{Port, Session, SessionOptions};
#[cfg(feature = "datagram")]
pub use socket::Socket;
