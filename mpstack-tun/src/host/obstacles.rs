//! What other programs' firewalls and routing rules put in the stack's way.

use std::net::IpAddr;

use crate::forwarding::Ruleset;
use crate::netlink::{Link, Netlink, Via};
use crate::{Finding, Lane, Snapshot};

#[derive(Debug, Default)]
pub(super) struct Obstacles {
    pub firewall: Ruleset,
    found: Vec<Found>,
}

/// With the private address of the lane that it obstructs, if it is a lane's.
type Found = (Option<IpAddr>, Finding);

impl Obstacles {
    pub(super) fn read_firewall(&mut self) {
        match Ruleset::read() {
            Ok(firewall) => self.firewall = firewall,
            Err(error) => tracing::debug!("{error}"),
        }
    }

    pub(super) fn of(&self, lane: &Lane) -> Option<&Finding> {
        let found = self.found.iter().find(|(ip, _)| *ip == Some(lane.private));
        found.map(|(_, finding)| finding)
    }

    /// Replaces the obstacles, and logs the new ones.
    pub(super) fn note(&mut self, found: Vec<Found>) {
        for (index, (_, finding)) in found.iter().enumerate() {
            if self
                .found
                .iter()
                .chain(&found[..index])
                .all(|(_, old)| old != finding)
            {
                tracing::warn!("{finding}");
            }
        }
        self.found = found;
    }

    pub(super) fn to_lanes(
        &self,
        lanes: &[Lane],
        device: &Link,
        host: &Snapshot,
        netlink: &mut Netlink,
    ) -> Vec<Found> {
        let mut found = Vec::new();
        for lane in lanes {
            let link = host.links.iter().find(|link| link.index == lane.link);
            let filtered = link.map(|link| {
                self.firewall
                    .obstacles(lane.private, &device.name, &link.name, true)
            });
            let findings = filtered
                .into_iter()
                .flatten()
                .chain(diversion(lane, device, netlink));
            found.extend(findings.map(|finding| (Some(lane.private), finding)));
        }
        found
    }

    pub(super) fn to_listeners(
        &self,
        addresses: &[IpAddr],
        device: &Link,
        host: &Snapshot,
    ) -> Vec<Found> {
        let links = host
            .outer_links()
            .filter(|link| host.has_default_route(link));
        let findings = links.flat_map(|link| {
            addresses
                .iter()
                .flat_map(|&ip| self.firewall.obstacles(ip, &device.name, &link.name, false))
        });
        findings.map(|finding| (None, finding)).collect()
    }
}

/// Finds a routing rule that keeps the lane's packets from its uplink. Ours cannot get ahead of a
/// rule at priority 0, and do not try to get ahead of one that refuses packets outright.
fn diversion(lane: &Lane, device: &Link, netlink: &mut Netlink) -> Option<Finding> {
    lane.default_route()?;
    let far = lane.family().far_away();
    let is_diverted = match netlink.look_up(lane.private, far, Via::Input(device.index)) {
        Ok(route) => route.link != Some(lane.link),
        // Other errors mean that the link has gone down since we looked.
        Err(error) => matches!(
            error.raw_os_error(),
            Some(libc::EACCES | libc::EINVAL | libc::ENETUNREACH)
        ),
    };
    is_diverted.then(|| {
        let detail = "a routing rule ahead of the stack's keeps packets from the uplinks";
        let fix = "give it a priority above 92 (`ip rule` and `ip -6 rule` list them)";
        Finding::warning("routing", detail, fix)
    })
}
