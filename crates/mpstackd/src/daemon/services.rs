//! Keeps open the listeners that the settings ask for, and no others.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Error, Result, bail};
use mpstack::{Group, Listener};
use tokio::{net::TcpListener, task::JoinSet, time::sleep};
use tracing::warn;

use super::Running;
use crate::{
    admin::{self, Source},
    config::{LocalAddress, Mapping, Service},
    datagrams::{self, forward},
    ingress::{Exit, http_proxy, plain, publish::Publisher, socks, transparent::Transparent},
    net::{Groups, tcp},
    shared::Shared,
    tunnel::{Doors, Server},
};

const CHILD_START: Duration = Duration::from_millis(500);

pub struct Services {
    shared: Arc<Shared>,
    role: Running,
    source: Arc<Source>,
    open: Vec<Open>,
    /// The congestion groups of `--forward` and of `--expose`.
    forwarded: Group,
    exposed: Arc<Groups<std::net::IpAddr>>,
}

/// A service that accepts. The connections that it has accepted outlast it.
struct Open {
    service: Service,
    /// With the port that was picked for it.
    address: Option<SocketAddr>,
    publisher: Option<Arc<Publisher>>,
    task: JoinSet<()>,
}

impl Services {
    pub fn new(shared: Arc<Shared>, role: Running, source: Arc<Source>) -> Self {
        Self {
            shared,
            role,
            source,
            open: Vec::new(),
            forwarded: Group::new(),
            exposed: Groups::new().into(),
        }
    }

    /// Leaves alone those that stay, and returns why any could not be opened.
    pub async fn apply(&mut self, wanted: &[Service]) -> Vec<Error> {
        let mut old = std::mem::take(&mut self.open);
        let keep = |service: &Service| {
            let index = old.iter().position(|open| open.service == *service)?;
            Some(old.remove(index))
        };
        let kept: Vec<_> = wanted.iter().map(keep).collect();
        // A new one may need the address of an old one.
        for open in &mut old {
            open.task.shutdown().await;
        }
        let mut problems = Vec::new();
        for (service, kept) in wanted.iter().zip(kept) {
            let open = match kept {
                Some(open) => Ok(open),
                None => match self.start(service).await {
                    // A child that has yet to run `nft` holds a copy of each socket that we have closed.
                    Err(_) if !old.is_empty() => {
                        sleep(CHILD_START).await;
                        self.start(service).await
                    }
                    started => started,
                },
            };
            match open {
                Ok(open) => self.open.push(open),
                Err(problem) => {
                    problems.push(problem);
                    // What it was to replace is better than nothing.
                    let replaced = old
                        .iter()
                        .position(|it| it.service.name() == service.name());
                    if let Some(index) = replaced {
                        let reopened = self.start(&old.remove(index).service).await;
                        self.open.extend(reopened);
                    }
                }
            }
        }
        let publishers = self.open.iter().filter_map(|open| open.publisher.clone());
        self.source
            .set_services(self.describe(), publishers.collect());
        problems
    }

    /// `name=address` for each.
    pub fn describe(&self) -> Vec<String> {
        let describe = |Open {
                            service, address, ..
                        }: &Open| match (service, &self.role) {
            (Service::Publish(_), _) => None,
            (Service::Transparent, Running::Client { settings, .. }) => Some(format!(
                "transparent={}",
                settings.borrow().transparent.join(",")
            )),
            _ => Some(address.map_or(service.name().into(), |at| {
                format!("{}={at}", service.name())
            })),
        };
        self.open.iter().filter_map(describe).collect()
    }

    /// The admin port outlasts the others.
    pub async fn stop_accepting(&mut self) {
        let all = self.open.iter().map(|open| open.service.clone());
        let admin: Vec<_> = all.filter(|it| matches!(it, Service::Admin(_))).collect();
        self.apply(&admin).await;
    }

    async fn start(&self, service: &Service) -> Result<Open> {
        let mut open = Open {
            service: service.clone(),
            address: None,
            publisher: None,
            task: JoinSet::new(),
        };
        let shared = self.shared.clone();
        match (service.clone(), &self.role) {
            (Service::Admin(address), _) => {
                let listener = open.listen_tcp(address)?;
                open.task.spawn(admin::serve(listener, self.source.clone()));
            }
            (Service::Forward(Mapping { listen, to }), Running::Client { exit, .. }) => {
                let listener = open.listen_tcp(listen)?;
                open.task.spawn(plain::forward(
                    exit.clone(),
                    listener,
                    to,
                    self.forwarded.clone(),
                ));
            }
            (Service::Expose(Mapping { listen, to }), _) => {
                let listener = open.listen_multipath(&shared, listen).await?;
                open.address = Some(listener.local_addr());
                open.task
                    .spawn(plain::expose(shared, listener, to, self.exposed.clone()));
            }
            (Service::Tunnel(address), Running::Server { settings, accounts }) => {
                let server = settings.borrow().clone();
                let listen = |at| open.listen_multipath(&shared, LocalAddress(at));
                let doors = Doors::open(address.0, &server, listen).await?;
                open.address = Some(doors.local_addr());
                if address.0.ip().is_loopback() {
                    warn!(
                        "the tunnel listens on {address}, which no other host can reach; for all addresses, give [::]:{}",
                        address.0.port()
                    );
                }
                open.task.spawn(
                    Server::start(shared, accounts.clone(), doors, settings.subscribe()).await,
                );
            }
            (
                _,
                Running::Client {
                    exit, transparent, ..
                },
            ) => open.lead_to(exit.clone(), transparent).await?,
            _ => bail!("a server has no --{}", service.name()),
        }
        Ok(open)
    }
}

impl Open {
    /// Starts a way into the tunnel.
    async fn lead_to(&mut self, exit: Arc<Exit>, transparent: &Arc<Transparent>) -> Result<()> {
        let shared = exit.shared.clone();
        match self.service.clone() {
            Service::Socks(address) => {
                let listener = self.listen_tcp(address)?;
                self.task.spawn(socks::serve(listener, exit));
            }
            Service::HttpProxy(address) => {
                let listener = self.listen_tcp(address)?;
                self.task.spawn(http_proxy::serve(shared, listener, exit));
            }
            Service::Transparent => {
                let lans = exit.settings.borrow().transparent.clone();
                for uplink in shared
                    .stack
                    .uplinks()
                    .iter()
                    .filter(|it| lans.contains(&it.name))
                {
                    warn!(
                        "{:?} is an uplink, and --transparent takes a LAN: whoever reaches it can use the tunnel",
                        uplink.name
                    );
                }
                let cannot = || format!("cannot take over traffic from {:?}", lans.join(","));
                transparent.start_and_settle().await.with_context(cannot)?;
            }
            Service::TransparentHost => {
                let started = transparent.start_and_settle().await;
                started.context("cannot take over this host's traffic")?;
            }
            Service::ForwardUdp(Mapping { listen, to }) => {
                let socket =
                    datagrams::bind(listen.0).with_context(|| self.cannot_listen(listen))?;
                self.note_open_door(socket.local_addr()?);
                self.task.spawn(async move {
                    match forward::serve(&exit.datagrams, socket, to.into()).await {}
                });
            }
            Service::Publish(spec) => {
                let publisher =
                    self.publisher
                        .insert(Publisher::new(spec, exit, transparent.clone()));
                self.task.spawn(publisher.clone().serve());
            }
            other => bail!("a client has no --{}", other.name()),
        }
        Ok(())
    }

    fn listen_tcp(&mut self, address: LocalAddress) -> Result<TcpListener> {
        let listener = tcp::listen(address.0).with_context(|| self.cannot_listen(address))?;
        self.note_open_door(listener.local_addr()?);
        Ok(listener)
    }

    /// Its connections get a group once their client is known.
    async fn listen_multipath(&self, shared: &Shared, address: LocalAddress) -> Result<Listener> {
        let is_tunnel = matches!(self.service, Service::Tunnel(_));
        let options = (shared.stack.options().group_pending(true))
            .udp_fallback(is_tunnel && shared.settings().carrier.may_fall_back());
        let listener = shared.stack.listen_with(address.0, options).await;
        listener.with_context(|| self.cannot_listen(address))
    }

    fn note_open_door(&mut self, address: SocketAddr) {
        self.address = Some(address);
        if !address.ip().is_loopback() {
            let name = self.service.name();
            warn!("{name} on {address} asks for no password: whoever can reach it can use it");
        }
    }

    fn cannot_listen(&self, address: LocalAddress) -> String {
        format!("cannot listen on {address} for --{}", self.service.name())
    }
}
