//! Segments that leave inside UDP although the stack's carrier is TUN.

use std::net::{IpAddr, SocketAddr};

use mpstack_core::Transmit;

use crate::wire::UdpWire;

/// Only the first worker has the sockets, so the others hand it their bursts.
#[derive(Default)]
pub(super) struct Detour {
    sources: Vec<IpAddr>,
    pub waiting: Vec<Parcel>,
}

/// A burst, copied.
pub(super) struct Parcel {
    source: IpAddr,
    destination: SocketAddr,
    header: Vec<u8>,
    segment_size: usize,
    payload: Vec<u8>,
}

impl Detour {
    pub fn set(&mut self, source: IpAddr, is_taken: bool) {
        self.sources.retain(|&other| other != source);
        self.sources.extend(is_taken.then_some(source));
    }

    /// Returns whether the burst is one of its own.
    pub fn take(&mut self, burst: &Transmit<'_>, sockets: &mut UdpWire) -> bool {
        let source = burst.source().ip();
        if !self.sources.contains(&source) {
            return false;
        }
        if !sockets.serves(source) {
            self.waiting.push(Parcel {
                source,
                destination: burst.destination(),
                header: burst.header()[burst.tcp_offset()..].into(),
                segment_size: burst.segment_size(),
                payload: Vec::from_iter(burst.payload()).concat(),
            });
        } else if let Err(error) = sockets.send(burst) {
            tracing::debug!("cannot send to {}: {error}", burst.destination());
        }
        true
    }
}

impl Parcel {
    pub fn send(&self, sockets: &mut UdpWire) {
        let (ends, sizes) = (
            (self.source, self.destination),
            (self.segment_size, self.payload.len()),
        );
        let payload = std::iter::once(&self.payload[..]);
        if let Err(error) = sockets.send_segments(ends, &self.header, sizes, payload) {
            tracing::debug!("cannot send to {}: {error}", self.destination);
        }
    }
}
