//! `--transparent`: a LAN's TCP, redirected to us by the firewall.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use ipnet::IpNet;
use mpstack::{InterceptRules, Interceptor, Verdict};
use tokio::{sync::watch, time::timeout};
use tracing::error;

use super::{Exit, spawn};
use crate::{
    config::{Range, Settings, WhenDown},
    net::{self, Reach, Rule, retry_accept, tcp},
    shared::Shared,
    tunnel::{Health, Servers},
};

/// How long the start waits to learn what the server refuses.
const FIRST_OFFER: Duration = Duration::from_secs(3);

pub struct Transparent {
    shared: Arc<Shared>,
    exit: Arc<Exit>,
    interceptor: Interceptor,
    /// The interfaces, and what the user has excepted.
    fixed: InterceptRules,
    servers: watch::Receiver<Servers>,
}

impl Transparent {
    pub async fn start(
        shared: Arc<Shared>,
        exit: Arc<Exit>,
        settings: &Settings,
    ) -> io::Result<Self> {
        let fixed =
            (settings.transparent.iter()).fold(InterceptRules::new(), InterceptRules::interface);
        let fixed = settings
            .bypass
            .iter()
            .fold(fixed, |rules, range| add(rules, range.0, Verdict::Leave));
        let fixed = settings
            .bypass_source
            .iter()
            .fold(fixed, |rules, Range(range)| {
                rules.source((range.addr(), range.prefix_len()), Verdict::Leave)
            });
        let mut servers = exit.tunnel.servers();
        let is_known = |all: &Servers| all.active().is_none_or(|it| it.health == Health::Up);
        timeout(FIRST_OFFER, servers.wait_for(is_known)).await.ok();
        let rules = rules(&fixed, &servers.borrow_and_update(), exit.when_down);
        Ok(Self {
            interceptor: shared.stack.intercept_with(rules).await?,
            shared,
            exit,
            fixed,
            servers,
        })
    }

    pub async fn serve(self) {
        tokio::join!(self.accept(), self.follow_servers());
    }

    async fn accept(&self) {
        loop {
            let (socket, to) = retry_accept(|| self.interceptor.accept()).await;
            let prepared = tcp::prepare(&socket);
            let Some(admission) = self.shared.admit() else {
                continue;
            };
            let exit = self.exit.clone();
            spawn(admission, async move {
                prepared?;
                let onward = exit.open(&to.into()).await.map_err(io::Error::other)?;
                onward.relay(socket, Bytes::new()).await
            });
        }
    }

    async fn follow_servers(&self) {
        let mut servers = self.servers.clone();
        while servers.changed().await.is_ok() {
            let rules = rules(&self.fixed, &servers.borrow(), self.exit.when_down);
            if let Err(cause) = self.interceptor.set_rules(rules).await {
                error!("cannot change what --transparent takes: {cause}");
            }
        }
    }
}

/// Leaves alone what the server would refuse. What cannot be served is refused before the handshake
/// completes, since only then does a browser try its other addresses (RFC 8305 5).
fn rules(fixed: &InterceptRules, servers: &Servers, when_down: WhenDown) -> InterceptRules {
    let active = servers.active();
    let offer = match active {
        Some(report) => report.offer.as_ref(),
        None => servers.reports.iter().find_map(|it| it.offer.as_ref()),
    };
    let known = match offer {
        Some(offer) => &offer.rules[..],
        // A modem's page is wanted most when nothing else works.
        None if active.is_none() && when_down == WhenDown::Block => &[Rule::NO_HOME_NETWORKS],
        None => &[],
    };
    let verdict = |Rule { range, reach }| match (reach, active, when_down) {
        (Reach::Forbidden, ..) => Verdict::Leave,
        (Reach::Open, Some(_), _) => Verdict::Take,
        (_, None, WhenDown::Direct) if net::has_route(range) => Verdict::Take,
        _ => Verdict::Refuse,
    };
    let all = known.iter().copied().chain(Rule::ALL_OPEN);
    all.fold(fixed.clone(), |rules, rule| {
        add(rules, rule.range, verdict(rule))
    })
}

fn add(rules: InterceptRules, range: IpNet, verdict: Verdict) -> InterceptRules {
    rules.destination((range.addr(), range.prefix_len()), verdict)
}
