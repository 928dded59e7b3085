//! Opens the listeners that the settings ask for.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use mpstack::{Group, Listener};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tracing::warn;

use super::{Keys, links};
use crate::{
    admin,
    config::{LocalAddress, Mapping, Settings},
    datagrams::{self, Gateway, Switch, forward},
    ingress::{
        Exit, http_proxy, plain,
        publish::Publisher,
        socks,
        transparent::{Origin, Transparent},
    },
    net::{Groups, tcp},
    shared::Shared,
    tunnel::{Client, Server},
    usage::Usage,
};

pub struct Services {
    shared: Arc<Shared>,
    /// The tasks that accept connections to relay. The admin port outlasts them.
    accepting: JoinSet<()>,
    /// `name=address` for each.
    listening: Vec<String>,
}

impl Services {
    pub async fn start(
        shared: &Arc<Shared>,
        live: watch::Receiver<Settings>,
        keys: &Keys,
        usage: &Arc<Usage>,
    ) -> Result<Self> {
        let settings = live.borrow().clone();
        let mut services = Self {
            shared: shared.clone(),
            accepting: JoinSet::new(),
            listening: Vec::new(),
        };

        let (forwarded, exposed) = (Group::new(), Arc::new(Groups::new()));
        for mapping in &settings.forward {
            let listener = services.listen_tcp("forward", mapping.listen)?;
            services.accepting.spawn(plain::forward(
                shared.clone(),
                listener,
                mapping.to.clone(),
                forwarded.clone(),
            ));
        }
        for mapping in &settings.expose {
            let listener = services.listen_multipath("expose", mapping.listen).await?;
            services.accepting.spawn(plain::expose(
                shared.clone(),
                listener,
                mapping.to.clone(),
                exposed.clone(),
            ));
        }
        let paths = admin::Paths::new(shared.clone(), live.clone(), usage.clone());
        let mut source = admin::Source::new(shared.clone(), live, paths);
        if let (Some(address), Keys::Server(accounts)) = (settings.listen, keys) {
            let listener = services.listen_multipath("listen", address).await?;
            let gateway = open_gateway(shared, &settings, &listener).await;
            if address.0.ip().is_loopback() {
                warn!(
                    "the tunnel listens on {address}, which no other host can reach; for all addresses, give [::]:{}",
                    address.0.port()
                );
            }
            services.accepting.spawn(Server::run(
                shared.clone(),
                accounts.clone(),
                listener,
                gateway,
            ));
            source.accounts = Some(accounts.clone());
        }
        if let Keys::Client(key) = keys {
            let client = Client::start(shared.clone(), &settings, key.subscribe())?;
            let switch = Switch::new(shared.datagrams.clone());
            source.datagrams = Some(switch.clone());
            let exit = Exit::new(
                client.clone(),
                settings.when_down.unwrap_or_default(),
                switch,
            );
            tokio::spawn(exit.clone().route_datagrams());
            tokio::spawn(exit.clone().log_changes());
            services.start_proxies(&settings, &exit).await?;
            for spec in &settings.publish {
                let publisher = Publisher::new(spec.clone());
                source.publishers.push(publisher.clone());
                services
                    .accepting
                    .spawn(publisher.serve(shared.clone(), client.clone()));
            }
            source.tunnel = Some(client);
        }
        let source = Arc::new(source);
        services.accepting.spawn(links::log_changes(
            shared.stack.watch_uplinks(),
            source.clone(),
        ));
        if let Some(address) = settings.admin {
            let listener = services.listen_tcp("admin", address)?;
            match admin::speedtest::listen(listener.local_addr()?) {
                Ok(local) => drop(
                    services
                        .accepting
                        .spawn(admin::speedtest::serve(local, source.clone())),
                ),
                Err(cause) => warn!("`mpstackd speedtest` cannot reach this daemon: {cause}"),
            }
            tokio::spawn(source.clone().keep_history());
            tokio::spawn(admin::serve(listener, source));
        }
        Ok(services)
    }

    pub fn describe(&self) -> String {
        self.listening.join(" ")
    }

    pub async fn stop_accepting(&mut self) {
        self.accepting.shutdown().await;
    }

    async fn start_proxies(&mut self, settings: &Settings, exit: &Arc<Exit>) -> Result<()> {
        if let Some(address) = settings.socks {
            let listener = self.listen_tcp("socks", address)?;
            self.accepting
                .spawn(socks::serve(self.shared.clone(), listener, exit.clone()));
        }
        if let Some(address) = settings.http_proxy {
            let listener = self.listen_tcp("http-proxy", address)?;
            self.accepting.spawn(http_proxy::serve(
                self.shared.clone(),
                listener,
                exit.clone(),
            ));
        }
        if !settings.transparent.is_empty() {
            let lans = settings.transparent.join(",");
            for uplink in self.shared.stack.uplinks() {
                if settings.transparent.contains(&uplink.name) {
                    warn!(
                        "{:?} is an uplink, and --transparent takes a LAN: whoever reaches it can use the tunnel",
                        uplink.name
                    );
                }
            }
            let transparent =
                Transparent::start(self.shared.clone(), exit.clone(), settings, Origin::Lan).await;
            let transparent =
                transparent.with_context(|| format!("cannot take over traffic from {lans:?}"))?;
            self.listening.push(format!("transparent={lans}"));
            self.accepting.spawn(transparent.serve());
        }
        if settings.transparent_host {
            let transparent = Transparent::start(
                self.shared.clone(),
                exit.clone(),
                settings,
                Origin::ThisHost,
            )
            .await;
            let transparent = transparent.context("cannot take over this host's traffic")?;
            self.listening.push("transparent-host".into());
            self.accepting.spawn(transparent.serve());
        }
        for Mapping { listen, to } in &settings.forward_udp {
            let socket =
                datagrams::bind(listen.0).with_context(|| cannot_listen("forward-udp", *listen))?;
            warn_if_public("forward-udp", *listen);
            self.note("forward-udp", socket.local_addr()?);
            exit.datagrams.demand();
            let (switch, to) = (exit.datagrams.clone(), to.clone().into());
            self.accepting
                .spawn(async move { match forward::serve(&switch, socket, to).await {} });
        }
        Ok(())
    }

    fn listen_tcp(&mut self, name: &str, address: LocalAddress) -> Result<TcpListener> {
        let listener = tcp::listen(address.0).with_context(|| cannot_listen(name, address))?;
        warn_if_public(name, address);
        self.note(name, listener.local_addr()?);
        Ok(listener)
    }

    /// Its connections get a group once their client is known.
    async fn listen_multipath(&mut self, name: &str, address: LocalAddress) -> Result<Listener> {
        let options = self.shared.stack.options().group_pending(true);
        let listener = self.shared.stack.listen_with(address.0, options).await;
        let listener = listener.with_context(|| cannot_listen(name, address))?;
        self.note(name, listener.local_addr());
        Ok(listener)
    }

    fn note(&mut self, name: &str, address: SocketAddr) {
        self.listening.push(format!("{name}={address}"));
    }
}

/// `None` with `--datagrams off`.
async fn open_gateway(
    shared: &Shared,
    settings: &Settings,
    listener: &Listener,
) -> Option<Gateway> {
    if settings.datagrams.is_some_and(|given| !given.0) {
        return None;
    }
    let port = listener.datagram_port().await;
    let port = port
        .inspect_err(|error| warn!("UDP: {error}; datagrams will travel inside the tunnel's TCP"));
    Some(Gateway::new(
        port.ok(),
        settings.duplicates,
        shared.datagrams.clone(),
        shared.limit,
    ))
}

fn warn_if_public(name: &str, address: LocalAddress) {
    if !address.0.ip().is_loopback() {
        warn!("{name} on {address} asks for no password: whoever can reach it can use it");
    }
}

fn cannot_listen(name: &str, address: LocalAddress) -> String {
    format!("cannot listen on {address} for --{name}")
}
