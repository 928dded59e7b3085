//! Removing what a stack added to the host, whether it is our own or one that was killed.

use std::collections::BTreeSet;
use std::io;

use super::firewall;
use super::locks::Lock;
use super::routing::Routing;
use super::sysctls::{self, Original};
use crate::addresses::{NAME_PREFIX, SLOTS, slot_of_table};
use crate::netlink::Netlink;
use crate::nft::{self, Chain};
use crate::{AddressPlan, Snapshot};

/// Undoes everything of `slot`, and goes on after a step that fails. Needs the set-up lock.
pub(super) fn remove(slot: u8, record: &[Original], netlink: &mut Netlink) -> io::Result<()> {
    let routing = Routing::default().install(AddressPlan { slot }, netlink);
    let others = record_of(&nft::chains().unwrap_or_default(), |other| other != slot);
    // The table goes last: it holds the record, and keeps the host from routing until then.
    let sysctls = Snapshot::take().and_then(|host| sysctls::restore(record, &others, &host));
    routing
        .and(sysctls)
        .and(nft::apply(&firewall::removal(AddressPlan { slot })))
}

/// Cleans up after stacks that ended without doing so. Needs the set-up lock.
pub(super) fn remove_leftovers(chains: &[Chain], netlink: &mut Netlink) -> io::Result<()> {
    for slot in abandoned_slots(chains, netlink)? {
        tracing::info!("removing the routes and rules that a killed process left");
        remove(slot, &record_of(chains, |owner| owner == slot), netlink)?;
    }
    Ok(())
}

/// The slots that have a table, route or rule but no running stack.
pub(crate) fn abandoned_slots(chains: &[Chain], netlink: &mut Netlink) -> io::Result<Vec<u8>> {
    let mut slots: BTreeSet<u8> = chains.iter().filter_map(owner).collect();
    slots.extend(
        netlink
            .rules()?
            .iter()
            .filter_map(|rule| slot_of_table(rule.table)),
    );
    slots.extend(
        netlink
            .routes()?
            .iter()
            .filter_map(|route| slot_of_table(route.table)),
    );
    Ok(slots
        .into_iter()
        .filter(|&slot| matches!(Lock::slot(slot), Ok(Some(_))))
        .collect())
}

/// The original sysctl values noted by the slots that `wanted` picks.
pub(super) fn record_of(chains: &[Chain], wanted: impl Fn(u8) -> bool) -> Vec<Original> {
    let chains = chains
        .iter()
        .filter(|chain| owner(chain).is_some_and(&wanted));
    chains
        .filter_map(|chain| Original::from_chain_name(&chain.name))
        .collect()
}

pub(super) fn owner(chain: &Chain) -> Option<u8> {
    let slot = chain.table.strip_prefix(NAME_PREFIX)?.parse().ok()?;
    (chain.family == "inet" && slot < SLOTS).then_some(slot)
}
