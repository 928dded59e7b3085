//! The routes and rules that take each lane's packets to its uplink and bring answers back.

use std::io;

use crate::addresses::{Family, slot_of_table};
use crate::error::Context;
use crate::netlink::{Netlink, Route, Rule, Selector};
use crate::{AddressPlan, Lane};

/// The priority of our first rule, unless another program's rule comes earlier.
const USUAL_PRIORITY: u32 = 90;
/// Right after the rule for the main table and that for the default one.
const AFTER_MAIN: u32 = 32_768;

/// Where a rule stands. All but the last count from our first priority.
#[derive(Clone, Copy)]
pub(crate) enum Precedence {
    ToDevice,
    Lane,
    DeadEnd,
    AfterMain,
}

/// The two owners of a slot's routing tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    Stack,
    Interception,
}

impl Part {
    pub(crate) fn has(self, plan: AddressPlan, table: u32) -> bool {
        let is_interceptions = plan.interception_tables().contains(&table);
        plan.tables().contains(&table) && is_interceptions == (self == Self::Interception)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Routing {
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
    let ahead = |rule: &Rule| rule.priority.saturating_sub(Precedence::DeadEnd as u32 + 1);
    let first = rules.iter().filter(is_rival).map(ahead).min();
    first.unwrap_or(USUAL_PRIORITY).clamp(1, USUAL_PRIORITY)
}

impl Routing {
    pub(crate) fn route(&mut self, route: Route) {
        self.routes.push(route);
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
            self.rule(
                Precedence::ToDevice,
                Selector::To(plan.network(family)),
                base,
            );
            // When a link goes down its routes vanish. Without this its packets would fall
            // through to the main table and leave by another uplink.
            self.routes
                .push(Route::new(base, family.everything(), None));
            self.rule(
                Precedence::DeadEnd,
                Selector::From(plan.lane_network(family)),
                base,
            );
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
            self.rule(Precedence::Lane, Selector::From(lane.private.into()), table);
        }
        // A gateway is accepted only once there is a route to it.
        self.routes.sort_by_key(|route| route.gateway.is_some());
    }

    pub(crate) fn rule(&mut self, precedence: Precedence, selector: Selector, table: u32) {
        // `install` adds the first priority to an offset.
        let priority = match precedence {
            Precedence::AfterMain => AFTER_MAIN,
            offset => offset as u32,
        };
        self.rules.push(Rule {
            priority,
            selector,
            table,
        });
    }

    /// Makes the tables and rules of one `part` of the slot equal to this, changing only what differs.
    pub(crate) fn install(
        mut self,
        plan: AddressPlan,
        part: Part,
        netlink: &mut Netlink,
    ) -> io::Result<()> {
        let (mut routes, mut rules) = (netlink.routes()?, netlink.rules()?);
        for rule in self.rules.iter_mut().filter(|it| it.priority < AFTER_MAIN) {
            rule.priority += first_priority(&rules, rule.family());
        }
        routes.retain(|route| part.has(plan, route.table));
        rules.retain(|rule| part.has(plan, rule.table));

        let mut result = Ok(());
        for route in routes.iter().filter(|route| !self.routes.contains(route)) {
            result = result.and(netlink.delete_route(route).doing("remove a route"));
        }
        for route in self.routes.iter().filter(|route| !routes.contains(route)) {
            match netlink.add_route(route) {
                // The uplink may have changed since we looked, and must not fail the others.
                Err(error) if route.table > plan.interception_tables()[0] => {
                    tracing::warn!("cannot add a route to {}: {error}", route.destination);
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
