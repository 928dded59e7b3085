//! Leading other programs' flows to a device, after the host's own rules have had their say.
//!
//! An interception has a device, a firewall table and routing tables of its own, apart from its
//! stack's. So they can outlive a killed process, and block what it took until a successor's stand.

mod batch;
mod classifier;
mod handover;
mod marks;
mod routes;
mod rules;
mod script;
mod witness;

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use socket2::Socket;

pub use classifier::Classifier;
pub use handover::{Handover, Tracker};
pub use rules::{InterceptRules, Verdict};

use crate::addresses::{Family, OWN_SOCKET_MARK, SLOTS};
use crate::error::Context;
use crate::forwarding::Ruleset;
use crate::host::{DEVICE_QUEUE_LENGTH, Part, Routing, enable_forwarding, enable_ipv6};
use crate::netlink::{Conntrack, Entry, Link, Netlink, PacketLog};
use crate::{AddressPlan, Finding, Host, Queue, Snapshot, flow, nft, procfs};
use script::Script;
pub use witness::Witness;

/// What an interceptor reads and writes.
#[derive(Debug)]
pub struct Intake {
    /// The packets of flows that have been answered, and all of this host's.
    pub device: Queue,
    /// The others: TCP, and apart from it datagrams, whose floods then cost no SYN.
    pub handovers: [Handover; 2],
    /// To be told of each packet for the device.
    pub tracker: Tracker,
    /// For the device: each draws a segment from a connection of a dead process, and so its reset.
    pub probes: Vec<Vec<u8>>,
    /// The state that it shares with the host.
    pub standing: Arc<Standing>,
}

/// What an interceptor and its host tell each other without waiting.
#[derive(Debug, Default)]
pub struct Standing {
    /// What the firewall has seen.
    pub witness: Witness,
    classifier: Mutex<Arc<Classifier>>,
    outlasts_stack: AtomicBool,
}

impl Standing {
    /// The rules in force.
    pub fn classifier(&self) -> Arc<Classifier> {
        let current = self.classifier.lock();
        current.unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Whether rules that [fail closed](InterceptRules::fail_closed) stay when the host is restored.
    /// At first they do only if they have replaced such rules.
    pub fn outlast_stack(&self, outlasts: bool) {
        self.outlasts_stack.store(outlasts, Relaxed);
    }
}

#[derive(Debug)]
pub(crate) struct Interception {
    pub rules: InterceptRules,
    plan: AddressPlan,
    log_groups: [u16; 2],
    standing: Arc<Standing>,
    /// The links whose packets can be routed to the device. One stays when it is no LAN any more,
    /// so that its flows can end in their own time.
    inputs: BTreeSet<u32>,
    adopted: Vec<AddressPlan>,
    pub table: nft::Installed,
}

impl Interception {
    /// Creates the device. Nothing is led to it yet.
    pub(crate) fn open(
        plan: AddressPlan,
        rules: InterceptRules,
        offloads: bool,
        netlink: &mut Netlink,
    ) -> io::Result<(Self, Intake)> {
        let host = Snapshot::take()?;
        rules.check(&InterceptRules::new(), &host)?;
        let dead = left_behind(&host, netlink)?;
        let modules = "use nfnetlink_log and nf_conntrack_netlink";
        let tracker = Tracker::open(plan).doing(modules)?;
        let logs = [PacketLog::open().doing(modules)?, PacketLog::open()?];

        let name = plan.interception_name();
        let device = Queue::open_all(&name, offloads, 1)?.remove(0);
        // Answers come from anywhere, and may be for a service on loopback.
        for (setting, value) in [
            ("rp_filter", 2),
            ("src_valid_mark", 1),
            ("route_localnet", 1),
        ] {
            procfs::write(&procfs::path(Family::V4, &name, setting), value)?;
        }
        enable_ipv6(&name);
        let up = netlink.bring_up(&name, u16::MAX.into(), DEVICE_QUEUE_LENGTH);
        up.doing("bring the intercepting device up")?;
        if let Some(link) = Snapshot::take()?.link_named(&name) {
            // Even loose filtering refuses what arrives on a device without an address.
            let added = netlink.add_host_address(link.index, plan.address(Family::V4, 0));
            added.doing("give the intercepting device an address")?;
            netlink.remove_qdisc(link.index).ok();
        }

        let standing = Arc::new(Standing::default());
        standing.outlast_stack(!dead.is_empty());
        let interception = Self {
            rules,
            plan,
            log_groups: [logs[0].group, logs[1].group],
            standing: standing.clone(),
            inputs: BTreeSet::new(),
            adopted: Vec::new(),
            table: nft::Installed::default(),
        };
        let intake = Intake {
            device,
            handovers: logs.map(|log| Handover::new(log, tracker.clone(), standing.clone())),
            probes: probes(&dead)?,
            tracker,
            standing,
        };
        Ok((interception, intake))
    }

    /// The links that must forward for it.
    pub(crate) fn inputs<'a>(&'a self, host: &'a Snapshot) -> impl Iterator<Item = &'a Link> {
        let has_visitors = !self.rules.visited_ports.is_empty();
        host.outer_links().filter(move |link| {
            self.inputs.contains(&link.index)
                || self.rules.lans(host).any(|lan| lan.index == link.index)
                || (has_visitors && !link.addresses.is_empty())
        })
    }

    /// Brings the kernel into line, and returns what `firewall` has against it. `unforwarded` are
    /// tests for what the host must not forward, which we apply to the LANs in its place.
    pub(crate) fn install(
        &mut self,
        host: &Snapshot,
        firewall: &Ruleset,
        unforwarded: &[String],
        netlink: &mut Netlink,
    ) -> io::Result<Vec<Finding>> {
        let name = self.plan.interception_name();
        let device = host.link_named(&name).ok_or_else(|| {
            let message = format!("the device {name} was deleted");
            io::Error::new(io::ErrorKind::NotFound, message)
        })?;
        enable_forwarding(&name)?;
        if !device.up {
            netlink.bring_up(&name, u16::MAX.into(), DEVICE_QUEUE_LENGTH)?;
        }
        self.inputs = self.inputs(host).map(|link| link.index).collect();
        let mut dead = left_behind(host, netlink)?;
        dead.retain(|&plan| plan != self.plan);
        self.adopted.retain(|old| {
            !dead.contains(old) && host.link_named(&old.interception_name()).is_none()
        });
        self.adopted.extend(&dead);

        let mut classifier = Classifier::new(&self.rules, host);
        let mut findings = Vec::new();
        let mut is_workable = |lan: &&Link| {
            let obstacles = firewall.obstacles_to_taken_flows(lan, &name);
            let obstacle = obstacles.first().cloned();
            findings.extend(obstacles);
            findings.extend(firewall.obstacle_to_lan(lan, host));
            classifier.obstacle = classifier.obstacle.take().or(obstacle.clone());
            obstacle.is_none() || self.rules.fails_closed
        };
        let lans: Vec<_> = self.rules.lans(host).filter(&mut is_workable).collect();
        let one_armed = lans.iter().filter(|lan| host.has_default_route(lan));
        let uplinks = self.rules.uplinks(host);

        let inputs = self
            .inputs(host)
            .chain(host.links.iter().filter(|it| it.loopback));
        let ports = &self.rules.visited_ports;
        routes::routing(self.plan, device, inputs, &uplinks, ports, host).install(
            self.plan,
            Part::Interception,
            netlink,
        )?;
        let classifier = Arc::new(classifier);
        let all = nft::indices(self.rules.lans(host));
        let guards = (all.iter())
            .flat_map(|all| unforwarded.iter().map(move |it| format!("iif {all} {it}")));
        let script = Script {
            plan: self.plan,
            classifier: &classifier,
            lans: &lans,
            one_armed: &one_armed.copied().collect::<Vec<_>>(),
            uplinks: &uplinks,
            log_groups: self.log_groups,
            adopted: &self.adopted,
            unforwarded: &guards.collect::<Vec<_>>(),
        };
        self.table.update(script.table())?;
        *(self.standing.classifier.lock()).unwrap_or_else(PoisonError::into_inner) = classifier;
        dead.into_iter()
            .try_for_each(|plan| remove(plan, netlink))?;
        Ok(findings)
    }

    /// Undoes it, unless its block is to stay.
    pub(crate) fn close(mut self, netlink: &mut Netlink) -> io::Result<()> {
        if self.rules.fails_closed && self.standing.outlasts_stack.load(Relaxed) {
            return Ok(());
        }
        let removed = remove(self.plan, netlink);
        self.adopted.push(self.plan);
        removed.and(forget_flows(&self.adopted))
    }
}

/// Keeps interceptions from taking a kernel socket's packets, and ties it to `interface` if one is
/// named.
pub fn exempt(socket: &Socket, interface: Option<&str>) -> io::Result<()> {
    // This fails without privilege, but then we cannot intercept either.
    socket.set_mark(OWN_SOCKET_MARK).ok();
    interface.map_or(Ok(()), |name| socket.bind_device(Some(name.as_bytes())))
}

/// Removes the blocks that processes have left when they ended, and whatever else those left.
pub fn lift_blocks() -> io::Result<()> {
    // Forwarding may be on for their sake, and then their interceptions keep the host from routing.
    if !left_behind(&Snapshot::take()?, &mut Netlink::open()?)?.is_empty() {
        Host::claim()?.restore()?;
    }
    remove_dead()
}

/// Removes the interceptions of processes that have ended.
pub(crate) fn remove_dead() -> io::Result<()> {
    let mut netlink = Netlink::open()?;
    let host = Snapshot::take()?;
    let mut dead = left_behind(&host, &mut netlink)?;
    // A saved ruleset brings a table back without its routing rules.
    let chains = nft::chains().unwrap_or_default();
    let has_table = |plan: &AddressPlan| chains.iter().any(|c| c.table == plan.interception_name());
    dead.extend(without_device(&host).filter(has_table));
    dead.iter()
        .try_for_each(|&plan| remove(plan, &mut netlink))?;
    forget_flows(&dead)
}

fn without_device(host: &Snapshot) -> impl Iterator<Item = AddressPlan> {
    let all = (0..SLOTS).map(|slot| AddressPlan { slot });
    all.filter(|plan| host.link_named(&plan.interception_name()).is_none())
}

/// The slots that have an interception's routing rules, but not its device.
pub(crate) fn left_behind(host: &Snapshot, netlink: &mut Netlink) -> io::Result<Vec<AddressPlan>> {
    let rules = netlink.rules()?;
    let has_rules = |&plan: &AddressPlan| {
        let mut tables = rules.iter().map(|rule| rule.table);
        tables.any(|table| Part::Interception.has(plan, table))
    };
    let suspects: Vec<_> = without_device(host).filter(has_rules).collect();
    if suspects.is_empty() {
        return Ok(suspects);
    }
    // One may have started since `host` was read.
    let now = Snapshot::take()?;
    Ok(without_device(&now)
        .filter(|it| suspects.contains(it))
        .collect())
}

fn remove(plan: AddressPlan, netlink: &mut Netlink) -> io::Result<()> {
    let table = nft::remove(&plan.interception_name());
    table.and(Routing::default().install(plan, Part::Interception, netlink))
}

/// Their entries would send them along the ordinary route untranslated, for as long as they send.
fn forget_flows(plans: &[AddressPlan]) -> io::Result<()> {
    if plans.is_empty() {
        return Ok(());
    }
    Conntrack::open()?.forget(|entry| was_taken(entry, plans))
}

/// Whoever only waits for data would never learn that its connection has died.
fn probes(dead: &[AddressPlan]) -> io::Result<Vec<Vec<u8>>> {
    if dead.is_empty() {
        return Ok(Vec::new());
    }
    let entries = Conntrack::open()?.list(|entry| was_taken(entry, dead))?;
    let probe = |entry: Entry| flow::probe(entry.connection?);
    Ok(entries.into_iter().filter_map(probe).collect())
}

fn was_taken(entry: &Entry, plans: &[AddressPlan]) -> bool {
    let has_label = |&plan: &AddressPlan| entry.labels >> marks::label(plan) & 1 == 1;
    plans.iter().any(has_label)
}
