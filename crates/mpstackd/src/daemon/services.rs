//! Opens the listeners that the settings ask for.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use mpstack::Listener;
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tracing::warn;

use super::Shared;
use crate::{
    admin,
    config::{LocalAddress, Range, Settings},
    ingress::{http_proxy, plain, socks, transparent},
    net::tcp,
    tunnel::{Client, Guard, Server, key::Key},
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
        key: Option<Key>,
    ) -> Result<Self> {
        let settings = live.borrow().clone();
        let mut services = Self {
            shared: shared.clone(),
            accepting: JoinSet::new(),
            listening: Vec::new(),
        };

        for mapping in &settings.forward {
            let listener = services.listen_tcp("forward", mapping.listen)?;
            services
                .accepting
                .spawn(plain::forward(shared.clone(), listener, mapping.to.clone()));
        }
        for mapping in &settings.expose {
            let listener = services.listen_multipath("expose", mapping.listen).await?;
            services
                .accepting
                .spawn(plain::expose(shared.clone(), listener, mapping.to.clone()));
        }
        if let (Some(address), Some(key)) = (settings.listen, key.clone()) {
            let listener = services.listen_multipath("listen", address).await?;
            let announced = settings
                .announce
                .iter()
                .map(|address| address.0.ip())
                .collect();
            let allowed = settings.allow.iter().map(|range| range.0).collect();
            let guard = Guard::new(allowed, announced);
            services
                .accepting
                .spawn(Server::new(shared.clone(), key, guard).run(listener));
        }
        let tunnel = settings.server.clone().zip(key).map(|(server, key)| {
            Client::new(
                shared.clone(),
                server,
                key,
                settings.warm.unwrap_or_default(),
            )
        });
        if let Some(tunnel) = &tunnel {
            services.start_proxies(&settings, tunnel).await?;
            tokio::spawn(tunnel.clone().maintain());
        }
        if let Some(address) = settings.admin {
            let listener = services.listen_tcp("admin", address)?;
            tokio::spawn(admin::serve(
                listener,
                admin::Source::new(shared.clone(), live, tunnel),
            ));
        }
        Ok(services)
    }

    pub fn describe(&self) -> String {
        self.listening.join(" ")
    }

    pub async fn stop_accepting(&mut self) {
        self.accepting.shutdown().await;
    }

    async fn start_proxies(&mut self, settings: &Settings, tunnel: &Arc<Client>) -> Result<()> {
        if let Some(address) = settings.socks {
            let listener = self.listen_tcp("socks", address)?;
            self.accepting
                .spawn(socks::serve(self.shared.clone(), listener, tunnel.clone()));
        }
        if let Some(address) = settings.http_proxy {
            let listener = self.listen_tcp("http-proxy", address)?;
            self.accepting.spawn(http_proxy::serve(
                self.shared.clone(),
                listener,
                tunnel.clone(),
            ));
        }
        if let Some(lan) = &settings.transparent {
            let bypass = settings.bypass.iter();
            let bypass: Vec<_> = bypass
                .map(|Range(net)| (net.addr(), net.prefix_len()))
                .collect();
            let interceptor = self.shared.stack.intercept(lan, &bypass).await;
            let interceptor =
                interceptor.with_context(|| format!("cannot take over TCP from {lan:?}"))?;
            self.listening.push(format!("transparent={lan}"));
            self.accepting.spawn(transparent::serve(
                self.shared.clone(),
                interceptor,
                tunnel.clone(),
            ));
        }
        Ok(())
    }

    fn listen_tcp(&mut self, name: &str, address: LocalAddress) -> Result<TcpListener> {
        let listener = tcp::listen(address.0).with_context(|| cannot_listen(name, address))?;
        if !address.0.ip().is_loopback() {
            warn!("{name} on {address} asks for no password: whoever can reach it can use it");
        }
        self.note(name, listener.local_addr()?);
        Ok(listener)
    }

    async fn listen_multipath(&mut self, name: &str, address: LocalAddress) -> Result<Listener> {
        let listener = self.shared.stack.listen(address.0).await;
        let listener = listener.with_context(|| cannot_listen(name, address))?;
        self.note(name, listener.local_addr());
        Ok(listener)
    }

    fn note(&mut self, name: &str, address: SocketAddr) {
        self.listening.push(format!("{name}={address}"));
    }
}

fn cannot_listen(name: &str, address: LocalAddress) -> String {
    format!("cannot listen on {address} for --{name}")
}
