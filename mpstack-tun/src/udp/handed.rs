//! Uplinks that are sockets which the application has tied to a network, as Android requires.

use std::io;
use std::net::{IpAddr, UdpSocket};

use super::BoundSocket;
use crate::addresses::Family;
use crate::snapshot::{Link, Route, SAFE_MTU};
use crate::{Lane, PathSpec, Snapshot};

/// Past this, the oldest uplink without a socket is forgotten.
const MAX_UPLINKS: usize = 32;

/// Stands in for the host's interfaces: each name is a link with a default route.
#[derive(Debug, Default)]
pub struct Sockets {
    uplinks: Vec<Handed>,
    last_index: u32,
}

#[derive(Debug)]
struct Handed {
    spec: PathSpec,
    /// A new one makes new lanes, and so new subflows, although the addresses may be the same.
    index: u32,
    /// One for each family at most.
    sockets: Vec<(IpAddr, UdpSocket)>,
}

impl Sockets {
    /// Gives the uplink that `spec` names a socket, in place of any of the same family.
    pub fn insert(&mut self, spec: PathSpec, socket: UdpSocket) -> io::Result<()> {
        let ip = socket.local_addr()?.ip();
        if ip != ip.to_canonical() {
            let message = format!("an IPv6 socket carries only IPv6; open an IPv4 one for {ip}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        self.last_index += 1;
        let known = (self.uplinks.iter()).position(|old| old.spec.interface() == spec.interface());
        let position = known.map_or_else(|| self.add_uplink(spec.clone()), Ok)?;
        let uplink = &mut self.uplinks[position];
        let before = uplink.sockets.len();
        (uplink.sockets).retain(|(old, _)| old.is_ipv4() != ip.is_ipv4());
        if uplink.sockets.is_empty() || uplink.sockets.len() < before {
            uplink.index = self.last_index;
        }
        uplink.spec = spec;
        uplink.sockets.push((ip, socket));
        Ok(())
    }

    fn add_uplink(&mut self, spec: PathSpec) -> io::Result<usize> {
        if self.uplinks.len() == MAX_UPLINKS {
            let unused = self.uplinks.iter().position(|old| old.sockets.is_empty());
            let message = format!("a stack takes sockets for at most {MAX_UPLINKS} uplinks");
            (self.uplinks)
                .remove(unused.ok_or(io::Error::new(io::ErrorKind::QuotaExceeded, message))?);
        }
        let (index, sockets) = (self.last_index, Vec::new());
        self.uplinks.push(Handed {
            spec,
            index,
            sockets,
        });
        Ok(self.uplinks.len() - 1)
    }

    /// Closes the sockets of an uplink, which then shows as absent.
    pub fn remove(&mut self, name: &str) {
        let named = (self.uplinks.iter_mut()).filter(|uplink| uplink.spec.interface() == name);
        named.for_each(|uplink| uplink.sockets.clear());
    }

    /// What selects these uplinks, in the order in which they first came.
    pub fn specs(&self) -> Vec<PathSpec> {
        self.uplinks
            .iter()
            .map(|uplink| uplink.spec.clone())
            .collect()
    }

    /// The host as these sockets show it.
    pub fn snapshot(&self) -> Snapshot {
        let mut host = Snapshot::default();
        for uplink in self.uplinks.iter().filter(|u| !u.sockets.is_empty()) {
            let ips = || uplink.sockets.iter().map(|&(ip, _)| ip);
            let route = |ip| {
                Route::new(
                    Route::MAIN_TABLE,
                    Family::of(ip).everything(),
                    Some(uplink.index),
                )
            };
            host.routes.extend(ips().map(route));
            host.links.push(Link {
                index: uplink.index,
                name: uplink.spec.interface().to_owned(),
                mtu: SAFE_MTU,
                up: true,
                addresses: ips().map(Into::into).collect(),
                ..Link::default()
            });
        }
        host
    }

    /// The port for a lane that was made from the last [`snapshot`](Self::snapshot).
    pub fn port(&self, lane: &Lane) -> io::Result<BoundSocket> {
        let uplink = self
            .uplinks
            .iter()
            .filter(|uplink| uplink.index == lane.link);
        let mut sockets = uplink.flat_map(|uplink| &uplink.sockets);
        let (_, socket) =
            (sockets.find(|(ip, _)| *ip == lane.public)).ok_or(io::ErrorKind::NetworkDown)?;
        BoundSocket::new(socket.try_clone()?.into(), lane.private)
    }
}
