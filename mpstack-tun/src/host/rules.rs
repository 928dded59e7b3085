//! Which passing traffic a transparent proxy takes, refuses or leaves alone.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::Snapshot;
use crate::addresses::{Family, OWN_SOCKET_MARK};
use crate::netlink::Link;

/// What becomes of a new connection, or of a captured datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The interceptor or the capture gets it.
    Take,
    /// It keeps the host's ordinary route.
    Leave,
    /// A reset answers its SYN, or an ICMP error the datagram, so that the application can try
    /// something else at once.
    Refuse,
}

/// The interfaces to intercept, and an ordered list of rules for what arrives on them.
///
/// The first rule that matches a new connection decides, and with none it is taken. Connections to
/// this host and to its inner networks are always left alone. A network is an address and the
/// length of its prefix, so a length of 0 stands for a whole family.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct InterceptRules {
    interfaces: Vec<String>,
    own_traffic: bool,
    rules: Vec<(Side, Verdict, (IpAddr, u8))>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    Source,
    Destination,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Lan,
    ThisHost,
}

impl InterceptRules {
    /// Starts with no interface and no rule.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an interface whose arriving connections are judged.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interfaces.push(name.into());
        self
    }

    /// Judges what this host's own programs send too, except to the subnets of its interfaces and
    /// from the sockets of a stack.
    pub fn own_traffic(self, own_traffic: bool) -> Self {
        Self {
            own_traffic,
            ..self
        }
    }

    /// Adds a rule for connections to `network`.
    pub fn destination(mut self, network: (IpAddr, u8), verdict: Verdict) -> Self {
        self.rules.push((Side::Destination, verdict, network));
        self
    }

    /// Adds a rule for connections from `network`.
    pub fn source(mut self, network: (IpAddr, u8), verdict: Verdict) -> Self {
        self.rules.push((Side::Source, verdict, network));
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
    pub(super) fn check(&self, before: &Self, host: &Snapshot) -> io::Result<()> {
        self.validate()?;
        self.interfaces
            .iter()
            .filter(|name| !before.interfaces.contains(name))
            .try_for_each(|name| host.require(name))
    }

    pub(super) fn takes_own_traffic(&self) -> bool {
        self.own_traffic
    }

    /// Those of the interfaces that exist.
    pub(super) fn links<'a>(&'a self, host: &'a Snapshot) -> impl Iterator<Item = &'a Link> {
        host.outer_links()
            .filter(|link| self.interfaces.contains(&link.name))
    }

    /// The rules in nft's language. `statement` ends those that take or refuse.
    pub(super) fn script(
        &self,
        origin: Origin,
        host: &Snapshot,
        statement: impl Fn(Verdict) -> String,
    ) -> String {
        let statement = |verdict| match verdict {
            Verdict::Leave => "return".to_owned(),
            _ => statement(verdict),
        };
        let mut script = vec![
            "fib daddr type { local, broadcast, multicast, anycast } return".to_owned(),
            "ip6 daddr { fe80::/10, ff00::/8 } return".to_owned(),
        ];
        if origin == Origin::ThisHost {
            script.push(format!("meta mark {OWN_SOCKET_MARK} return"));
        }
        let near = host.outer_links().filter(|link| {
            origin == Origin::ThisHost
                || self.interfaces.contains(&link.name)
                || !host.has_default_route(link)
        });
        let neighbours = near.flat_map(|link| link.addresses.iter().copied());
        script.extend(judge(Side::Destination, neighbours.collect(), "return"));
        for run in self.rules.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let networks = run
                .iter()
                .flat_map(|&(.., (ip, bits))| IpNet::new(ip, bits));
            script.extend(judge(run[0].0, networks.collect(), &statement(run[0].1)));
        }
        script.push(statement(Verdict::Take));
        script.join("\n")
    }
}

/// One rule for each family among `networks`.
fn judge(side: Side, networks: Vec<IpNet>, statement: &str) -> Vec<String> {
    let field = match side {
        Side::Source => "saddr",
        Side::Destination => "daddr",
    };
    // nft refuses a set whose members overlap.
    let networks = IpNet::aggregate(&networks);
    let rule = |family: Family| {
        let members = networks
            .iter()
            .filter(|net| Family::of(net.addr()) == family);
        let members = set(members.map(IpNet::to_string))?;
        Some(format!(
            "{} {field} {members} {statement}",
            family.keyword()
        ))
    };
    Family::BOTH.into_iter().filter_map(rule).collect()
}

/// The set of their indices, unless there are none.
pub(super) fn indices<'a>(links: impl Iterator<Item = &'a Link>) -> Option<String> {
    set(links.map(|link| link.index.to_string()))
}

fn set(members: impl Iterator<Item = String>) -> Option<String> {
    let members: Vec<_> = members.collect();
    (!members.is_empty()).then(|| format!("{{ {} }}", members.join(", ")))
}
