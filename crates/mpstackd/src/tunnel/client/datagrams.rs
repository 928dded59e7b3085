//! Keeps a channel for datagrams open to the server in use.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, warn};

use super::{Client, Dialer, Health, Remote, Servers};
use crate::{
    datagrams::{Opened, Switch, session_options},
    relay::Framing,
    tunnel::{Channel, message::Command},
};

/// The least time from one attempt to the next.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Runs from when a way in wants datagrams until the daemon drains.
pub async fn carry_datagrams(client: Arc<Client>, switch: Arc<Switch>) {
    tokio::select! {
        () = follow_servers(&client, &switch) => {}
        () = client.shared.draining() => {}
    }
}

/// The channel outlives an outage, and the flows' outside ports with it, unless another server
/// takes over.
async fn follow_servers(client: &Client, switch: &Switch) {
    switch.wanted().await;
    let mut servers = client.servers();
    let mut declined_by = None;
    loop {
        let active = {
            let servers = servers.borrow_and_update();
            servers
                .active_index()
                .map(|index| (index, servers.reports[index].clone()))
        };
        match active {
            Some((index, report)) if report.health == Health::Unknown => {
                client.remotes[index].monitor.check_now();
            }
            Some((index, report))
                if report
                    .offer
                    .as_ref()
                    .is_some_and(|offer| offer.takes_datagrams) =>
            {
                declined_by = None;
                switch.set_declined(false);
                let started = Instant::now();
                let mut contacts = report.contacts;
                let is_replaced = |all: &Servers| {
                    if std::mem::replace(&mut contacts, all.reports[index].contacts) != contacts {
                        switch.probe();
                    }
                    all.active_index()
                        .is_some_and(|now| now != index && all.reports[now].health == Health::Up)
                };
                tokio::select! {
                    Err(error) = carry(client, &client.remotes[index], switch) => {
                        debug!("datagrams through {} have stopped: {error}", report.server);
                    }
                    _ = async { servers.wait_for(is_replaced).await.map(drop) } => continue,
                }
                sleep_until(started + RETRY_INTERVAL).await;
                continue;
            }
            Some((index, report)) if declined_by.replace(index) != Some(index) => {
                let cause = match report.offer {
                    Some(_) => "it runs with --datagrams off",
                    None => "it runs an older release",
                };
                warn!(
                    "the server {} takes no datagrams, as {cause}; UDP and ping in the transparent modes keep the ordinary route",
                    report.server
                );
                switch.set_declined(true);
            }
            _ => {}
        }
        if servers.changed().await.is_err() {
            return;
        }
    }
}

async fn carry(client: &Client, remote: &Remote, switch: &Switch) -> io::Result<Infallible> {
    let (channel, answer) = remote.request(&Command::Datagrams).await?;
    answer.map_err(io::Error::other)?;
    let opened = open_conduit(client, remote, channel).await?;
    // During a voice call no new flow would reveal a dead server, and idle pings are far apart.
    let check_when_udp_stops = async {
        let mut was_on_udp = false;
        loop {
            sleep(RETRY_INTERVAL).await;
            if std::mem::replace(&mut was_on_udp, switch.is_on_udp()) && !was_on_udp {
                remote.monitor.check_now();
            }
        }
    };
    tokio::select! {
        error = switch.carry(opened) => Err(error),
        never = check_when_udp_stops => never,
    }
}

/// On a channel that the server has just granted to datagrams.
pub async fn open_conduit(
    client: &Client,
    remote: &Remote,
    channel: Channel,
) -> io::Result<Opened<Channel>> {
    let Dialer {
        stack,
        resolver,
        group,
        ..
    } = &*remote.dialer;
    // Another address of the same family may be another host.
    let peer = channel.stream().peer_addr();
    let is_twin = |other: &SocketAddr| other.is_ipv4() != peer.is_ipv4();
    let twin = resolver.addresses().await?.into_iter().find(is_twin);
    let addresses: Vec<_> = [peer].into_iter().chain(twin).collect();
    let options = stack.options().group(group.clone());
    let options = session_options(&options, channel.cipher(), client.duplicates);
    Opened::connect(
        channel,
        stack,
        &addresses,
        &options,
        &client.shared.datagrams,
    )
    .await
}
