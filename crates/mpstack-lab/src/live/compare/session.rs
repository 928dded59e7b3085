//! One contender, set up on its own copy of a scenario's links.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mpstack_sim::Trace;
use socket2::{SockRef, Socket};

use super::contender::{Contender, Kind};
use crate::live::http::{HttpClient, HttpServer};
use crate::live::testbed::{
    Direction, Family, Link, Namespace, Process, Testbed, Traffic, Transport, client_ip,
    connect_socket, server_ip, uplink,
};
use crate::scenario::{Action, PathSpec, Scenario};

const WEB_PORT: u16 = 80;
const RIVAL_PORT: u16 = 81;
const BACKEND: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 8000);
const FORWARD: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 8002);
/// Time for a join whose SYN is lost twice.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Building a testbed keeps a core busy. One at a time leaves the others to running trials.
static SETTING_UP: Mutex<()> = Mutex::new(());

pub struct Session<'a> {
    pub scenario: &'a Scenario,
    pub contender: &'a Contender,
    pub web: HttpServer,
    daemons: Vec<Process>,
    pub bed: Testbed,
}

impl<'a> Session<'a> {
    pub fn start(scenario: &'a Scenario, contender: &'a Contender) -> Result<Self> {
        let _alone = SETTING_UP.lock().unwrap_or_else(PoisonError::into_inner);
        let links = scenario.paths.iter().map(steady_link);
        let bed = links.fold(Testbed::builder(), |bed, link| bed.path(link));
        let bed = bed.seed(scenario.seed).build()?;
        for host in [bed.client(), bed.server()] {
            host.set_sysctl("net.ipv4.tcp_slow_start_after_idle", "0")?;
        }

        let (kind, settings) = (contender.kind, contender.settings.arguments());
        let public = public_address(WEB_PORT);
        let mut daemons = Vec::new();
        let listener = if kind.has_daemon_server() {
            let arguments = format!("server --expose {public}={BACKEND} {settings}");
            daemons.push(bed.server().mpstackd(&arguments)?);
            bed.server().listen(Transport::Tcp, BACKEND)?
        } else {
            if kind != Kind::Tcp {
                bed.prepare_linux_server()?;
            }
            let listener = bed.server().listen(kernel_transport(kind), public)?;
            set_cc(&SockRef::from(&listener), contender.linux_cc.as_deref())?;
            listener
        };

        let paths = scenario.paths.iter().enumerate();
        if kind.has_daemon_client() {
            let mut arguments = format!("client --forward {FORWARD}={public} {settings}");
            for (path, spec) in paths {
                let backup = if spec.backup { ",backup" } else { "" };
                arguments += &format!(" --path {}{backup}", uplink(path));
            }
            daemons.push(bed.client().mpstackd(&arguments)?);
        } else if kind != Kind::Tcp {
            bed.prepare_linux_client(Family::V4)?;
            for (path, _) in paths.filter(|(_, spec)| spec.backup) {
                let address = client_ip(path, Family::V4);
                bed.client()
                    .ip(&format!("mptcp endpoint change {address} backup"))?;
            }
        }
        let web = HttpServer::start(listener)?;
        web.set_split_head(contender.split_head);
        Ok(Self {
            scenario,
            contender,
            web,
            daemons,
            bed,
        })
    }

    /// Opens a connection and waits until every subflow has joined.
    pub fn connect(&self) -> Result<HttpClient> {
        let before = self.traffic(Direction::Down)?;
        let (client, contender) = (self.bed.client(), self.contender);
        let mut http = if contender.kind.has_daemon_client() {
            HttpClient::new(client.connect(Transport::Tcp, FORWARD)?)
        } else {
            let (transport, cc) = (
                kernel_transport(contender.kind),
                contender.linux_cc.as_deref(),
            );
            connect_kernel(client, transport, contender.only_path, cc, WEB_PORT)?
        };
        // A Linux client joins only once it has seen a DATA_ACK.
        http.get(1)?;
        if contender.kind == Kind::Tcp {
            return Ok(http);
        }
        let deadline = Instant::now() + JOIN_TIMEOUT;
        for (path, spec) in self.scenario.paths.iter().enumerate() {
            while self.bed.traffic(path, Direction::Down)?.subflows == before[path].subflows {
                ensure!(
                    Instant::now() < deadline,
                    "no subflow joined on {}",
                    spec.name
                );
                thread::sleep(Duration::from_millis(5));
            }
        }
        // The server's last packet of each join has yet to arrive.
        let slowest = self
            .scenario
            .paths
            .iter()
            .map(|path| path.rtt_ms)
            .fold(0.0, f64::max);
        thread::sleep(Duration::from_secs_f64(slowest / 1e3));
        Ok(http)
    }

    /// Opens a plain Linux TCP connection on each path, to a server of their own.
    pub fn connect_rivals(&self, cc: Option<&str>) -> Result<(HttpServer, Vec<HttpClient>)> {
        let listener = self
            .bed
            .server()
            .listen(Transport::Tcp, public_address(RIVAL_PORT))?;
        set_cc(&SockRef::from(&listener), cc)?;
        let rivals = (0..self.bed.paths()).map(|path| {
            connect_kernel(
                self.bed.client(),
                Transport::Tcp,
                Some(path),
                cc,
                RIVAL_PORT,
            )
        });
        let rivals = rivals.collect::<Result<_>>()?;
        Ok((HttpServer::start(listener)?, rivals))
    }

    /// Runs `workload` while the scenario's traces play from their start and its events happen.
    pub fn play<T>(&self, workload: impl FnOnce() -> Result<T>) -> Result<T> {
        let now = self.bed.link_time().as_nanos();
        let rewind = |trace: &Option<Trace>| {
            let period = trace
                .as_ref()
                .map_or(1, |trace| trace.duration().as_nanos());
            Duration::from_nanos((period - now % period) as u64)
        };
        for (path, spec) in self.scenario.paths.iter().enumerate() {
            self.bed.reconfigure(path, |direction, _| match direction {
                Direction::Up => spec.uplink(rewind(&spec.trace_up)),
                Direction::Down => spec.downlink(rewind(&spec.trace)),
            })?;
        }

        let (bed, events, started) = (&self.bed, &self.scenario.events, Instant::now());
        thread::scope(|scope| {
            let (running, stopped) = mpsc::channel::<()>();
            let player = scope.spawn(move || {
                for event in events {
                    let wait = event.at.saturating_sub(started.elapsed());
                    if stopped.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
                        break;
                    }
                    match event.action {
                        Action::Cut => bed.cut(event.path),
                        Action::Mend => bed.mend(event.path),
                        action => bed.reconfigure(event.path, |direction, link| {
                            action.change(direction == Direction::Up, link)
                        }),
                    }?;
                }
                anyhow::Ok(())
            });
            let result = workload();
            drop(running);
            player
                .join()
                .ok()
                .context("the events could not be played")??;
            result
        })
    }

    /// What has entered each path so far.
    pub fn traffic(&self, direction: Direction) -> Result<Vec<Traffic>> {
        (0..self.bed.paths())
            .map(|path| self.bed.traffic(path, direction))
            .collect()
    }

    /// What has entered each path since `earlier`.
    pub fn traffic_since(&self, direction: Direction, earlier: &[Traffic]) -> Result<Vec<Traffic>> {
        let now = self.traffic(direction)?;
        Ok(now
            .iter()
            .zip(earlier)
            .map(|(&now, &earlier)| now - earlier)
            .collect())
    }

    /// Fails with the log of a daemon that has died, which explains more than a broken connection.
    pub fn check_daemons(&mut self) -> Result<()> {
        for daemon in &mut self.daemons {
            ensure!(daemon.is_running(), "mpstackd exited: {}", daemon.stderr());
        }
        Ok(())
    }
}

/// A path at its mean rate, so that an outage in a trace cannot delay the set-up.
fn steady_link(spec: &PathSpec) -> Link {
    Link::from_configs(
        spec.uplink(Duration::ZERO)
            .rate(spec.up_mbit.unwrap_or(spec.rate_mbit)),
        spec.downlink(Duration::ZERO).rate(spec.rate_mbit),
    )
}

fn public_address(port: u16) -> SocketAddr {
    SocketAddr::new(server_ip(Family::V4), port)
}

fn kernel_transport(kind: Kind) -> Transport {
    match kind {
        Kind::Tcp => Transport::Tcp,
        _ => Transport::Mptcp,
    }
}

fn connect_kernel(
    client: &Namespace,
    transport: Transport,
    only_path: Option<usize>,
    cc: Option<&str>,
    port: u16,
) -> Result<HttpClient> {
    let remote = public_address(port);
    let socket = client.socket(transport, remote.ip())?;
    if let Some(path) = only_path {
        socket.bind_device(Some(uplink(path).as_bytes()))?;
    }
    set_cc(&socket, cc)?;
    Ok(HttpClient::new(connect_socket(socket, remote)?))
}

fn set_cc(socket: &Socket, cc: Option<&str>) -> Result<()> {
    let Some(cc) = cc else { return Ok(()) };
    let result = socket.set_tcp_congestion(cc.as_bytes());
    result.with_context(|| format!("the kernel has no {cc}: try `sudo modprobe tcp_{cc}`"))
}
