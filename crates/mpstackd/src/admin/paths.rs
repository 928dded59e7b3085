//! Each link's status, from the stack, the tunnel, the datagram sessions and the caps.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use mpstack::{Carrier, UplinkState, UplinkStatus};
use tokio::sync::watch;

use super::{
    status::PathStatus,
    totals::{self, Totals},
};
use crate::{
    config::{ClientSettings, Uplink},
    lock,
    shared::Shared,
    tunnel::{Client, Health, LinkGauges, Report},
    usage::{self, Usage},
};

/// How long a gauge's round trip is preferred to the stack's. A busy client reads one every second.
const FRESH_FOR: Duration = Duration::from_secs(3);

pub struct Paths {
    shared: Arc<Shared>,
    settings: watch::Receiver<ClientSettings>,
    usage: Arc<Usage>,
    totals: Mutex<Totals>,
}

impl Paths {
    pub fn new(
        shared: Arc<Shared>,
        settings: watch::Receiver<ClientSettings>,
        usage: Arc<Usage>,
    ) -> Self {
        Self {
            shared,
            settings,
            usage,
            totals: Mutex::default(),
        }
    }

    fn add_cost(&self, path: &mut PathStatus, uplink: &Uplink) {
        (path.overflow, path.interactive) =
            (uplink.spec.is_overflow(), uplink.spec.is_interactive());
        path.label = uplink.name.clone().map(|name| name.0);
        path.metered = uplink.costs_by_the_byte();
        if let Some((cap, used)) = uplink.cap.zip(self.usage.used(uplink)) {
            (path.cap_bytes, path.used_bytes) = (Some(cap.0), used);
            let percent = used.saturating_mul(100) / cap.0;
            let is_near = (usage::WARN_AT_PERCENT..100).contains(&percent);
            path.warning = is_near
                .then(|| format!("{percent}% of its cap is used"))
                .or(self.usage.unsaved());
        }
    }

    pub fn read(&self, tunnel: &Client) -> Vec<PathStatus> {
        let uplinks = self.shared.stack.uplinks().into_iter();
        let carrier = self.shared.settings().carrier.first();
        let status = |uplink: UplinkStatus| PathStatus {
            carrier: if uplink.has_fallen_back {
                Carrier::Udp
            } else {
                carrier
            }
            .to_string(),
            ..uplink.into()
        };
        let mut paths: Vec<_> = uplinks.map(status).collect();
        let gauged = tunnel.links();
        let passing = self.shared.datagrams.uplinks();
        for path in paths.iter_mut().filter(|path| path.works()) {
            let tried = passing.iter().filter(|(name, _)| *name == path.name);
            path.udp = tried.map(|&(_, passes)| passes).max();
            if let Some(gauges) = gauged
                .iter()
                .find(|it| path.addresses.contains(&it.subflow.local.ip()))
            {
                add_gauges(path, gauges);
            }
        }
        let chosen = self.settings.borrow().uplinks.clone();
        let payloads = self.shared.datagrams.payloads();
        let mut totals = lock(&self.totals);
        for path in &mut paths {
            let its = payloads
                .iter()
                .filter(|(ip, _)| path.addresses.contains(ip));
            let datagrams = its.map(|&(_, bytes)| bytes).reduce(totals::add);
            let tcp = [path.bytes_sent, path.bytes_received];
            [path.bytes_sent, path.bytes_received] = totals.read(&path.name, tcp, datagrams);
        }
        let has_cap = |name: &str| chosen.iter().any(|it| it.cap.is_some() && it.covers(name));
        totals.retain(|name| has_cap(name) || paths.iter().any(|path| path.name == name));
        for (place, uplink) in chosen.iter().enumerate() {
            // The stack knows nothing of a link that is at its cap.
            if self.usage.left(uplink) == Some(0) {
                paths.retain(|path| !uplink.covers(&path.name));
                let [bytes_sent, bytes_received] = totals.sum(|name| uplink.covers(name));
                paths.insert(
                    place.min(paths.len()),
                    PathStatus {
                        name: uplink.spec.interface().into(),
                        state: PathStatus::CAPPED.into(),
                        reason: Some("it has reached its cap, until its reset day".into()),
                        backup: uplink.spec.is_backup(),
                        bytes_sent,
                        bytes_received,
                        ..PathStatus::default()
                    },
                );
            }
            for path in paths.iter_mut().filter(|path| uplink.covers(&path.name)) {
                self.add_cost(path, uplink);
            }
        }
        let servers = tunnel.servers();
        let servers = servers.borrow();
        let is_silent = |report: &Report| matches!(report.health, Health::Silent(_));
        if let Some(Report { server, .. }) = servers.reports.first()
            && servers.reports.iter().all(is_silent)
        {
            let reason = format!("the server {server} answers over no link");
            for path in &mut paths {
                if path.works() || path.state == UplinkState::Silent.name() {
                    path.state = PathStatus::NO_SERVER.into();
                    (path.reason, path.fix) = (Some(reason.clone()), None);
                }
            }
        }
        paths
    }
}

fn add_gauges(path: &mut PathStatus, gauges: &LinkGauges) {
    let LinkGauges {
        subflow,
        down,
        read_at,
    } = gauges;
    // The stack's figure may come from a subflow that only receives, and so takes no RTT samples.
    if read_at.elapsed() < FRESH_FOR {
        path.rtt_ms = subflow.srtt.as_micros() as f64 / 1e3;
    }
    let mbit = |bits_per_second: u64| (bits_per_second / 1000) as f32 / 1e3;
    path.up_capacity_mbit = subflow.capacity.map(mbit);
    path.down_capacity_mbit = down.and_then(|down| down.capacity).map(mbit);
    (path.up_loss, path.down_loss) = (subflow.measured_loss, down.and_then(|down| down.loss));
    path.idle_rtt_ms = Some(subflow.min_rtt.as_micros() as f64 / 1e3);
}

impl From<UplinkStatus> for PathStatus {
    fn from(uplink: UplinkStatus) -> Self {
        Self {
            name: uplink.name,
            state: uplink.state.to_string(),
            reason: uplink.cause,
            fix: uplink.fix,
            backup: uplink.backup,
            addresses: uplink.addresses,
            rtt_ms: uplink.rtt.unwrap_or_default().as_micros() as f64 / 1e3,
            bytes_sent: uplink.bytes_sent,
            bytes_received: uplink.bytes_received,
            subflows: uplink.subflows,
            local_queue: uplink.local_queue,
            ..Self::default()
        }
    }
}
