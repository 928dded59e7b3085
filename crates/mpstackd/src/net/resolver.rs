//! The addresses of a peer that has a name, whichever link its name server is behind.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use mpstack::{Stack, UplinkStatus};
use simple_dns::{
    CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE, header_buffer, rdata::RData,
};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::debug;

use super::Destination;

/// How long an answer is used before the name is looked up again.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// How long the system's resolver gets before its name servers are asked over every link, and
/// before the last good addresses are used.
const HEAD_START: Duration = Duration::from_millis(250);
/// Time enough for the C library to pass over a dead name server, which takes it 5 s.
const SYSTEM_TIMEOUT: Duration = Duration::from_secs(12);
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// The host's name servers, then those behind the local caches of systemd, NetworkManager and
/// OpenWrt.
const SERVER_LISTS: [&str; 4] = [
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/tmp/resolv.conf.d/resolv.conf.auto",
];
const MAX_SERVERS: usize = 8;
/// RFC 6891 6.2.5.
const MAX_REPLY: usize = 4096;

#[derive(Clone)]
pub struct Resolver {
    stack: Stack,
    name: Arc<Destination>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    last_good: Vec<SocketAddr>,
    last_error: String,
    asked_at: Option<Instant>,
    is_asking: bool,
}

impl Resolver {
    pub fn new(stack: Stack, name: Destination) -> Self {
        let state = State {
            last_good: name.literal().into_iter().collect(),
            ..State::default()
        };
        Self {
            stack,
            name: name.into(),
            state: watch::Sender::new(state),
        }
    }

    pub fn has_addresses(&self) -> bool {
        !self.state.borrow().last_good.is_empty()
    }

    /// `peer`, and an address of the other family. Another of the same family may be another host.
    pub fn with_twin(&self, peer: SocketAddr) -> Vec<SocketAddr> {
        let known = &self.state.borrow().last_good;
        let twin = known.iter().find(|other| other.is_ipv4() != peer.is_ipv4());
        [peer].into_iter().chain(twin.copied()).collect()
    }

    /// At least one. Once the name has resolved, this neither fails nor waits long.
    pub async fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        if self.name.literal().is_none() {
            let (asked_at, mut state) = (self.ask_if_stale(), self.state.subscribe());
            let answered = async { drop(state.wait_for(|state| !state.is_asking).await) };
            match self.has_addresses() {
                true => drop(timeout_at(asked_at + HEAD_START, answered).await),
                false => answered.await,
            }
        }
        let state = self.state.borrow();
        if state.last_good.is_empty() {
            let cause = format!("its name does not resolve: {}", state.last_error);
            return Err(io::Error::new(io::ErrorKind::HostUnreachable, cause));
        }
        Ok(state.last_good.clone())
    }

    /// Returns when the latest lookup began.
    fn ask_if_stale(&self) -> Instant {
        let mut began = Instant::now();
        self.state.send_modify(|state| match state.asked_at {
            Some(at) if state.is_asking => began = at,
            Some(at) if at.elapsed() < FRESH_FOR && !state.last_good.is_empty() => began = at,
            _ => {
                (state.asked_at, state.is_asking) = (Some(began), true);
                tokio::spawn(self.clone().refresh());
            }
        });
        began
    }

    async fn refresh(self) {
        let found = self.look_up().await;
        self.state.send_modify(|state| {
            state.is_asking = false;
            match found {
                Ok(addresses) => state.last_good = addresses,
                Err(error) => {
                    debug!("cannot resolve {}: {error}", self.name);
                    state.last_error = error.to_string();
                }
            }
        });
    }

    async fn look_up(&self) -> io::Result<Vec<SocketAddr>> {
        let system = async {
            let silence = |_| io::Error::other("no name server answers");
            let found = timeout(SYSTEM_TIMEOUT, self.name.resolve()).await;
            found.map_err(silence)?
        };
        let meanwhile = async {
            sleep(HEAD_START).await;
            loop {
                let next_round = sleep(QUERY_TIMEOUT);
                if let Some(addresses) = self.ask_name_servers().await {
                    return addresses;
                }
                next_round.await;
            }
        };
        tokio::select! {
            addresses = meanwhile => Ok(addresses),
            found = system => match found {
                Err(error) => self.ask_name_servers().await.ok_or(error),
                found => found,
            },
        }
    }

    async fn ask_name_servers(&self) -> Option<Vec<SocketAddr>> {
        let mut queries =
            JoinSet::from_iter(name_servers().into_iter().map(|it| self.clone().ask(it)));
        while let Some(answer) = queries.join_next().await {
            if let Ok(Some(addresses)) = answer {
                return Some(addresses);
            }
        }
        None
    }

    async fn ask(self, server: IpAddr) -> Option<Vec<SocketAddr>> {
        let (v6, v4) = tokio::join!(self.query(server, TYPE::AAAA), self.query(server, TYPE::A));
        let found = [v6, v4].into_iter().flatten().flatten();
        let found: Vec<_> = found.map(|ip| (ip, self.name.port()).into()).collect();
        (!found.is_empty()).then_some(found)
    }

    /// A random port and id make a forged answer hard to place (RFC 5452 9.2).
    async fn query(&self, server: IpAddr, kind: TYPE) -> Option<Vec<IpAddr>> {
        let mut query = Packet::new_query(getrandom::u32().ok()? as u16);
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        let name = Name::new(self.name.host()).ok()?;
        let question = Question::new(name, kind.into(), CLASS::IN.into(), false);
        query.questions.push(question);

        let query = query.build_bytes_vec().ok()?;
        let reply = ask_over_every_link(&self.stack, (server, 53).into(), &query).await?;
        let reply = Packet::parse(&reply).ok()?;
        let addresses = reply
            .answers
            .iter()
            .filter_map(|answer| match &answer.rdata {
                RData::A(a) => Some(IpAddr::from(Ipv4Addr::from(a.address))),
                RData::AAAA(aaaa) => Some(Ipv6Addr::from(aaaa.address).into()),
                _ => None,
            });
        Some(addresses.collect())
    }
}

/// The first real answer to a DNS query. A provider's name server refuses whoever comes by another's
/// link, so a refusal counts only if no link brings better.
pub async fn ask_over_every_link(
    stack: &Stack,
    server: SocketAddr,
    query: &[u8],
) -> Option<Vec<u8>> {
    let ask = |uplink: UplinkStatus| {
        let (stack, query) = (stack.clone(), query.to_vec());
        timeout(QUERY_TIMEOUT, async move {
            let socket = stack.udp_through(&uplink.name, server).await.ok()?;
            socket.send(&query).await.ok()?;
            let mut reply = Vec::with_capacity(MAX_REPLY);
            socket.recv_buf(&mut reply).await.ok()?;
            (reply.get(..2) == query.get(..2)).then_some(reply)
        })
    };
    let (mut attempts, mut refusal) = (
        JoinSet::from_iter(stack.uplinks().into_iter().map(ask)),
        None,
    );
    while let Some(attempt) = attempts.join_next().await {
        if let Ok(Ok(Some(reply))) = attempt {
            if matches!(
                header_buffer::rcode(&reply),
                Ok(RCODE::NoError | RCODE::NameError)
            ) {
                return Some(reply);
            }
            refusal = Some(reply);
        }
    }
    refusal
}

/// The one that the C library asks first (resolv.conf(5)).
pub fn own_name_server() -> IpAddr {
    let first = listed_in(SERVER_LISTS[0]).into_iter().next();
    first.unwrap_or(Ipv4Addr::LOCALHOST.into())
}

fn listed_in(file: &str) -> Vec<IpAddr> {
    let (config, _) = resolv_conf::Config::parse_with_errors(&fs::read(file).unwrap_or_default());
    config.nameservers.iter().map(IpAddr::from).collect()
}

fn name_servers() -> Vec<IpAddr> {
    let mut servers = Vec::new();
    for list in SERVER_LISTS {
        servers.extend(listed_in(list));
        if !servers.iter().any(IpAddr::is_loopback) {
            break;
        }
    }
    servers.retain(|server| !server.is_loopback());
    servers.truncate(MAX_SERVERS);
    servers
}
