//! What other programs' firewalls and routing rules put in the stack's way.

use std::net::IpAddr;

use crate::forwarding::Ruleset;
use crate::netlink::{Link, Netlink, Via};
use crate::{Finding, Lane, Snapshot};

#[derive(Debug, Default)]
pub(super) struct Obstacles {
    firewall: Ruleset,
    /// Each with the private address that it obstructs.
    found: Vec<(IpAddr, Finding)>,
}

impl Obstacles {
    pub(super) fn read_firewall(&mut self) {
        match Ruleset::read() {
            Ok(firewall) => self.firewall = firewall,
            Err(error) => tracing::debug!("{error}"),
        }
    }

    pub(super) fn of(&self, lane: &Lane) -> Option<&Finding> {
        let found = self.found.iter().find(|(ip, _)| *ip == lane.private);
        found.map(|(_, finding)| finding)
    }

    /// Looks for obstacles to `lanes` and to the listeners' addresses, and logs the new ones.
    pub(super) fn assess(
        &mut self,
        device: &Link,
        lanes: &[Lane],
        listening: &[IpAddr],
        host: &Snapshot,
        netlink: &mut Netlink,
    ) {
        let before = std::mem::take(&mut self.found);
        let mut note = |ip, findings: Vec<Finding>| {
            for finding in findings {
                if before
                    .iter()
                    .chain(&self.found)
                    .all(|(_, old)| *old != finding)
                {
                    tracing::warn!("{finding}");
                }
                self.found.push((ip, finding));
            }
        };
        for lane in lanes {
            let Some(link) = host.links.iter().find(|link| link.index == lane.link) else {
                continue;
            };
            let mut findings =
                self.firewall
                    .obstacles(lane.private, &device.name, &link.name, true);
            findings.extend(diversion(lane, device, netlink));
            note(lane.private, findings);
        }
        for &ip in listening {
            for link in host
                .outer_links()
                .filter(|link| host.has_default_route(link))
            {
                note(
                    ip,
                    self.firewall.obstacles(ip, &device.name, &link.name, false),
                );
            }
        }
    }
}

/// A rule at priority 0, or one that refuses packets outright, is not ours to overtake.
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
