//! Routing UDP and ping to a [`Tap`], by a mark that the firewall sets.

use std::io;

use super::rules::{InterceptRules, Origin, Verdict, indices};
use crate::addresses::{Family, NAME_PREFIX};
use crate::error::Context;
use crate::netlink::{Link, Netlink};
use crate::snapshot::SAFE_MTU;
use crate::{AddressPlan, Queue, Snapshot, Tap, procfs};

/// The base-2 logarithm of the most captures that a stack can have.
const NUMBER_BITS: u8 = 3;
/// Clear of the bits that mwan3 and Kubernetes use.
const FIRST_MARK: u32 = 0x6d71_0000;
/// The tables between the device's and the first lane's are free.
const FIRST_TABLE_OFFSET: u32 = 1;
/// Packets that may wait to be read: 20 ms at a gigabit.
const QUEUE_LENGTH: u32 = 2000;

#[derive(Debug)]
pub(super) struct Capture {
    pub rules: InterceptRules,
    pub number: u8,
    plan: AddressPlan,
}

impl Capture {
    /// Creates the device, under a number that none of `others` has.
    pub(super) fn open(
        plan: AddressPlan,
        rules: InterceptRules,
        others: &[Self],
        netlink: &mut Netlink,
    ) -> io::Result<(Self, Tap)> {
        let host = Snapshot::take()?;
        rules.check(&InterceptRules::new(), &host)?;
        let mut numbers = 0..1 << NUMBER_BITS;
        let number = numbers.find(|&number| others.iter().all(|other| other.number != number));
        let number = number
            .ok_or(io::ErrorKind::QuotaExceeded)
            .map_err(io::Error::from)
            .doing("capture once more")?;
        let mtu = rules.links(&host).map(|link| link.mtu.max(SAFE_MTU)).min();
        let capture = Self {
            rules,
            number,
            plan,
        };

        let name = capture.device();
        let queue = Queue::open_all(&name, false, 1)?.remove(0);
        // Answers come from anywhere. Even loose filtering refuses them on a device without an address.
        procfs::write(&procfs::path(Family::V4, &name, "rp_filter"), 2)?;
        super::enable_ipv6(&name);
        let up = netlink.bring_up(&name, u16::MAX.into(), QUEUE_LENGTH);
        up.doing("bring the capturing device up")?;
        if let Some(device) = Snapshot::take()?.link_named(&name) {
            let added = netlink.add_host_address(device.index, plan.address(Family::V4, 0));
            added.doing("give the capturing device an address")?;
            netlink.remove_qdisc(device.index).ok();
        }
        let mtu = mtu.unwrap_or(u16::MAX.into()) as usize;
        Ok((capture, Tap::new(queue, number, mtu)))
    }

    pub(super) fn device(&self) -> String {
        format!("{}c{}", self.plan.name(), self.number)
    }

    pub(super) fn mark(&self) -> u32 {
        FIRST_MARK | u32::from(self.plan.slot << NUMBER_BITS | self.number)
    }

    pub(super) fn table(&self) -> u32 {
        self.plan.tables().start + FIRST_TABLE_OFFSET + u32::from(self.number)
    }

    /// Its sets and chains, in nft's language, for the interfaces that `may_pass` the firewall.
    pub(super) fn script(&self, host: &Snapshot, may_pass: impl Fn(&Link) -> bool) -> String {
        let links = indices(self.rules.links(host).filter(|link| may_pass(link)));
        let lan = links.map(|links| self.for_lan(&links, host));
        let own = self
            .rules
            .takes_own_traffic()
            .then(|| self.for_this_host(host));
        lan.into_iter().chain(own).collect()
    }

    /// A LAN's datagrams go untracked, so that a flood cannot fill conntrack's table, and so that
    /// they are translated as usual once they are left alone. Conntrack then cannot tell which of
    /// them answer a flow from outside, as through a forwarded port, so sets remember those.
    fn for_lan(&self, links: &str, host: &Snapshot) -> String {
        let (number, device, mark) = (self.number, self.device(), self.mark());
        let (mut sets, mut noting, mut sparing) = (String::new(), String::new(), String::new());
        for (ip, kind) in [("ip", "ipv4_addr"), ("ip6", "ipv6_addr")] {
            let set = format!("inbound_{ip}_{number}");
            let end = format!("{kind} . inet_service");
            sets += &format!(
                "set {set} {{ type {end} . {end}; flags dynamic, timeout; timeout 3m; size 65535; }}\n"
            );
            noting +=
                &format!("update @{set} {{ {ip} daddr . udp dport . {ip} saddr . udp sport }}\n");
            sparing += &format!("{ip} saddr . udp sport . {ip} daddr . udp dport @{set} return\n");
        }
        let rules = self
            .rules
            .script(Origin::Lan, host, |verdict| match verdict {
                Verdict::Refuse => "reject".to_owned(),
                _ => format!("goto take_{number}"),
            });
        let entry = entry(&format!("judge_{number}"));
        // The device vanishes with a killed process, and its packets must then be tracked again.
        format!(
            "{sets}\
            chain take_{number} {{\nmeta mark set {mark} fib daddr . mark oifname \"{device}\" notrack\n}}\n\
            chain judge_{number} {{\n{sparing}{rules}\n}}\n\
            chain capture_{number} {{\ntype filter hook prerouting priority -300;\n\
                iifname \"{device}\" fib daddr type != local notrack\n\
                iif != {links} return\n{entry}\n}}\n\
            chain note_{number} {{\n{noting}}}\n\
            chain inbound_{number} {{\ntype filter hook postrouting priority 200;\n\
                oif {links} iifname != \"{NAME_PREFIX}*\" meta l4proto udp ct direction original goto note_{number}\n}}\n"
        )
    }

    /// These stay tracked, so that the host's own firewall lets their answers in.
    fn for_this_host(&self, host: &Snapshot) -> String {
        let (number, mark) = (self.number, self.mark());
        let rules = self
            .rules
            .script(Origin::ThisHost, host, |verdict| match verdict {
                Verdict::Refuse => "reject".to_owned(),
                _ => format!("meta mark set {mark} accept"),
            });
        let entry = entry(&format!("judge_own_{number}"));
        // DHCP renews a lease with a server that need not be on the link.
        format!(
            "chain judge_own_{number} {{\nudp dport {{ 67, 547 }} return\n{rules}\n}}\n\
            chain capture_own_{number} {{\ntype route hook output priority -90;\n\
                ct direction reply return\n{entry}\n}}\n"
        )
    }
}

fn entry(chain: &str) -> String {
    let kinds = [
        "meta l4proto udp",
        "icmp type echo-request",
        "icmpv6 type echo-request",
    ];
    kinds.map(|kind| format!("{kind} goto {chain}")).join("\n")
}
