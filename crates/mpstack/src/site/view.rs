//! What the rest of the stack reads of a site without waiting for it.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use mpstack_tun::{AddressPlan, Lane, udp};
use socket2::{Socket, Type};
use tokio::sync::watch;

use super::{in_memory, unsupported};
use crate::status::UplinkRecord;
use crate::worker::Carriage;
use crate::{Carrier, Options};

#[derive(Default)]
pub(crate) struct View {
    pub uplinks: Vec<UplinkRecord>,
    /// Tells watches that `uplinks` was written.
    pub changes: watch::Sender<()>,
    /// A connection has asked for that.
    pub may_fall_back: bool,
    pub lanes: Vec<Lane>,
    pub(super) has_handed_sockets: bool,
    pub(super) own_addresses: Vec<IpAddr>,
    /// The carrier and addresses by which the stack reaches its own host.
    pub(super) loopback: Option<(Carrier, AddressPlan)>,
}

impl View {
    /// The address to connect from if `remote` is this host, to which no uplink leads.
    pub(crate) fn source_for_own_host(&self, remote: IpAddr) -> io::Result<Option<IpAddr>> {
        let Some((carrier, plan)) = self.loopback else {
            return Ok(None);
        };
        if carrier == Carrier::Tun && remote == Ipv6Addr::LOCALHOST {
            let message = "Linux lets nothing from a TUN device reach ::1; use 127.0.0.1";
            return Err(io::Error::new(io::ErrorKind::NetworkUnreachable, message));
        }
        let own = remote.is_loopback() || self.own_addresses.contains(&remote);
        Ok(own.then(|| plan.host_address(remote)))
    }

    /// The lane of `uplink` in the family of `remote`.
    pub(crate) fn lane(&self, uplink: &str, remote: IpAddr) -> io::Result<&Lane> {
        if self.loopback.is_none() {
            return Err(in_memory("single out an uplink"));
        }
        let fits = |lane: &&Lane| lane.name == uplink && lane.public.is_ipv4() == remote.is_ipv4();
        self.lanes.iter().find(fits).ok_or_else(|| {
            let message = format!("uplink {uplink:?} does not lead to {remote}");
            io::Error::new(io::ErrorKind::NetworkUnreachable, message)
        })
    }

    /// The address from which a connection with these options uses `uplink`.
    pub(crate) fn source(
        &self,
        uplink: &str,
        remote: IpAddr,
        options: &Options,
    ) -> io::Result<IpAddr> {
        let own = self.lane(uplink, remote)?.private;
        let mut sources = self.uplinks.iter().flat_map(|uplink| &uplink.sources);
        let is_replaced = sources.any(|it| it.ip == own && it.carriage == Carriage::Replaced);
        Ok(if is_replaced && options.udp_fallback {
            udp::twin(own)
        } else {
            own
        })
    }

    /// A kernel socket on `uplink`, for `remote`.
    pub(crate) fn socket(
        &self,
        uplink: &str,
        remote: SocketAddr,
        kind: Type,
    ) -> io::Result<Socket> {
        if self.has_handed_sockets {
            return Err(unsupported(
                "only the application can open a socket on its uplinks",
            ));
        }
        self.lane(uplink, remote.ip())?.socket(kind, remote.ip())
    }
}
