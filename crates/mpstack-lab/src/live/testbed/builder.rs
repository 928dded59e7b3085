//! Wires up the hosts of a testbed.

use std::fmt::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use mpstack_sim::LinkConfig;

use super::addresses::{
    GATEWAY, HOST, LAN_SUBNET, SERVER_SUBNET, Subnet, client_host, path_subnet,
};
use super::emulator::{Emulator, Wiring, open_tap};
use super::{Family, Namespace, Testbed, router, router_port, uplink};
use crate::scenario::PathSpec;

const MAX_PATHS: usize = 8;
const MAX_NEIGHBOURS: usize = 16;

/// The link between the client and the router on one path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Link {
    /// A bare veth pair: no delay, no limit, and offloads as on a good network card.
    Veth,
    /// The simulator's link model between two TAP devices, which carry frames of the MTU.
    Emulated {
        /// From the client.
        up: Box<LinkConfig>,
        /// Towards the client.
        down: Box<LinkConfig>,
    },
}

impl Link {
    /// An emulated link that is the same each way, with a 50 ms queue.
    pub fn emulated(mbit: f64, rtt_ms: u64) -> Self {
        let config = LinkConfig::new(mbit).delay(Duration::from_millis(rtt_ms) / 2);
        Self::from_configs(config.clone(), config)
    }

    /// A path at its mean rate, so that an outage in a trace cannot delay the set-up.
    pub fn steady(spec: &PathSpec) -> Self {
        Self::from_configs(
            spec.uplink(Duration::ZERO)
                .rate(spec.up_mbit.unwrap_or(spec.rate_mbit)),
            spec.downlink(Duration::ZERO).rate(spec.rate_mbit),
        )
    }

    /// An emulated link with any settings in each direction.
    pub fn from_configs(up: LinkConfig, down: LinkConfig) -> Self {
        Self::Emulated {
            up: Box::new(up),
            down: Box::new(down),
        }
    }
}

/// The layout of a [`Testbed`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TestbedBuilder {
    links: Vec<Link>,
    bottleneck: Option<[LinkConfig; 2]>,
    nat: bool,
    lan: bool,
    neighbours: usize,
    seed: u64,
}

impl TestbedBuilder {
    /// Adds an uplink. The first has the client's preferred default route.
    pub fn path(mut self, link: Link) -> Self {
        self.links.push(link);
        self
    }

    /// Makes all emulated paths cross one more link after their own: down, then up.
    pub fn bottleneck(mut self, links: Option<[LinkConfig; 2]>) -> Self {
        self.bottleneck = links;
        self
    }

    /// Puts each uplink behind its own NAT at the router, for IPv6 too.
    pub fn nat(mut self, nat: bool) -> Self {
        self.nat = nat;
        self
    }

    /// Adds a host, `10.7.0.2`, behind the client's `lan0`, `10.7.0.1`.
    pub fn lan(mut self, lan: bool) -> Self {
        self.lan = lan;
        self
    }

    /// Adds clients beside the first, numbered from 1, that share its emulated links. They are hosts
    /// 3, 4 and so on of each path's subnet, and have a LAN each if the first has one.
    pub fn neighbours(mut self, count: usize) -> Self {
        self.neighbours = count;
        self
    }

    /// Seeds the loss and jitter of emulated links.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Makes the hosts and links, which takes about a tenth of a second.
    pub fn build(self) -> Result<Testbed> {
        let paths = self.links.len();
        ensure!(
            (1..=MAX_PATHS).contains(&paths),
            "a testbed has 1 to {MAX_PATHS} paths"
        );
        ensure!(
            self.neighbours <= MAX_NEIGHBOURS,
            "a testbed has at most {MAX_NEIGHBOURS} neighbours"
        );
        let clients = (0..=self.neighbours).map(|_| Namespace::new());
        let clients = clients.collect::<Result<Vec<_>>>()?;
        let (router, server) = (Namespace::new()?, Namespace::new()?);
        let families = &Family::ALL[..1 + usize::from(router.has_ipv6())];
        let (mut at_clients, mut at_router) = (vec![String::new(); clients.len()], String::new());

        let mut wirings = Vec::new();
        for (path, link) in self.links.into_iter().enumerate() {
            let (uplink, port) = (uplink(path), router_port(path));
            match link {
                Link::Veth => {
                    ensure!(self.neighbours == 0, "only emulated links can be shared");
                    clients[0].add_veth(&uplink, &router, &port)?;
                }
                Link::Emulated { up, down } => {
                    // Only the model's queue may drop, never the device's.
                    for commands in &mut at_clients {
                        writeln!(commands, "link set {uplink} txqueuelen 10000")?;
                    }
                    writeln!(at_router, "link set {port} txqueuelen 10000")?;
                    let taps = clients.iter().map(|host| open_tap(host, uplink.clone()));
                    wirings.push(Wiring {
                        path,
                        clients: taps.collect::<Result<_>>()?,
                        router: open_tap(&router, port.clone())?,
                        up: *up,
                        down: *down,
                    });
                }
            }
            for (client, commands) in at_clients.iter_mut().enumerate() {
                let host = client_host(client);
                *commands += &host_end(&uplink, path_subnet(path), host, families, metric(path));
            }
            at_router += &addressed(&port, path_subnet(path), families, GATEWAY);
        }
        let emulator = Emulator::start(wirings, self.bottleneck, self.seed)?;

        server.add_veth("eth0", &router, "servers")?;
        at_router += &addressed("servers", SERVER_SUBNET, families, GATEWAY);
        router.set_sysctl("net.ipv4.ip_forward", "1")?;
        if families.contains(&Family::V6) {
            router.set_sysctl("net.ipv6.conf.all.forwarding", "1")?;
        }
        router.ip(&at_router)?;
        router::install(&router, paths, self.nat)?;
        server.ip(&host_end("eth0", SERVER_SUBNET, HOST, families, metric(0)))?;

        let mut lans = Vec::new();
        for (client, mut commands) in clients.iter().zip(at_clients) {
            if self.lan {
                let lan = Namespace::new()?;
                lan.add_veth("eth0", client, "lan0")?;
                lan.ip(&host_end("eth0", LAN_SUBNET, HOST, families, metric(0)))?;
                commands += &addressed("lan0", LAN_SUBNET, families, GATEWAY);
                lans.push(lan);
            }
            client.ip(&commands)?;
        }

        Ok(Testbed {
            clients,
            router,
            server,
            lans,
            paths,
            emulator,
        })
    }
}

pub(super) fn metric(path: usize) -> usize {
    100 * (path + 1)
}

/// The `ip` commands that bring an interface up with its addresses.
fn addressed(interface: &str, subnet: Subnet, families: &[Family], host: u8) -> String {
    let mut commands = format!("link set {interface} up\n");
    for family in families {
        let address = family.cidr(subnet, host);
        let flags = if *family == Family::V6 { "nodad" } else { "" };
        commands += &format!("address replace {address} dev {interface} {flags}\n");
    }
    commands
}

/// The `ip` commands that leave an interface as DHCP would.
pub(super) fn host_end(
    interface: &str,
    subnet: Subnet,
    host: u8,
    families: &[Family],
    metric: usize,
) -> String {
    let mut commands = addressed(interface, subnet, families, host);
    for family in families {
        let gateway = family.address(subnet, GATEWAY);
        commands +=
            &format!("route replace default via {gateway} dev {interface} metric {metric}\n");
    }
    commands
}
