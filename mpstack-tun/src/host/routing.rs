//! The routes and rules that take each lane's packets to its uplink and bring answers back.

use std::io;
use std::ops::Range;

use crate::addresses::{Family, SLOTS};
use crate::error::Context;
use crate::netlink::{Netlink, Route, Rule, Selector};
use crate::{AddressPlan, Lane};

const FIRST_TABLE: u32 = 0x6d70_0000;
const TABLES_PER_SLOT: u32 = 1024;

/// Ahead of the rules that VPNs and multi-WAN scripts install.
const TO_DEVICE_PRIORITY: u32 = 90;
const LANE_PRIORITY: u32 = 91;
const DEAD_END_PRIORITY: u32 = 92;

#[derive(Debug, Default)]
pub(super) struct Routing {
    routes: Vec<Route>,
    rules: Vec<Rule>,
}

/// The slot that owns a routing table.
pub(super) fn slot_of(table: u32) -> Option<u8> {
    let slot = table.checked_sub(FIRST_TABLE)? / TABLES_PER_SLOT;
    u8::try_from(slot).ok().filter(|&slot| slot < SLOTS)
}

fn tables(plan: AddressPlan) -> Range<u32> {
    let first = FIRST_TABLE + u32::from(plan.slot) * TABLES_PER_SLOT;
    first..first + TABLES_PER_SLOT
}

impl Routing {
    pub(super) fn new(plan: AddressPlan, device: u32, families: &[Family], lanes: &[Lane]) -> Self {
        let mut routing = Self::default();
        let base = tables(plan).start;
        for &family in families {
            routing
                .routes
                .push(Route::new(base, plan.network(family), Some(device)));
            routing.rule(TO_DEVICE_PRIORITY, Selector::To(plan.network(family)), base);
            // When a link goes down its routes vanish. Without this its packets would fall
            // through to the main table and leave by another uplink.
            routing
                .routes
                .push(Route::new(base, family.everything(), None));
            routing.rule(
                DEAD_END_PRIORITY,
                Selector::From(plan.lane_network(family)),
                base,
            );
        }
        for lane in lanes
            .iter()
            .filter(|lane| families.contains(&lane.family()))
        {
            let table = base + u32::from(lane.number);
            routing.routes.extend(lane.routes.iter().map(|r| Route {
                table,
                metric: 1,
                ..*r
            }));
            routing.rule(LANE_PRIORITY, Selector::From(lane.private.into()), table);
        }
        // A gateway is accepted only once there is a route to it.
        routing.routes.sort_by_key(|route| route.gateway.is_some());
        routing
    }

    fn rule(&mut self, priority: u32, selector: Selector, table: u32) {
        self.rules.push(Rule {
            priority,
            selector,
            table,
        });
    }

    /// Makes the slot's tables and rules equal to this, changing only what differs.
    pub(super) fn install(&self, plan: AddressPlan, netlink: &mut Netlink) -> io::Result<()> {
        let ours = tables(plan);
        let (mut routes, mut rules) = (netlink.routes()?, netlink.rules()?);
        routes.retain(|route| ours.contains(&route.table));
        rules.retain(|rule| ours.contains(&rule.table));

        let mut result = Ok(());
        for rule in rules.iter().filter(|rule| !self.rules.contains(rule)) {
            result = result.and(netlink.delete_rule(rule).doing("remove a routing rule"));
        }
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
        for rule in self.rules.iter().filter(|rule| !rules.contains(rule)) {
            result = result.and(netlink.add_rule(rule).doing("add a routing rule"));
        }
        result
    }
}
