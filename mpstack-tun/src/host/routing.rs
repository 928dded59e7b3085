//! The routes and rules that take each lane's packets to its uplink and bring answers back.

use std::io;

use super::capture::Capture;
use crate::addresses::{Family, slot_of_table};
use crate::error::Context;
use crate::netlink::{Link, Netlink, Route, Rule, Selector};
use crate::{AddressPlan, Lane, procfs};

/// The priority of our first rule, unless another program's rule comes earlier.
const USUAL_PRIORITY: u32 = 90;
/// Offsets of our rules' priorities from the first.
const TO_DEVICE: u32 = 0;
const LANE: u32 = 1;
const DEAD_END: u32 = 2;

#[derive(Debug, Default)]
pub(super) struct Routing {
    routes: Vec<Route>,
    rules: Vec<Rule>,
}

/// The priority that puts our rules ahead of all others that choose a table.
///
/// A rule that is added without a priority, as by wg-quick, lands just ahead of the first. This
/// depends on nothing but the others' rules, so ours return when those go, and stacks ignore each
/// other. It stops at 1, which ends any race with a program that does the same.
fn first_priority(rules: &[Rule], family: Family) -> u32 {
    let is_rival = |rule: &&Rule| {
        rule.family() == family
            && rule.table != Route::LOCAL_TABLE
            && slot_of_table(rule.table).is_none()
    };
    let ahead = |rule: &Rule| rule.priority.saturating_sub(DEAD_END + 1);
    let first = rules.iter().filter(is_rival).map(ahead).min();
    first.unwrap_or(USUAL_PRIORITY).clamp(1, USUAL_PRIORITY)
}

impl Routing {
    pub(super) fn add_capture(&mut self, capture: &Capture, device: &Link) {
        let has_ipv6 =
            procfs::read(&procfs::path(Family::V6, &device.name, "disable_ipv6")) == Some(0);
        for &family in &Family::BOTH[..1 + usize::from(has_ipv6)] {
            let table = capture.table();
            self.routes
                .push(Route::new(table, family.everything(), Some(device.index)));
            self.rule(TO_DEVICE, Selector::Mark(family, capture.mark()), table);
        }
    }

    pub(super) fn add_stack(
        &mut self,
        plan: AddressPlan,
        device: u32,
        families: &[Family],
        lanes: &[Lane],
    ) {
        let base = plan.tables().start;
        for &family in families {
            self.routes
                .push(Route::new(base, plan.network(family), Some(device)));
            self.rule(TO_DEVICE, Selector::To(plan.network(family)), base);
            // When a link goes down its routes vanish. Without this its packets would fall
            // through to the main table and leave by another uplink.
            self.routes
                .push(Route::new(base, family.everything(), None));
            self.rule(DEAD_END, Selector::From(plan.lane_network(family)), base);
        }
        for lane in lanes
            .iter()
            .filter(|lane| families.contains(&lane.family()))
        {
            let table = base + u32::from(lane.number);
            self.routes.extend(lane.routes.iter().map(|r| Route {
                table,
                metric: 1,
                source: None,
                ..*r
            }));
            self.rule(LANE, Selector::From(lane.private.into()), table);
        }
        // A gateway is accepted only once there is a route to it.
        self.routes.sort_by_key(|route| route.gateway.is_some());
    }

    /// `priority` is an offset, which [`install`](Self::install) adds to the first priority.
    fn rule(&mut self, priority: u32, selector: Selector, table: u32) {
        self.rules.push(Rule {
            priority,
            selector,
            table,
        });
    }

    /// Makes the slot's tables and rules equal to this, changing only what differs.
    pub(super) fn install(mut self, plan: AddressPlan, netlink: &mut Netlink) -> io::Result<()> {
        let ours = plan.tables();
        let (mut routes, mut rules) = (netlink.routes()?, netlink.rules()?);
        for rule in &mut self.rules {
            rule.priority += first_priority(&rules, rule.family());
        }
        routes.retain(|route| ours.contains(&route.table));
        rules.retain(|rule| ours.contains(&rule.table));

        let mut result = Ok(());
        for route in routes.iter().filter(|route| !self.routes.contains(route)) {
            result = result.and(netlink.delete_route(route).doing("remove a route"));
        }
        for route in self.routes.iter().filter(|route| !routes.contains(route)) {
            match netlink.add_route(route) {
                // The uplink may have changed since we looked, and must not fail the others.
                Err(error) if route.table != ours.start => {
                    tracing::warn!("cannot copy the route to {}: {error}", route.destination);
                }
                added => result = result.and(added.doing("add a route")),
            }
        }
        // While rules move, no dead end may stand ahead of its lanes.
        self.rules.sort_by_key(|rule| rule.priority);
        for rule in self.rules.iter().filter(|rule| !rules.contains(rule)) {
            result = result.and(netlink.add_rule(rule).doing("add a routing rule"));
        }
        for rule in rules.iter().rev().filter(|rule| !self.rules.contains(rule)) {
            result = result.and(netlink.delete_rule(rule).doing("remove a routing rule"));
        }
        result
    }
}
