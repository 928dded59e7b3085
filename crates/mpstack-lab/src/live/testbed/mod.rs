//! Hosts in private network namespaces, for tests and measurements on real packets.
//!
//! ```text
//!                      wan1 10.1.1.2 ── path 0 ── port1
//! (lan) ── lan0 client wan2 10.1.2.2 ── path 1 ── port2 router ── eth0 server 10.9.0.2
//! ```
//!
//! Every address `10.a.b.c` has the IPv6 twin `fd00:a:b::c`. The client has a default route on
//! each uplink and nothing else, as DHCP leaves it. The router drops packets whose source does not
//! belong to the uplink that they came by. Nothing touches the machine's own network, and
//! everything ends with the process.
//!
//! ```no_run
//! use mpstack_lab::live::http::{HttpClient, HttpServer};
//! use mpstack_lab::live::testbed::{Link, Testbed, Transport, live_test};
//!
//! live_test(|| {
//!     let bed = Testbed::builder().path(Link::Veth).path(Link::emulated(50.0, 20)).build()?;
//!     let _web = HttpServer::start(bed.server().listen(Transport::Tcp, "127.0.0.1:8000".parse()?)?)?;
//!     let _server = bed.server().mpstackd("server --expose 10.9.0.2:80=127.0.0.1:8000")?;
//!     let _client = bed.client().mpstackd("client --forward 127.0.0.1:8002=10.9.0.2:80")?;
//!     let stream = bed.client().connect(Transport::Tcp, "127.0.0.1:8002".parse()?)?;
//!     Ok(HttpClient::new(stream).get(1_000_000)?)
//! });
//! ```

mod addresses;
mod builder;
mod emulator;
mod linux;
mod meter;
mod namespace;
mod process;
mod requirements;
mod router;
#[cfg(test)]
mod tests;

use std::fmt::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mpstack_sim::LinkConfig;

pub use addresses::{Family, client_ip, lan_gateway, router_port, server_ip, uplink};
pub use builder::{Link, TestbedBuilder};
pub use emulator::Frames;
pub use linux::{MptcpCounters, Transport, connect_socket};
pub use meter::Traffic;
pub use namespace::{InterfaceBytes, Namespace};
pub use process::{Process, Signal};
pub use requirements::{acquire_privilege, find_tool, live_test, raise_descriptor_limit};

use addresses::{GATEWAY, HOST, client_host, path_subnet};
use emulator::Emulator;

/// A direction on a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client.
    Up,
    /// Towards the client.
    Down,
}

/// A client with several uplinks, a router and a server. Paths count from 0.
pub struct Testbed {
    /// The first, then its neighbours.
    clients: Vec<Namespace>,
    router: Namespace,
    server: Namespace,
    /// One for each client, or none.
    lans: Vec<Namespace>,
    paths: usize,
    emulator: Emulator,
}

impl Testbed {
    /// Starts a layout with no paths.
    pub fn builder() -> TestbedBuilder {
        TestbedBuilder::default()
    }

    /// The host with the uplinks.
    pub fn client(&self) -> &Namespace {
        self.client_of(0)
    }

    /// The first client, 0, or a [neighbour](TestbedBuilder::neighbours).
    pub fn client_of(&self, client: usize) -> &Namespace {
        &self.clients[client]
    }

    /// The host between the uplinks and the server, where a test can add nftables rules.
    pub fn router(&self) -> &Namespace {
        &self.router
    }

    /// The host with one address.
    pub fn server(&self) -> &Namespace {
        &self.server
    }

    /// The host behind the client, if the layout has one.
    pub fn lan(&self) -> Option<&Namespace> {
        self.lan_of(0)
    }

    /// The same for any client.
    pub fn lan_of(&self, client: usize) -> Option<&Namespace> {
        self.lans.get(client)
    }

    /// How many paths there are.
    pub fn paths(&self) -> usize {
        self.paths
    }

    /// Makes a path a silent black hole. Its interface stays up and its gateway answers ARP.
    pub fn cut(&self, path: usize) -> Result<()> {
        if self.emulator.with_links(path, |_, link, _| link.cut()) {
            return Ok(());
        }
        router::set_cut(&self.router, path, true)
    }

    /// Ends a cut.
    pub fn mend(&self, path: usize) -> Result<()> {
        if self.emulator.with_links(path, |_, link, _| link.mend()) {
            return Ok(());
        }
        router::set_cut(&self.router, path, false)
    }

    /// Changes each direction of an emulated path while it runs.
    pub fn reconfigure(
        &self,
        path: usize,
        change: impl Fn(Direction, LinkConfig) -> LinkConfig,
    ) -> Result<()> {
        let emulated = self.emulator.with_links(path, |direction, link, now| {
            link.reconfigure(now, |config| change(direction, config));
        });
        ensure!(emulated, "path {path} is not emulated");
        Ok(())
    }

    /// Rewrites one byte of the next full IPv4 segment on an emulated path, as a middlebox might:
    /// the TCP checksum stays right, so only a DSS checksum can tell.
    pub fn corrupt_next_segment(&self, path: usize, direction: Direction) {
        self.emulator.corrupt_next(path, direction);
    }

    /// The time on the emulated links' clock, by which they play their traces.
    pub fn link_time(&self) -> Duration {
        self.emulator.elapsed()
    }

    /// The share of the emulator's wake-ups that came over a millisecond late. It is near zero
    /// unless the machine is too busy for its timing to be trusted.
    pub fn late_share(&self) -> f64 {
        self.emulator.late_share()
    }

    /// Takes an uplink down, as when its cable is pulled. The kernel drops its routes.
    pub fn unplug(&self, path: usize) -> Result<()> {
        self.client().ip(&format!("link set {} down", uplink(path)))
    }

    /// Brings an uplink back with its addresses and default routes.
    pub fn plug(&self, path: usize) -> Result<()> {
        let families = &Family::ALL[..1 + usize::from(self.client().has_ipv6())];
        let metric = builder::metric(path);
        self.client().ip(&builder::host_end(
            &uplink(path),
            path_subnet(path),
            HOST,
            families,
            metric,
        ))
    }

    /// Gives a path's NAT a new public address and makes it forget its mappings. Pass a
    /// `generation` above 0 that the path has not had before.
    pub fn renumber_nat(&self, path: usize, generation: u8) -> Result<()> {
        router::install_nat(&self.router, path, generation)
    }

    /// The frames that the client's uplink has carried.
    pub fn uplink_bytes(&self, path: usize) -> Result<InterfaceBytes> {
        self.client().interface_bytes(&uplink(path))
    }

    /// The first client's TCP payload that has entered an emulated path.
    pub fn traffic(&self, path: usize, direction: Direction) -> Result<Traffic> {
        let traffic = self.emulator.traffic(path, direction);
        traffic.with_context(|| format!("path {path} is not emulated"))
    }

    /// What one direction of an emulated path has done with a client's frames.
    pub fn frames(&self, client: usize, path: usize, direction: Direction) -> Result<Frames> {
        let frames = self.emulator.frames(client, path, direction);
        frames.with_context(|| format!("path {path} is not emulated"))
    }

    /// How many packets the router dropped for leaving by an uplink with a foreign source.
    ///
    /// Read it while the client's stack runs. Afterwards the kernel answers the peer's last packets
    /// by its default route, whichever uplink they came by, and those answers count too.
    pub fn wrong_source_packets(&self) -> Result<u64> {
        router::wrong_source_packets(&self.router)
    }

    /// Sets up the client's kernel to open an MPTCP subflow on every uplink: source routing,
    /// endpoints and limits.
    pub fn prepare_linux_client(&self, family: Family) -> Result<()> {
        self.prepare_linux_on(0, family, |_| false)
    }

    /// The same for any client, with some of its paths as backups.
    pub fn prepare_linux_on(
        &self,
        client: usize,
        family: Family,
        is_backup: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let host = &self.clients[client];
        let mut commands = String::from("mptcp limits set subflows 8 add_addr_accepted 8\n");
        for path in 0..self.paths {
            let (subnet, device, table) = (path_subnet(path), uplink(path), path + 1);
            let [address, gateway] =
                [client_host(client), GATEWAY].map(|n| family.address(subnet, n));
            let backup = if is_backup(path) { "backup" } else { "" };
            writeln!(
                commands,
                "route add default via {gateway} dev {device} table {table}"
            )?;
            writeln!(
                commands,
                "mptcp endpoint add {address} dev {device} subflow {backup}"
            )?;
            let flag = family.ip_flag();
            host.run(&format!("ip {flag} rule add from {address} table {table}"))?;
        }
        host.ip(&commands)
    }

    /// Lets the server's kernel accept as many MPTCP subflows as there can be paths.
    pub fn prepare_linux_server(&self) -> Result<()> {
        self.server.ip("mptcp limits set subflows 8")
    }
}

impl Namespace {
    /// Starts `mpstackd` with these arguments, split at spaces, and waits until it is ready.
    pub fn mpstackd(&self, arguments: &str) -> Result<Process> {
        let arguments: Vec<_> = arguments.split_whitespace().collect();
        self.start_daemon("mpstackd", &arguments)
    }

    /// The same for a daemon of any name or path.
    pub fn start_daemon(&self, program: &str, arguments: &[&str]) -> Result<Process> {
        let daemon = self.spawn(program, arguments)?;
        daemon.wait_for_line("ready", Duration::from_secs(30))?;
        Ok(daemon)
    }
}

/// Lets the calling thread, and those it starts, run ahead of other work on the machine, so that
/// such work disturbs timing less. Without the privilege for it, nothing changes.
pub(super) fn raise_priority(steps: u8) {
    let _ = Command::new("renice")
        .arg(format!("-{steps}"))
        .args(["-p", &nix::unistd::gettid().to_string()])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status();
}
