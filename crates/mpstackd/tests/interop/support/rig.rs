//! A web server and a client on a testbed, with the daemon or the kernel at each end.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result, ensure};
use mpstack_lab::live::http::{HttpClient, HttpServer};
use mpstack_lab::live::testbed::{
    Direction, Family, Link, Namespace, Process, Testbed, Transport, server_ip,
};
use serde_json::Value;

use super::{PATIENCE, eventually};

pub const FORWARD: &str = "127.0.0.1:8002";
const BACKEND: &str = "127.0.0.1:8000";
const ADMIN: &str = "127.0.0.1:9000";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Daemon,
    /// With `--carrier udp`.
    UdpDaemon,
    Linux,
    PlainTcp,
}

impl End {
    fn is_daemon(self) -> bool {
        matches!(self, Self::Daemon | Self::UdpDaemon)
    }
}

/// A client and a server.
pub type Pairing = (End, End);
pub const TO_LINUX: Pairing = (End::Daemon, End::Linux);
pub const FROM_LINUX: Pairing = (End::Linux, End::Daemon);
pub const DAEMONS: Pairing = (End::Daemon, End::Daemon);
pub const OVER_UDP: Pairing = (End::UdpDaemon, End::UdpDaemon);
pub const CARRIERS: [Pairing; 2] = [DAEMONS, OVER_UDP];
/// Those in which a daemon decides which subflows to open.
pub const OUR_CLIENT: [Pairing; 3] = [TO_LINUX, DAEMONS, OVER_UDP];
pub const WITH_LINUX: [Pairing; 2] = [TO_LINUX, FROM_LINUX];
pub const MULTIPATH: [Pairing; 3] = [TO_LINUX, FROM_LINUX, DAEMONS];

#[derive(Clone, Debug)]
pub struct Setup {
    pub pairing: Pairing,
    pub family: Family,
    pub links: Vec<Link>,
    pub nat: bool,
    /// For each daemon.
    pub flags: String,
    pub client_flags: String,
    pub server_flags: String,
}

impl Setup {
    /// Two links of 40 Mbit/s and 10 ms, over IPv4.
    pub fn new(pairing: Pairing) -> Self {
        Self {
            pairing,
            family: Family::V4,
            links: vec![Link::emulated(40.0, 10); 2],
            nat: false,
            flags: String::new(),
            client_flags: String::new(),
            server_flags: String::new(),
        }
    }

    /// The same, with each link behind a NAT of its own.
    pub fn behind_nat(pairing: Pairing) -> Self {
        Self {
            nat: true,
            ..Self::new(pairing)
        }
    }

    pub fn start(self) -> Result<Rig> {
        self.start_after(|_| Ok(()))
    }

    /// Lets `prepare` change the testbed before anything listens on it.
    pub fn start_after(self, prepare: impl FnOnce(&Testbed) -> Result<()>) -> Result<Rig> {
        let links = self.links.iter().cloned();
        let bed = links
            .fold(Testbed::builder().nat(self.nat), |bed, link| bed.path(link))
            .build()?;
        if self.pairing.0 == End::Linux {
            bed.prepare_linux_client(self.family)?;
        }
        if self.pairing.1 == End::Linux {
            bed.prepare_linux_server()?;
        }
        prepare(&bed)?;
        let anywhere = match self.family {
            Family::V4 => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 80)),
            Family::V6 => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 80)),
        };
        let listener = match self.pairing.1 {
            End::Daemon | End::UdpDaemon => {
                bed.server().listen(Transport::Tcp, BACKEND.parse()?)?
            }
            End::Linux => bed.server().listen(Transport::Mptcp, anywhere)?,
            End::PlainTcp => bed.server().listen(Transport::Tcp, anywhere)?,
        };
        let mut rig = Rig {
            setup: self,
            listener,
            client: None,
            server: None,
            bed,
        };
        rig.start_daemons()?;
        Ok(rig)
    }
}

pub struct Rig {
    pub setup: Setup,
    listener: TcpListener,
    pub client: Option<Process>,
    pub server: Option<Process>,
    pub bed: Testbed,
}

impl Rig {
    /// Starts the pairing's daemons that are not running.
    pub fn start_daemons(&mut self) -> Result<()> {
        let Setup {
            pairing,
            flags,
            client_flags,
            server_flags,
            ..
        } = &self.setup;
        let carrier = if *pairing == OVER_UDP { "udp" } else { "tun" };
        let both = format!("--admin {ADMIN} --drain 0 --carrier {carrier} {flags}");
        let public = self.public_address();
        if pairing.1.is_daemon() && self.server.is_none() {
            let arguments = format!("server --expose {public}={BACKEND} {both} {server_flags}");
            self.server = Some(self.bed.server().mpstackd(&arguments)?);
        }
        if pairing.0.is_daemon() && self.client.is_none() {
            let arguments = format!("client --forward {FORWARD}={public} {both} {client_flags}");
            self.client = Some(self.bed.client().mpstackd(&arguments)?);
        }
        Ok(())
    }

    pub fn public_address(&self) -> SocketAddr {
        SocketAddr::new(server_ip(self.setup.family), 80)
    }

    /// The socket at which the client's connections end up.
    pub fn listener(&self) -> Result<TcpListener> {
        Ok(self.listener.try_clone()?)
    }

    pub fn serve(&self) -> Result<HttpServer> {
        Ok(HttpServer::start(self.listener()?)?)
    }

    pub fn connect(&self) -> Result<TcpStream> {
        match self.setup.pairing.0 {
            End::Daemon | End::UdpDaemon => {
                self.bed.client().connect(Transport::Tcp, FORWARD.parse()?)
            }
            End::Linux => self
                .bed
                .client()
                .connect(Transport::Mptcp, self.public_address()),
            End::PlainTcp => self
                .bed
                .client()
                .connect(Transport::Tcp, self.public_address()),
        }
    }

    pub fn http(&self) -> Result<HttpClient> {
        self.connect().map(HttpClient::new)
    }

    /// The client's and the server's socket of a new connection, in place of a web server.
    pub fn socket_pair(&self) -> Result<(TcpStream, TcpStream)> {
        let client = self.connect()?;
        self.listener.set_nonblocking(true)?;
        let mut server = None;
        eventually("the connection to arrive", || {
            server = self.listener.accept().ok();
            Ok(server.is_some())
        })?;
        let (server, _) = server.context("no connection")?;
        server.set_read_timeout(Some(PATIENCE))?;
        server.set_write_timeout(Some(PATIENCE))?;
        Ok((client, server))
    }

    /// The payload that has entered an emulated path.
    pub fn payload(&self, path: usize, direction: Direction) -> Result<u64> {
        Ok(self.bed.traffic(path, direction)?.payload())
    }

    /// The bytes, headers included, that an uplink of any kind has carried.
    pub fn frames(&self, path: usize, direction: Direction) -> Result<u64> {
        let bytes = self.bed.uplink_bytes(path)?;
        Ok(if direction == Direction::Up {
            bytes.sent
        } else {
            bytes.received
        })
    }

    /// Transfers in `direction` until each of `paths` has carried 200 kB that way.
    pub fn transfer_on(
        &self,
        http: &mut HttpClient,
        direction: Direction,
        paths: &[usize],
    ) -> Result<()> {
        let frames = || {
            paths
                .iter()
                .map(|&path| self.frames(path, direction))
                .collect::<Result<Vec<_>>>()
        };
        let before = frames()?;
        eventually(
            &format!("data to go {direction:?} on paths {paths:?}"),
            || {
                match direction {
                    Direction::Down => http.get(1_000_003).context("download")?,
                    Direction::Up => http.post(1_000_003).context("upload")?,
                }
                Ok(frames()?
                    .iter()
                    .zip(&before)
                    .all(|(now, before)| now - before > 200_000))
            },
        )
    }

    /// Moves checked data both ways on every path.
    pub fn transfer_on_all(&self, http: &mut HttpClient) -> Result<()> {
        let paths: Vec<_> = (0..self.bed.paths()).collect();
        self.transfer_on(http, Direction::Down, &paths)?;
        self.transfer_on(http, Direction::Up, &paths)
    }

    /// The host whose kernel speaks MPTCP, in a pairing with Linux.
    pub fn linux(&self) -> &Namespace {
        if self.setup.pairing.0 == End::Daemon {
            self.bed.server()
        } else {
            self.bed.client()
        }
    }

    pub fn linux_counter(&self, name: &str) -> Result<u64> {
        self.linux().mptcp_counters()?.get(name)
    }

    pub fn wait_for_linux_counter(&self, name: &str) -> Result<()> {
        eventually(&format!("Linux to count {name}"), || {
            Ok(self.linux_counter(name)? > 0)
        })
    }

    /// A wrong option makes Linux fall back in silence, and the data still arrives.
    pub fn expect_no_linux_errors(&self) -> Result<()> {
        for host in [self.bed.client(), self.bed.server()] {
            let counters = host.mptcp_counters()?;
            ensure!(
                counters.errors().is_empty(),
                "Linux counted {:?}",
                counters.errors()
            );
        }
        Ok(())
    }

    /// Not for an uplink that has been down: the kernel then forgets its NAT entries, and resets
    /// what still arrives for them by whichever uplink it prefers.
    pub fn expect_no_protocol_errors(&self) -> Result<()> {
        self.expect_no_linux_errors()?;
        let strays = self.bed.wrong_source_packets()?;
        ensure!(
            strays == 0,
            "{strays} packets left with another uplink's address"
        );
        Ok(())
    }

    /// Runs `check`, and adds the state of both ends to its error.
    pub fn check(&mut self, check: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        check(self).with_context(|| {
            let mut state = String::from("the state of both ends");
            for (host, daemon) in [
                (self.bed.client(), &self.client),
                (self.bed.server(), &self.server),
            ] {
                state += &match (daemon, host.mptcp_counters()) {
                    (Some(daemon), _) => {
                        format!(
                            "\n{}\n{}",
                            status(host).unwrap_or_default(),
                            daemon.stderr()
                        )
                    }
                    (None, Ok(counters)) => {
                        format!("\n{:?}", counters.nonzero().collect::<Vec<_>>())
                    }
                    (None, Err(error)) => format!("\n{error}"),
                };
            }
            state
        })
    }
}

/// What the daemon on `host` reports.
pub fn status(host: &Namespace) -> Result<Value> {
    Ok(serde_json::from_str(&host.run(&format!(
        "mpstackd status --admin {ADMIN} --json"
    ))?)?)
}

/// Has the kernels of a testbed ask for DSS checksums.
pub fn ask_for_checksums(bed: &Testbed) -> Result<()> {
    bed.client().set_sysctl("net.mptcp.checksum_enabled", "1")?;
    bed.server().set_sysctl("net.mptcp.checksum_enabled", "1")
}

/// Adds an nftables rule for what the testbed's router forwards.
pub fn filter(bed: &Testbed, rule: &str) -> Result<()> {
    bed.router()
        .nft(&format!("add rule inet router black_holes {rule}"))
}
