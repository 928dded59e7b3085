//! Keeps a channel for datagrams open to each server that has flows, or would get new ones.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, info};

use super::{Client, Health, Remote, Servers};
use crate::{
    datagrams::{Opened, Route, Switch, session_options},
    fair::Owner,
    relay::Framing,
    tunnel::message::Command,
};

/// The least time from one attempt to the next.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How often a server that gets no new flows is checked for old ones.
const STANDBY_REVIEW: Duration = Duration::from_secs(5);

/// Runs until the client stops.
pub async fn carry_datagrams(client: Arc<Client>, switch: Arc<Switch>) {
    let job = |remote| serve(client.clone(), remote, switch.clone());
    client.for_each_server(job).await;
}

async fn serve(client: Arc<Client>, remote: Arc<Remote>, switch: Arc<Switch>) {
    let mut servers = client.servers();
    let takes_new_flows = |all: &Servers| {
        let offer = all.hosting(remote.id).and_then(|it| it.offer.as_ref());
        offer.is_some_and(|offer| offer.takes_datagrams)
    };
    loop {
        switch.until_wanted(true).await;
        // A client that keeps no watch has yet to make contact.
        if remote.monitor.health() == Health::Unknown {
            remote.monitor.check_now();
        }
        if servers.wait_for(takes_new_flows).await.is_err() {
            return;
        }
        let route = switch.add_route(remote.id);
        let is_needed = || takes_new_flows(&servers.borrow()) || route.is_used();
        let unneeded = async {
            while is_needed() {
                sleep(STANDBY_REVIEW).await;
            }
        };
        tokio::select! {
            () = keep_open(&client, &remote, &route) => {}
            () = found_dead(&client, &remote) => info!("datagram flows move to another server"),
            () = switch.until_wanted(false) => {}
            () = unneeded => {}
        }
    }
}

/// Until the server declines. The flows' outside ports outlast each channel.
async fn keep_open(client: &Client, remote: &Remote, route: &Route<'_>) {
    let declines = |all: &Servers| {
        let offer = all.get(remote.id).and_then(|it| it.offer.as_ref());
        offer.is_some_and(|offer| !offer.takes_datagrams)
    };
    while !declines(&client.servers.borrow()) {
        let started = Instant::now();
        if let Err(error) = carry(client, remote, route).await {
            debug!("datagrams have stopped: {error}");
            remote.monitor.check_now();
        }
        sleep_until(started + RETRY_INTERVAL).await;
        let is_reachable = |all: &Servers| all.get(remote.id).is_some_and(|it| !it.is_down());
        client.servers().wait_for(is_reachable).await.ok();
    }
}

/// Completes once the server is down and the links are not to blame: another server answers, and
/// this one does not answer after it. Only then is it worth changing its flows' outside address.
async fn found_dead(client: &Client, remote: &Remote) {
    loop {
        let is_replaced = |all: &Servers| {
            all.active().is_some() && all.get(remote.id).is_some_and(|it| it.is_down())
        };
        client.servers().wait_for(is_replaced).await.ok();
        if let Some(other) = client.active()
            && other.answers().await
            && !remote.answers().await
        {
            return;
        }
        remote.monitor.check_now();
        sleep(RETRY_INTERVAL).await;
    }
}

/// Returns without an error when the session needs other options.
async fn carry(client: &Client, remote: &Remote, route: &Route<'_>) -> io::Result<()> {
    let (shared, dialer) = (&client.shared, &remote.dialer);
    let known = client
        .servers
        .borrow()
        .get(remote.id)
        .map(|it| it.addresses.clone());
    let aliases = known
        .into_iter()
        .flatten()
        .map(|ip| (ip, 0).into())
        .collect();
    let granted = Box::pin(remote.obtain(Owner::default(), &Command::Datagrams(aliases))).await?;
    let channel = granted.map_err(io::Error::other)?;

    let addresses = dialer.resolver.with_twin(channel.stream().peer_addr());
    let duplicates = shared.settings().duplicates;
    let options = dialer.stack.options().group(dialer.group.clone());
    let options = session_options(&options, channel.cipher(), duplicates);
    let opened = Opened::connect(
        channel,
        &dialer.stack,
        &addresses,
        &options,
        &shared.datagrams,
    )
    .await?;
    tokio::select! {
        error = route.carry(opened) => Err(error),
        () = shared.until(|settings| settings.duplicates != duplicates) => Ok(()),
        never = check_when_udp_stops(remote, route) => match never {},
        never = probe_at_each_contact(client, remote, route) => match never {},
    }
}

/// During a voice call no new flow would reveal a dead server, and idle pings are far apart.
async fn check_when_udp_stops(remote: &Remote, route: &Route<'_>) -> Infallible {
    let mut was_on_udp = false;
    loop {
        sleep(RETRY_INTERVAL).await;
        if std::mem::replace(&mut was_on_udp, route.is_on_udp()) && !was_on_udp {
            remote.monitor.check_now();
        }
    }
}

/// The server may have restarted, and forgotten the channel.
async fn probe_at_each_contact(client: &Client, remote: &Remote, route: &Route<'_>) -> Infallible {
    loop {
        client.next_contact(remote.id).await;
        route.probe();
    }
}
