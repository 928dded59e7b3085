//! Which passing connections a transparent proxy takes, refuses or leaves alone.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use socket2::Socket;

use crate::Snapshot;
use crate::addresses::Family;

/// What becomes of a new connection on its way through the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The interceptor accepts it.
    Take,
    /// It keeps the host's ordinary route.
    Leave,
    /// A reset answers its SYN, so that the application can try something else at once.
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
    rules: Vec<(Side, Verdict, (IpAddr, u8))>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    Source,
    Destination,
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
}

/// Rules in force, and the sockets that they redirect to.
#[derive(Debug)]
pub(super) struct Interception {
    pub rules: InterceptRules,
    /// Of the socket that takes connections.
    pub port: u16,
    pub closed_port: u16,
    /// Holds `closed_port` and never listens, so the kernel resets what is sent there.
    pub _closed: Socket,
}

impl Interception {
    pub(super) fn chain_name(&self) -> String {
        format!("intercept_{}", self.port)
    }

    /// The rule that leads to the chain, unless all of the interfaces have gone.
    pub(super) fn entry(&self, host: &Snapshot) -> Option<String> {
        let links = self.rules.interfaces.iter();
        let links = links.filter_map(|name| host.link_named(name));
        let indices: Vec<_> = links.map(|link| link.index.to_string()).collect();
        // Conntrack also calls a connection new when it picks one up that is older than our table.
        (!indices.is_empty()).then(|| {
            format!(
                "iif {{ {} }} tcp flags & (syn | ack) == syn fib daddr type != local jump {}",
                indices.join(", "),
                self.chain_name()
            )
        })
    }

    pub(super) fn chain(&self, host: &Snapshot) -> Vec<String> {
        let inner = host.outer_links().filter(|link| {
            self.rules.interfaces.contains(&link.name) || !host.has_default_route(link)
        });
        let neighbours = inner.flat_map(|link| link.addresses.iter().copied());
        let mut chain = self.judge(Side::Destination, neighbours.collect(), Verdict::Leave);
        for run in self.rules.rules.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let networks = run
                .iter()
                .flat_map(|&(.., (ip, bits))| IpNet::new(ip, bits));
            chain.extend(self.judge(run[0].0, networks.collect(), run[0].1));
        }
        chain.push(self.statement(Verdict::Take));
        chain
    }

    /// One rule for each family among `networks`.
    fn judge(&self, side: Side, networks: Vec<IpNet>, verdict: Verdict) -> Vec<String> {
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
            let members: Vec<_> = members.map(IpNet::to_string).collect();
            let (ip, statement) = (family.keyword(), self.statement(verdict));
            (!members.is_empty())
                .then(|| format!("{ip} {field} {{ {} }} {statement}", members.join(", ")))
        };
        Family::BOTH.into_iter().filter_map(rule).collect()
    }

    fn statement(&self, verdict: Verdict) -> String {
        match verdict {
            Verdict::Take => format!("meta l4proto tcp redirect to :{}", self.port),
            Verdict::Refuse => format!("meta l4proto tcp redirect to :{}", self.closed_port),
            Verdict::Leave => "return".to_owned(),
        }
    }
}
