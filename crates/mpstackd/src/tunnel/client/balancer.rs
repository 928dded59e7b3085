//! Finds the servers behind a load balancer, each of which names its own address in its offer.
//!
//! Datagrams need any one of them. A visitor may be sent to each, so a client that publishes ports
//! dials the balancer until no new server turns up.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Client, Health, Remote, Servers, control_channel::ControlChannel};
use crate::config::Service;

const MAX_MEMBERS: usize = 16;
/// Each survey costs some handshakes, and a server that was added has no published ports until the next.
const SURVEY_INTERVAL: Duration = Duration::from_secs(120);
/// With this many dials for each known server, a balancer that chooses at random hides one more in
/// under 1% of surveys.
const DIALS_PER_MEMBER: usize = 8;

pub async fn follow(client: Arc<Client>, remote: Arc<Remote>) {
    let publishes = || {
        let services = &client.settings.borrow().services;
        services.iter().any(|it| matches!(it, Service::Publish(_)))
    };
    let latest = |all: &Servers| {
        let report = all.get(remote.id).filter(|it| it.health == Health::Up)?;
        Some((report.server.clone(), report.member()?, report.contacts))
    };
    let (mut servers, mut settings) = (client.servers(), client.settings.clone());
    let mut members = Vec::<SocketAddr>::new();
    loop {
        let found = servers.wait_for(|all| latest(all).is_some()).await;
        let Some(seen) = found.ok().and_then(|all| latest(&all)) else {
            return;
        };
        let (balancer, mut member, _) = seen.clone();
        members.retain(|&at| {
            let reports = &servers.borrow().reports;
            !(reports.iter()).any(|it| it.server.literal() == Some(at) && it.is_down())
        });
        let mut dials = 0;
        loop {
            if !members.contains(&member) && members.len() < MAX_MEMBERS {
                members.push(member);
                dials = 0;
            }
            client.set_members(&balancer, &members);
            dials += 1;
            if !publishes() || dials > DIALS_PER_MEMBER * members.len() {
                break;
            }
            if let Ok(control_channel) = ControlChannel::dial(remote.dialer.clone()).await {
                member = control_channel.offer.unshared.unwrap_or(member);
            }
        }
        let changed = async {
            tokio::select! {
                _ = servers.wait_for(|all| latest(all).as_ref() != Some(&seen)) => {}
                Ok(()) = settings.changed() => {}
            }
        };
        timeout(SURVEY_INTERVAL, changed).await.ok();
    }
}
