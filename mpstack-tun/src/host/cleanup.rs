//! Removing what a stack added to the host, whether it is our own or one that was killed.

use std::collections::BTreeSet;
use std::io;

use super::locks::Lock;
use super::routing::{Part, Routing};
use super::sysctls::{self, Original};
use crate::addresses::{NAME_PREFIX, SLOTS, slot_of_table};
use crate::netlink::{Conntrack, Netlink};
use crate::nft::{self, Chain};
use crate::{AddressPlan, Snapshot};

/// Undoes everything of `slot` but its interception, and goes on after a step that fails. Needs the set-up lock.
pub(super) fn remove(slot: u8, record: &[Original], netlink: &mut Netlink) -> io::Result<()> {
    let routing = Routing::default().install(AddressPlan { slot }, Part::Stack, netlink);
    let others = record_of(&nft::chains().unwrap_or_default(), |other| other != slot);
    // The table goes last: it holds the record, and keeps the host from routing until then.
    let sysctls = Snapshot::take().and_then(|host| sysctls::restore(record, &others, &host));
    routing
        .and(sysctls)
        .and(nft::remove(&AddressPlan { slot }.name()))
}

/// Cleans up after stacks that ended without doing so, and returns their slots. Needs the set-up lock.
pub(super) fn remove_leftovers(chains: &[Chain], netlink: &mut Netlink) -> io::Result<Vec<u8>> {
    let slots = abandoned_slots(chains, netlink)?;
    for &slot in &slots {
        tracing::info!("removing the routes and rules that a killed process left");
        remove(slot, &record_of(chains, |owner| owner == slot), netlink)?;
    }
    Ok(slots)
}

/// Ends the translations to the addresses of `slots`, which no stack has any more. Each packet
/// renews its translation, so a peer would send into the void and never draw a reset.
pub(super) fn forget_translations(slots: &[u8]) {
    if slots.is_empty() {
        return;
    }
    let is_dead = |ip| slots.iter().any(|&slot| AddressPlan { slot }.contains(ip));
    let forget = |mut table: Conntrack| table.forget(|entry| entry.ends.into_iter().any(is_dead));
    if let Err(error) = Conntrack::open().and_then(forget) {
        tracing::debug!("cannot remove old conntrack entries: {error}");
    }
}

/// The slots of the other stacks in the namespace, any of which may be killed. One may be dying
/// already: a supervisor that does not wait starts its successor before the slot is free.
#[derive(Debug)]
pub(super) struct Neighbours {
    own: u8,
    slots: BTreeSet<u8>,
}

impl Neighbours {
    pub(super) fn new(own: u8, slots: impl Iterator<Item = u8>) -> Self {
        let slots = slots.filter(|&slot| slot != own).collect();
        Self { own, slots }
    }

    /// Cleans up after those whose devices have gone since the last look, if they have ended.
    pub(super) fn review(&mut self, host: &Snapshot, netlink: &mut Netlink) -> io::Result<()> {
        let has_device = |&slot: &u8| host.link_named(&AddressPlan { slot }.name()).is_some();
        let before = std::mem::replace(self, Self::new(self.own, (0..SLOTS).filter(has_device)));
        let gone = before.slots.difference(&self.slots);
        if gone.filter(|&&slot| Lock::frees_up(slot)).count() > 0 {
            let _setup = Lock::setup()?;
            forget_translations(&remove_leftovers(&nft::chains()?, netlink)?);
        }
        Ok(())
    }
}

/// The slots that have a table, route or rule but no running stack.
pub(crate) fn abandoned_slots(chains: &[Chain], netlink: &mut Netlink) -> io::Result<Vec<u8>> {
    let stack_of =
        |table| slot_of_table(table).filter(|&slot| Part::Stack.has(AddressPlan { slot }, table));
    let mut slots: BTreeSet<u8> = chains.iter().filter_map(owner).collect();
    slots.extend(
        netlink
            .rules()?
            .iter()
            .filter_map(|rule| stack_of(rule.table)),
    );
    slots.extend(
        netlink
            .routes()?
            .iter()
            .filter_map(|route| stack_of(route.table)),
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
