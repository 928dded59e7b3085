//! One way out of the host, and the kernel sockets that use it.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::source::Source;
use crate::addresses::Family;
use crate::snapshot::Route;

/// One way out of the host: an uplink in one address family, for as long as it keeps its address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    /// The address that the stack sends from. A renumbered uplink gets a new one.
    pub private: IpAddr,
    /// The host's address on the uplink.
    pub public: IpAddr,
    /// The uplink's name.
    pub name: String,
    /// The largest IP packet that it carries.
    pub mtu: u16,
    /// Whether it is held in reserve.
    pub backup: bool,
    /// Whether its bytes cost money.
    pub metered: bool,
    /// See [`PathSpec::overflow`](crate::PathSpec::overflow).
    pub overflow: bool,
    /// See [`PathSpec::interactive`](crate::PathSpec::interactive).
    pub interactive: bool,
    pub(crate) link: u32,
    pub(crate) number: u16,
    pub(crate) routes: Vec<Route>,
    pub(crate) source: Source,
    /// Set if it leads through another gateway than the interface's first.
    pub(crate) further_gateway: Option<IpAddr>,
}

impl Lane {
    /// The same for the lanes of one uplink, and different for those of others.
    pub fn uplink_id(&self) -> u32 {
        match self.further_gateway {
            // Interface indices are positive `int`s, so these cannot collide with one.
            Some(_) => u32::MAX - u32::from(self.number),
            None => self.link,
        }
    }

    /// Opens a non-blocking kernel socket whose packets to `remote` leave by this uplink.
    pub fn socket(&self, kind: Type, remote: IpAddr) -> io::Result<Socket> {
        if self.further_gateway.is_some() {
            let message = "the kernel's sockets use only an interface's first gateway";
            return Err(io::Error::new(io::ErrorKind::NetworkUnreachable, message));
        }
        self.socket_at(kind, self.source.towards(remote))
    }

    pub(crate) fn socket_at(&self, kind: Type, address: IpAddr) -> io::Result<Socket> {
        let address = SocketAddr::new(address, 0);
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        socket.set_nonblocking(true)?;
        // Windows sends by the interface that has the source address (RFC 1122 3.3.4.2).
        #[cfg(any(target_os = "linux", target_os = "android", target_vendor = "apple"))]
        match (address, std::num::NonZeroU32::new(self.link)) {
            (SocketAddr::V4(_), link) => socket.bind_device_by_index_v4(link)?,
            (SocketAddr::V6(_), link) => socket.bind_device_by_index_v6(link)?,
        }
        #[cfg(target_os = "linux")]
        crate::exempt(&socket, None)?;
        socket.bind(&address.into())?;
        Ok(socket)
    }

    pub(crate) fn family(&self) -> Family {
        Family::of(self.private)
    }

    pub(crate) fn default_route(&self) -> Option<&Route> {
        self.routes.iter().find(|route| route.is_default())
    }
}
