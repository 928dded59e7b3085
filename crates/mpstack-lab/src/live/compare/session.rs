//! One contender, set up on its own copy of a scenario's links.

use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use socket2::SockRef;

use super::contender::{Contender, Kind};
use super::proxies::{Entrance, Proxies, public_address};
use super::rivals::Rivals;
use crate::live::http::{HttpClient, HttpServer};
use crate::live::testbed::{Direction, Link, Process, Testbed, Traffic, uplink};
use crate::scenario::{Action, Bottleneck, Event, Scenario};

/// Time for a join whose SYN is lost twice.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Building a testbed keeps a core busy. One at a time leaves the others to running trials.
static SETTING_UP: Mutex<()> = Mutex::new(());

/// A testbed with one contender's proxies and a web server running on it.
pub struct Session<'a> {
    pub scenario: &'a Scenario,
    pub contender: &'a Contender,
    pub web: HttpServer,
    web_listener: TcpListener,
    rivals: Option<Rivals<'a>>,
    proxies: Proxies,
    pub bed: Testbed,
}

/// Something that happens while a workload runs.
enum Cue<'a> {
    Event(&'a Event),
    Rival(usize),
}

impl<'a> Session<'a> {
    /// With `lan`, the applications are on a host behind each client.
    pub fn start(scenario: &'a Scenario, contender: &'a Contender, lan: bool) -> Result<Self> {
        let _alone = SETTING_UP.lock().unwrap_or_else(PoisonError::into_inner);
        let has_rivals = !scenario.rivals.is_empty();
        let links = scenario.paths.iter().map(Link::steady);
        let bed = (links.fold(Testbed::builder(), |bed, link| bed.path(link)))
            .neighbours(scenario.clients.len() + usize::from(has_rivals))
            .bottleneck(scenario.bottleneck.map(Bottleneck::links))
            .lan(lan)
            .seed(scenario.seed)
            .build()?;
        let clients = (0..=scenario.clients.len()).map(|client| bed.client_of(client));
        for host in clients.chain([bed.server()]) {
            host.set_sysctl("net.ipv4.tcp_slow_start_after_idle", "0")?;
        }
        let (proxies, web_listener) = Proxies::start(&bed, scenario, contender)?;
        let web = HttpServer::start(web_listener.try_clone()?)?;
        web.set_split_head(contender.split_head);
        Ok(Self {
            scenario,
            contender,
            web,
            web_listener,
            rivals: has_rivals
                .then(|| Rivals::prepare(&bed, scenario))
                .transpose()?,
            proxies,
            bed,
        })
    }

    /// Where the first client, 0, or a further one opens its connections.
    pub fn entrance(&self, client: usize) -> &Entrance {
        &self.proxies.entrances[client]
    }

    /// Opens a connection and waits until every subflow has joined.
    pub fn connect(&self) -> Result<HttpClient> {
        self.connect_with(|stream| {
            let mut http = HttpClient::new(stream);
            http.get(1)?;
            Ok(http)
        })
    }

    /// Like [`Self::connect`], for any protocol on the stream. `open` must exchange data: a Linux
    /// client joins only once it has seen a DATA_ACK.
    pub fn connect_with<T>(&self, open: impl FnOnce(TcpStream) -> Result<T>) -> Result<T> {
        let mut before = self.traffic(Direction::Down)?;
        let contender = self.contender;
        if self.bed.lan().is_some() && contender.kind == Kind::Mpstack {
            // The tunnel's connections were opened, and may have joined, before this one.
            before.fill(Traffic::default());
        }
        let client = open(self.entrance(0).connect()?)?;
        if contender.kind == Kind::Tcp {
            return Ok(client);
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
        Ok(client)
    }

    /// A UDP socket of the first client's. Only the tunnel bonds its datagrams: with any other
    /// contender they leave the client by its default route, or by the contender's only path.
    pub fn datagram_socket(&self) -> Result<UdpSocket> {
        let lan = self
            .bed
            .lan()
            .filter(|_| self.contender.kind == Kind::Mpstack);
        let host = lan.unwrap_or(self.bed.client());
        let socket = host.bind_udp((Ipv4Addr::UNSPECIFIED, 0).into())?;
        if let Some(path) = self.contender.only_path {
            SockRef::from(&socket).bind_device(Some(uplink(path).as_bytes()))?;
        }
        Ok(socket)
    }

    /// A UDP socket at the server, to which [`Self::datagram_socket`] sends.
    pub fn datagram_server(&self) -> Result<UdpSocket> {
        self.bed.server().bind_udp(public_address(0))
    }

    /// Fixes the send buffer of the web server's connections from now on.
    pub fn limit_web_buffer(&self, bytes: usize) -> Result<()> {
        Ok(SockRef::from(&self.web_listener).set_send_buffer_size(bytes)?)
    }

    /// What each of the scenario's rivals has delivered so far.
    pub fn rival_bytes(&self) -> Vec<u64> {
        self.rivals.as_ref().map(Rivals::bytes).unwrap_or_default()
    }

    /// Runs `workload` while the scenario's traces play from their start, its events happen and its
    /// rivals compete.
    pub fn play<T>(&self, workload: impl FnOnce() -> Result<T>) -> Result<T> {
        let now = self.bed.link_time().as_nanos();
        let rewind = |period: Option<Duration>| {
            let period = period.map_or(1, |period| period.as_nanos());
            Duration::from_nanos((period - now % period) as u64)
        };
        for (path, spec) in self.scenario.paths.iter().enumerate() {
            self.bed.reconfigure(path, |direction, _| match direction {
                Direction::Up => spec.uplink(rewind(spec.trace_period(true))),
                Direction::Down => spec.downlink(rewind(spec.trace_period(false))),
            })?;
        }

        let events = self.scenario.events.iter();
        let rivals = self.scenario.rivals.iter().enumerate();
        let mut cues: Vec<_> = (events.map(|event| (event.at, Cue::Event(event))))
            .chain(rivals.map(|(index, rival)| (rival.start, Cue::Rival(index))))
            .collect();
        cues.sort_by_key(|(at, _)| *at);
        let (bed, rivals, started) = (&self.bed, self.rivals.as_ref(), Instant::now());
        thread::scope(|scope| {
            let (running, stopped) = mpsc::channel::<()>();
            let player = scope.spawn(move || {
                for (at, cue) in cues {
                    let wait = at.saturating_sub(started.elapsed());
                    if stopped.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
                        break;
                    }
                    match cue {
                        Cue::Event(event) => apply(bed, event)?,
                        Cue::Rival(index) => rivals.iter().try_for_each(|all| all.start(index))?,
                    }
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

    /// Fails with the log of a proxy that has died, which explains more than a broken connection.
    pub fn check_proxies(&mut self) -> Result<()> {
        for proxy in self
            .proxies
            .clients
            .iter_mut()
            .chain(&mut self.proxies.server)
        {
            ensure!(proxy.is_running(), "a proxy exited: {}", proxy.stderr());
        }
        Ok(())
    }

    /// The peak resident memory of the first client's proxy and of the server's, in MB.
    pub fn peak_memory(&self) -> [Option<f64>; 2] {
        let megabytes = |proxy: &Process| Some(proxy.peak_resident_bytes().ok()? as f64 / 1e6);
        [self.proxies.clients.first(), self.proxies.server.as_ref()].map(|proxy| megabytes(proxy?))
    }
}

fn apply(bed: &Testbed, event: &Event) -> Result<()> {
    match event.action {
        Action::Cut => bed.cut(event.path),
        Action::Mend => bed.mend(event.path),
        action => bed.reconfigure(event.path, |direction, link| {
            action.change(direction == Direction::Up, link)
        }),
    }
}
