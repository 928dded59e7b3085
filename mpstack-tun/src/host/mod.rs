//! Everything that a stack changes on its host.
//!
//! [`Host`] holds what is wanted, and [`Host::update`] brings the kernel into line with it. The
//! same step serves at the start, after a link changes and after somebody flushes our rules.

mod cleanup;
mod firewall;
mod locks;
mod obstacles;
mod ports;
mod routing;
pub(crate) mod sysctls;

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::net::IpAddr;

use crate::addresses::{Family, MAX_MTU, SLOTS};
use crate::error::Context;
use crate::intercept::{Interception, remove_dead};
use crate::netlink::Netlink;
use crate::{AddressPlan, Finding, Lane, Queue, Snapshot, nft, procfs};
use cleanup::Neighbours;
pub(crate) use cleanup::abandoned_slots;
use locks::Lock;
use obstacles::Obstacles;
use ports::Exposure;
pub(crate) use routing::{Part, Precedence, Routing};
use sysctls::{Original, Setting};

/// Packets that may wait for the stack. The default of 500 overflows within one window.
pub(crate) const DEVICE_QUEUE_LENGTH: u32 = 10_000;

/// A stack's device, routes, rules, sysctls and firewall table. Dropping it removes them.
///
/// Several can share a network namespace. Its methods block for some milliseconds, and must run
/// in the namespace in which it was made.
#[derive(Debug)]
pub struct Host {
    plan: AddressPlan,
    /// `None` once the host is restored.
    slot_lock: Option<Lock>,
    neighbours: Neighbours,
    netlink: Netlink,
    /// The families that the device carries, once there is one.
    device: Option<&'static [Family]>,
    lanes: Vec<Lane>,
    /// The links that have had a lane. It outlasts a flap, so that the table need not change.
    uplinks: BTreeSet<u32>,
    exposures: Vec<Exposure>,
    interception: Option<Interception>,
    /// The sysctls that we have looked at, and the original values of those to restore.
    examined: HashSet<Setting>,
    record: Vec<Original>,
    table: nft::Installed,
    /// The log group of the gate, once that is open.
    gate: Option<u16>,
    obstacles: Obstacles,
}

impl Host {
    /// Takes a free slot, after removing whatever killed stacks have left behind.
    pub fn claim() -> io::Result<Self> {
        let _setup = Lock::setup()?;
        let mut netlink = Netlink::open()?;
        let chains = nft::chains()?;
        let mut removed = cleanup::remove_leftovers(&chains, &mut netlink)?;
        let snapshot = Snapshot::take()?;
        for slot in 0..SLOTS {
            let plan = AddressPlan { slot };
            let is_ours = |ip| plan.contains(ip);
            if snapshot.link_named(&plan.name()).is_some() || snapshot.addresses().any(is_ours) {
                continue;
            }
            let Some(lock) = Lock::slot(slot)? else {
                continue;
            };
            // Translations into our own slot stay: they bring us the packets to answer with resets.
            removed.retain(|&old| old != slot);
            cleanup::forget_translations(&removed);
            let owners = chains.iter().filter_map(cleanup::owner);
            return Ok(Self {
                plan,
                slot_lock: Some(lock),
                neighbours: Neighbours::new(slot, owners.filter(|old| !removed.contains(old))),
                netlink,
                device: None,
                lanes: Vec::new(),
                uplinks: BTreeSet::new(),
                exposures: Vec::new(),
                interception: None,
                examined: HashSet::new(),
                record: Vec::new(),
                table: nft::Installed::default(),
                gate: None,
                obstacles: Obstacles::default(),
            });
        }
        let message = format!("{SLOTS} stacks already run in this network namespace; stop one");
        Err(io::Error::new(io::ErrorKind::QuotaExceeded, message))
    }

    /// The private addresses of this slot.
    pub fn plan(&self) -> AddressPlan {
        self.plan
    }

    /// Creates the TUN device with `queues` queues, and with offloads if the kernel grants them.
    pub fn open_device(&mut self, offloads: bool, queues: usize) -> io::Result<Vec<Queue>> {
        let name = self.plan.name();
        let queues = Queue::open_all(&name, offloads, queues)?;
        let ipv6 = enable_ipv6(&name);
        self.set_up_device(false)?;
        if let Some(device) = Snapshot::take()?.link_named(&name) {
            // The device has a queue of its own. If this fails, the qdisc only costs some time.
            self.netlink.remove_qdisc(device.index).ok();
        }
        self.device = Some(if ipv6 { &Family::BOTH } else { &[Family::V4] });
        self.obstacles.read_firewall();
        Ok(queues)
    }

    fn set_up_device(&mut self, is_up: bool) -> io::Result<()> {
        let name = self.plan.name();
        enable_forwarding(&name)?;
        procfs::write(&procfs::path(Family::V4, &name, "route_localnet"), 1)?;
        if !is_up {
            let up = self
                .netlink
                .bring_up(&name, MAX_MTU.into(), DEVICE_QUEUE_LENGTH);
            up.doing("bring the TUN device up")?;
        }
        Ok(())
    }

    /// Routes `lanes`, and repairs whatever else no longer fits the host as `snapshot` shows it.
    pub fn update(&mut self, snapshot: &Snapshot, lanes: &[Lane]) -> io::Result<()> {
        self.lanes = lanes.to_vec();
        self.uplinks
            .retain(|&index| snapshot.links.iter().any(|link| link.index == index));
        self.uplinks.extend(lanes.iter().map(|lane| lane.link));
        let installed = self.install(snapshot);
        if let Err(error) = self.neighbours.review(snapshot, &mut self.netlink) {
            tracing::warn!("cannot clean up after a killed process: {error}");
        }
        installed
    }

    /// Whether somebody has deleted a device, which cannot be repaired.
    pub fn lost_device(&self, snapshot: &Snapshot) -> bool {
        let is_gone = |name: String| snapshot.link_named(&name).is_none();
        (self.device.is_some() && is_gone(self.plan.name()))
            || (self.interception.is_some() && is_gone(self.plan.interception_name()))
    }

    /// Puts our firewall tables back if somebody has changed them, and returns whether they had.
    pub fn repair_firewall(&mut self) -> io::Result<bool> {
        let Some(interception) = &mut self.interception else {
            return self.table.repair();
        };
        let was_changed = interception.table.repair()? | self.table.repair()?;
        // A saved ruleset may hold the table of a run that had another slot.
        remove_dead().map(|()| was_changed)
    }

    /// Reads the other tables' rules again, for the next [`update`](Self::update) to judge.
    pub fn review_firewall(&mut self) {
        if self.device.is_some() || self.interception.is_some() {
            self.obstacles.read_firewall();
        }
    }

    /// What on this host stood in the way of `lane` at the last [`update`](Self::update).
    pub fn obstacle(&self, lane: &Lane) -> Option<&Finding> {
        self.obstacles.of(lane)
    }

    /// Leaves the host as it was found. Dropping does the same, but can only log a failure.
    pub fn restore(&mut self) -> io::Result<()> {
        let Some(_slot) = self.slot_lock.take() else {
            return Ok(());
        };
        self.exposures.clear();
        let _setup = Lock::setup().inspect_err(|error| tracing::warn!("{error}"));
        // A stack that was killed meanwhile must not count as still needing a sysctl.
        let leftovers =
            nft::chains().and_then(|c| cleanup::remove_leftovers(&c, &mut self.netlink));
        let removed = cleanup::remove(self.plan.slot, &self.record, &mut self.netlink);
        let interception = self.interception.take();
        let closed = interception.map_or(Ok(()), |it| it.close(&mut self.netlink));
        let others = leftovers.as_deref().unwrap_or_default();
        cleanup::forget_translations(&[others, &[self.plan.slot]].concat());
        removed.and(closed).and(leftovers.map(drop))
    }

    fn install(&mut self, snapshot: &Snapshot) -> io::Result<()> {
        if self.slot_lock.is_none() {
            return Err(io::Error::other("the host has already been restored"));
        }
        let needed = self.needed_settings(snapshot);
        let _setup = self.record_originals(&needed, snapshot)?;
        // The tables come first: they hold the record, and keep the host from becoming a router.
        let (unforwarded, mut found) = (firewall::unforwarded(self, snapshot), Vec::new());
        if let Some(interception) = &mut self.interception {
            let (firewall, netlink) = (&self.obstacles.firewall, &mut self.netlink);
            let findings = interception.install(snapshot, firewall, &unforwarded, netlink)?;
            found.extend(findings.into_iter().map(|finding| (None, finding)));
        }
        self.table.update(firewall::table(self, snapshot))?;
        for setting in needed {
            if self
                .record
                .iter()
                .any(|original| original.setting == setting)
            {
                setting.apply(snapshot)?;
            }
        }
        let mut routing = Routing::default();
        let name = self.plan.name();
        let device = snapshot.link_named(&name);
        if let Some(families) = self.device {
            let deleted = || {
                io::Error::new(
                    io::ErrorKind::NotFound,
                    format!("the device {name} was deleted"),
                )
            };
            let device = device.ok_or_else(deleted)?;
            self.set_up_device(device.up)?;
            routing.add_stack(self.plan, device.index, families, &self.lanes);
        }
        routing.install(self.plan, Part::Stack, &mut self.netlink)?;

        if let Some(device) = device {
            let netlink = &mut self.netlink;
            found.extend(
                self.obstacles
                    .to_lanes(&self.lanes, device, snapshot, netlink),
            );
            found.extend(self.obstacles.to_listeners(
                &self.reachable_addresses(),
                device,
                snapshot,
            ));
        }
        self.obstacles.note(found);
        Ok(())
    }

    /// The private addresses of the listeners that other hosts can reach.
    fn reachable_addresses(&self) -> Vec<IpAddr> {
        let reachable = self
            .exposures
            .iter()
            .filter(|e| !e.public.ip().is_loopback());
        reachable.flat_map(|e| self.private_addresses(e)).collect()
    }

    /// Forwarding is needed on each uplink, and wherever a listener's clients or intercepted flows
    /// may come from.
    fn needed_settings(&self, snapshot: &Snapshot) -> Vec<Setting> {
        let mut links: Vec<_> = self
            .lanes
            .iter()
            .map(|lane| (lane.family(), lane.link))
            .collect();
        let families: HashSet<_> = self
            .reachable_addresses()
            .into_iter()
            .map(Family::of)
            .collect();
        for link in snapshot.outer_links() {
            let mut inputs = self.interception.iter().flat_map(|it| it.inputs(snapshot));
            let is_input = inputs.any(|input| input.index == link.index);
            let addressed = link
                .addresses
                .iter()
                .map(|address| Family::of(address.addr()));
            links.extend(
                addressed
                    .filter(|f| is_input || families.contains(f))
                    .map(|f| (f, link.index)),
            );
        }
        let settings = |(family, link)| Setting::to_forward(family, link, snapshot);
        links.into_iter().flat_map(settings).collect()
    }

    /// Notes the values of settings that we meet for the first time. Returns the set-up lock if
    /// there were any, to be held until they are applied.
    fn record_originals(
        &mut self,
        needed: &[Setting],
        host: &Snapshot,
    ) -> io::Result<Option<Lock>> {
        let exists = |s: &Setting| s.link == 0 || host.links.iter().any(|l| l.index == s.link);
        self.examined.retain(exists);
        self.record.retain(|original| exists(&original.setting));
        for setting in needed {
            let is_recorded = self.record.iter().any(|was| was.setting == *setting);
            if !is_recorded && setting.has_lapsed(host) {
                self.examined.remove(setting);
            }
        }
        if needed.iter().all(|setting| self.examined.contains(setting)) {
            return Ok(None);
        }
        let lock = Lock::setup()?;
        let others = cleanup::record_of(&nft::chains()?, |slot| slot != self.plan.slot);
        for &setting in needed {
            if self.examined.insert(setting) {
                let shared = others
                    .iter()
                    .find(|other| other.setting == setting)
                    .copied();
                let value = setting
                    .read(host)
                    .filter(|&value| setting.is_worth_noting(value));
                self.record
                    .extend(shared.or(value.map(|value| Original { setting, value })));
            }
        }
        Ok(Some(lock))
    }
}

/// For our own devices, whose settings vanish with them and need no record. Turning `ip_forward` off
/// clears them on every interface, so each update sets them again.
pub(crate) fn enable_forwarding(device: &str) -> io::Result<()> {
    procfs::write(&procfs::path(Family::V4, device, "forwarding"), 1)?;
    let forced = procfs::path(Family::V6, device, "force_forwarding");
    procfs::read(&forced).map_or(Ok(()), |_| procfs::write(&forced, 1))
}

/// Returns whether the kernel has IPv6. Without a link-local address the device solicits no routers.
pub(crate) fn enable_ipv6(device: &str) -> bool {
    let set = |setting, value| procfs::write(&procfs::path(Family::V6, device, setting), value);
    set("addr_gen_mode", 1)
        .and_then(|()| set("disable_ipv6", 0))
        .is_ok()
}

impl Drop for Host {
    fn drop(&mut self) {
        if let Err(error) = self.restore() {
            tracing::error!("{error}; the next start will remove what is left");
        }
    }
}
