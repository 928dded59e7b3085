//! Where an interception's marks lead.

use std::net::Ipv4Addr;

use ipnet::IpNet;

use super::marks::{MARK_BITS, Mark};
use crate::addresses::Family;
use crate::host::{Precedence, Routing};
use crate::netlink::{Link, Route, Selector};
use crate::{AddressPlan, Snapshot, procfs};

const LOOPBACK: IpNet = IpNet::new_assert(std::net::IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8);

/// `inputs` are the links by which marked packets arrive, loopback among them.
pub(super) fn routing<'a>(
    plan: AddressPlan,
    device: &Link,
    inputs: impl Iterator<Item = &'a Link>,
    uplinks: &[(&Link, bool)],
    visited_ports: &[u16],
    host: &Snapshot,
) -> Routing {
    let [to_device, dead_end, borrowed] = plan.interception_tables();
    let loopback = host.links.iter().find(|link| link.loopback);
    let inputs: Vec<_> = inputs.collect();
    let mut routing = Routing::default();
    for family in Family::BOTH.into_iter().filter(|&it| carries(device, it)) {
        let default = |table, link: Option<&Link>| {
            Route::new(table, family.everything(), link.map(|link| link.index))
        };
        let marked = |mark: Mark, mask, input: Option<&Link>| Selector::Mark {
            family,
            value: mark.value(plan),
            mask,
            input: input.map(|link| link.name.clone()),
        };

        // With `src_valid_mark`, a rule for every input would also answer the reverse-path check,
        // which asks as if from the device.
        routing.route(default(to_device, Some(device)));
        for &input in &inputs {
            let selector = marked(Mark::Taken, Mark::TO_DEVICE, Some(input));
            routing.rule(Precedence::ToDevice, selector, to_device);
        }

        // An unreachable IPv4 route would also stop sockets that are bound to an interface. They
        // pass over one to loopback, where the firewall drops the rest.
        if let Some(loopback) = loopback.filter(|link| link.up) {
            routing.route(default(
                dead_end,
                (family == Family::V4).then_some(loopback),
            ));
            let selector = marked(Mark::Taken, MARK_BITS, Some(loopback));
            routing.rule(Precedence::DeadEnd, selector, dead_end);
        }

        // Rules that name the uplinks must apply to IPv6 over links without it too. The packet is
        // taken before it would leave.
        let mut uplinks = uplinks.iter().map(|&(link, _)| link);
        let uplink = uplinks.find(|link| link.up && carries(link, family));
        routing.route(default(borrowed, uplink.or(Some(device))));
        let selector = marked(Mark::Unrouted, MARK_BITS, None);
        routing.rule(Precedence::AfterMain, selector, borrowed);
    }
    // The kernel refuses a loopback source on any other device, before a mark could reroute it.
    for &port in visited_ports {
        let selector = Selector::FromPort(LOOPBACK, port);
        routing.rule(Precedence::ToDevice, selector, to_device);
    }
    routing
}

fn carries(link: &Link, family: Family) -> bool {
    family == Family::V4
        || procfs::read(&procfs::path(Family::V6, &link.name, "disable_ipv6")) == Some(0)
}
