//! Which passing traffic a transparent proxy takes, refuses or leaves alone.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::Snapshot;
use crate::netlink::Link;

/// What a flow is meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The interceptor gets it, to carry it.
    Take,
    /// The interceptor gets it, to turn it down.
    Refuse,
    /// It keeps the host's ordinary route. Only a DNS query that would leave by an
    /// [uplink](InterceptRules::uplink) comes to the interceptor, which may find it a better way.
    Leave,
    /// Like `Leave`, but a new flow also comes to the interceptor if its uplink is not known to
    /// work, or once it repeats its SYN.
    Bypass,
}

/// The interfaces to intercept, and an ordered list of rules for what arrives on them.
///
/// The first rule that matches a flow decides, and with none it is taken. Flows to this host and to
/// its inner networks are always left alone. A network is an address and the length of its prefix,
/// so a length of 0 stands for a whole family.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct InterceptRules {
    interfaces: Vec<String>,
    pub(super) own_traffic: bool,
    pub(super) rules: Vec<(Side, Verdict, (IpAddr, u8))>,
    pub(super) takes_datagrams: bool,
    pub(super) spares_own_lookups: bool,
    pub(super) fails_closed: bool,
    pub(super) shows_answers: bool,
    /// Each with whether it is known to work.
    uplinks: Vec<(String, bool)>,
    pub(super) visited_ports: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Source,
    Destination,
    /// The destination of a LAN's UDP or ping. Nothing else matches.
    DatagramDestination,
}

impl Default for InterceptRules {
    fn default() -> Self {
        Self {
            interfaces: Vec::new(),
            own_traffic: false,
            rules: Vec::new(),
            takes_datagrams: true,
            spares_own_lookups: false,
            fails_closed: false,
            shows_answers: false,
            uplinks: Vec::new(),
            visited_ports: Vec::new(),
        }
    }
}

impl InterceptRules {
    /// Starts with no interface and no rule.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an interface whose arriving flows are judged.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interfaces.push(name.into());
        self
    }

    /// Judges what this host's own programs send too, except to the subnets of its interfaces and
    /// from sockets that are bound to an interface.
    pub fn own_traffic(mut self, own_traffic: bool) -> Self {
        self.own_traffic = own_traffic;
        self
    }

    /// Adds a rule for flows to `network`.
    pub fn destination(mut self, network: (IpAddr, u8), verdict: Verdict) -> Self {
        self.rules.push((Side::Destination, verdict, network));
        self
    }

    /// Adds a rule for flows from `network`.
    pub fn source(mut self, network: (IpAddr, u8), verdict: Verdict) -> Self {
        self.rules.push((Side::Source, verdict, network));
        self
    }

    /// Adds a rule that only a LAN's UDP and ping to `network` match.
    pub fn datagram_destination(mut self, network: (IpAddr, u8), verdict: Verdict) -> Self {
        (self.rules).push((Side::DatagramDestination, verdict, network));
        self
    }

    /// With `false`, the UDP and ping that the rules would take or refuse are bypassed.
    pub fn datagrams(mut self, takes: bool) -> Self {
        self.takes_datagrams = takes;
        self
    }

    /// Gives this host's own DNS over TCP or TLS the verdict `Bypass`: for while the proxy's
    /// way out depends on a name.
    pub fn spare_own_lookups(mut self, spares: bool) -> Self {
        self.spares_own_lookups = spares;
        self
    }

    /// Has what the rules take dropped if the process dies, until the next interceptor starts or
    /// the block is lifted. By default it then keeps the ordinary route.
    pub fn fail_closed(mut self, fails_closed: bool) -> Self {
        self.fails_closed = fails_closed;
        self
    }

    /// Shows the interceptor the DNS answers over UDP that reach the LANs or this host.
    pub fn show_answers(mut self, shows: bool) -> Self {
        self.shows_answers = shows;
        self
    }

    /// Names an uplink, and says whether it is known to work. With two or more, flows that are
    /// left or bypassed can avoid one that does not.
    pub fn uplink(mut self, name: impl Into<String>, works: bool) -> Self {
        self.uplinks.push((name.into(), works));
        self
    }

    /// Lets the interceptor reach this port from any address, on this host or behind it.
    pub fn visited_port(mut self, port: u16) -> Self {
        if !self.visited_ports.contains(&port) {
            self.visited_ports.push(port);
        }
        self
    }

    /// Fails with `InvalidInput` if a prefix is too long for its address.
    pub fn validate(&self) -> io::Result<()> {
        for &(_, _, (ip, prefix)) in &self.rules {
            IpNet::new(ip, prefix).map_err(|_| {
                let message = format!("{ip}/{prefix} is no network: its prefix is too long");
                io::Error::new(io::ErrorKind::InvalidInput, message)
            })?;
        }
        Ok(())
    }

    /// Also fails for an interface that is absent and not in `before`.
    pub(crate) fn check(&self, before: &Self, host: &Snapshot) -> io::Result<()> {
        self.validate()?;
        self.interfaces
            .iter()
            .filter(|name| !before.interfaces.contains(name))
            .try_for_each(|name| host.require(name))
    }

    /// Those of the interfaces that exist.
    pub(crate) fn lans<'a>(&'a self, host: &'a Snapshot) -> impl Iterator<Item = &'a Link> {
        host.outer_links()
            .filter(|link| self.interfaces.contains(&link.name))
    }

    /// Those of the uplinks that exist, each with whether it is known to work.
    pub(super) fn uplinks<'a>(&self, host: &'a Snapshot) -> Vec<(&'a Link, bool)> {
        let find = |(name, works): &(String, bool)| Some((host.link_named(name)?, *works));
        self.uplinks.iter().filter_map(find).collect()
    }
}
