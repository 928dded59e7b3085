//! Plain TCP at addresses that are not the endpoint's own, for a transparent proxy.

use std::net::SocketAddr;
use std::sync::Arc;

use mpstack_sched::Instant;

use super::Endpoint;
use crate::config::destination;
use crate::connection::{Connection, SynRequest};
use crate::tcp::PeerOffer;
use crate::wire::{self, FourTuple, Packet};
use crate::{Checksum, ConnectionConfig, ConnectionId, OpenError};

impl Endpoint {
    /// Answers the SYN in `packet`, whatever its destination. As after [`connect`](Self::connect),
    /// [`Event::Connected`](crate::Event::Connected) follows the handshake. `None` if it is no
    /// sound SYN, its connection exists, or the endpoint is full.
    pub fn accept(
        &mut self,
        now: Instant,
        packet: &[u8],
        config: ConnectionConfig,
    ) -> Option<ConnectionId> {
        let syn = match wire::parse(packet, Checksum::Trusted) {
            Ok(Packet::Tcp(segment)) if segment.is_bare_syn() => segment,
            _ => return None,
        };
        self.reserve(syn.tuple).ok()?;
        let request = SynRequest {
            tuple: syn.tuple,
            offer: PeerOffer::of(&syn),
            isn: self.common.opening(now, syn.tuple, None).isn,
            key: None,
            checksum: false,
        };
        let (common, config) = (&mut self.common, Arc::new(config.multipath(false)));
        Some(self.connections.insert(false, |id| {
            let mut connection =
                Connection::accept(now, common, id, syn.tuple.local, request, config);
            connection.released = false;
            connection
        }))
    }

    /// Opens a connection from `local`, whatever address that is.
    pub fn connect_from(
        &mut self,
        now: Instant,
        local: SocketAddr,
        remote: SocketAddr,
        config: ConnectionConfig,
    ) -> Result<ConnectionId, OpenError> {
        let valid = |address| destination(address).ok_or(OpenError::InvalidAddress(address));
        let (local, remote) = (valid(local)?, valid(remote)?);
        if local.is_ipv4() != remote.is_ipv4() {
            return Err(OpenError::NoPath(remote));
        }
        let tuple = FourTuple { local, remote };
        self.reserve(tuple)?;
        let config = Arc::new(config.multipath(false).local_ip(local.ip()));
        Ok(self.connections.insert(false, |id| {
            Connection::connect(now, &mut self.common, id, remote, tuple, config)
        }))
    }

    fn reserve(&mut self, tuple: FourTuple) -> Result<(), OpenError> {
        if self.common.tuples.contains_key(&tuple) {
            return Err(OpenError::AddressInUse(tuple.local));
        }
        if self.is_full() {
            let limit = self.common.config.max_connections;
            return Err(OpenError::TooManyConnections(limit));
        }
        // RFC 6191: a new connection may take over from one in TIME-WAIT.
        self.common.closed.remove(&tuple);
        Ok(())
    }
}
