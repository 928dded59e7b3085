//! Turning forwarding on where the stack needs it, and back off.
//!
//! The original values are kept in the names of empty chains in our firewall table. There they
//! outlive a killed process, vanish with the namespace, and are seen by other stacks: the last one
//! that needs a setting puts it back.

use std::io;

use crate::Snapshot;
use crate::addresses::Family;
use crate::procfs::{path, read, write};

/// The kinds of setting, in the order in which they are restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Kind {
    /// Never changed, only noted: if it comes on later, the administrator wants a router.
    Ipv4Global,
    Ipv4Forwarding,
    /// Noted like `Ipv4Global`.
    Ipv6Global,
    /// Per interface, since Linux 6.17.
    Ipv6ForceForwarding,
    /// The global switch, on older kernels.
    Ipv6AllForwarding,
    /// Noted because the global switch overwrites it.
    Ipv6Forwarding,
    /// Routers ignore router advertisements unless this is 2.
    Ipv6AcceptRa,
}

const KINDS: [(Kind, &str); 7] = [
    (Kind::Ipv4Global, "ipv4router"),
    (Kind::Ipv4Forwarding, "ipv4forwarding"),
    (Kind::Ipv6Global, "ipv6router"),
    (Kind::Ipv6ForceForwarding, "ipv6forceforwarding"),
    (Kind::Ipv6AllForwarding, "ipv6allforwarding"),
    (Kind::Ipv6Forwarding, "ipv6forwarding"),
    (Kind::Ipv6AcceptRa, "ipv6acceptra"),
];

/// One sysctl. Its link is an index, which survives renaming; 0 stands for `all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Setting {
    pub kind: Kind,
    pub link: u32,
}

/// A setting as it was before any stack touched it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Original {
    pub(super) setting: Setting,
    pub(super) value: u32,
}

impl Setting {
    /// The settings that make the kernel forward what arrives on `link`, in the order to apply.
    pub(super) fn to_forward(family: Family, link: u32, host: &Snapshot) -> Vec<Self> {
        let of = |kind, link| Self { kind, link };
        let forced = of(Kind::Ipv6ForceForwarding, link);
        let global = of(Kind::Ipv6Global, 0);
        match family {
            Family::V4 => vec![of(Kind::Ipv4Global, 0), of(Kind::Ipv4Forwarding, link)],
            Family::V6 if forced.read(host).is_none() => Self::to_forward_all_ipv6(host),
            // A router forwards already, and must go on forwarding for everybody.
            Family::V6 if global.read(host) == Some(1) => Vec::new(),
            Family::V6 => vec![global, forced],
        }
    }

    fn to_forward_all_ipv6(host: &Snapshot) -> Vec<Self> {
        let kinds = [Kind::Ipv6Forwarding, Kind::Ipv6AcceptRa];
        let per_link = host.links.iter().flat_map(|l| {
            kinds.map(|kind| Self {
                kind,
                link: l.index,
            })
        });
        per_link
            .chain([Self {
                kind: Kind::Ipv6AllForwarding,
                link: 0,
            }])
            .collect()
    }

    fn path(self, host: &Snapshot) -> Option<String> {
        let link = match self.link {
            0 => "all",
            index => &host.links.iter().find(|link| link.index == index)?.name,
        };
        let (family, name) = match self.kind {
            Kind::Ipv4Global | Kind::Ipv4Forwarding => (Family::V4, "forwarding"),
            Kind::Ipv6ForceForwarding => (Family::V6, "force_forwarding"),
            Kind::Ipv6AcceptRa => (Family::V6, "accept_ra"),
            _ => (Family::V6, "forwarding"),
        };
        Some(path(family, link, name))
    }

    pub(super) fn read(self, host: &Snapshot) -> Option<u32> {
        read(&self.path(host)?)
    }

    /// Whether a setting that now has `value` belongs in the record.
    pub(super) fn is_worth_noting(self, value: u32) -> bool {
        match self.kind {
            Kind::Ipv6Forwarding => value != 0,
            Kind::Ipv6AcceptRa => value == 1,
            _ => value == 0,
        }
    }

    /// Whether a setting that we found as we need it has been turned off since.
    pub(super) fn has_lapsed(self, host: &Snapshot) -> bool {
        // That kind is overwritten by our own change of the global switch.
        self.kind != Kind::Ipv6Forwarding
            && self
                .read(host)
                .is_some_and(|value| self.is_worth_noting(value))
    }

    /// Gives the setting the value that forwarding needs.
    pub(super) fn apply(self, host: &Snapshot) -> io::Result<()> {
        match self.kind {
            Kind::Ipv4Global | Kind::Ipv6Global | Kind::Ipv6Forwarding => Ok(()),
            Kind::Ipv6AcceptRa => self.write(host, 2),
            _ => self.write(host, 1),
        }
    }

    fn write(self, host: &Snapshot, value: u32) -> io::Result<()> {
        match self.path(host).map(|path| write(&path, value)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
            // Also when the link has gone.
            _ => Ok(()),
        }
    }
}

impl Original {
    pub(super) fn chain_name(self) -> String {
        let (_, kind) = KINDS[self.setting.kind as usize];
        format!("was_{kind}_{}_{}", self.setting.link, self.value)
    }

    pub(crate) fn from_chain_name(name: &str) -> Option<Self> {
        let ["was", kind, link, value] = name.split('_').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (kind, _) = KINDS.into_iter().find(|(_, name)| *name == kind)?;
        Some(Self {
            setting: Setting {
                kind,
                link: link.parse().ok()?,
            },
            value: value.parse().ok()?,
        })
    }
}

/// Whether somebody else has turned forwarding on for the whole host since `record` was made.
pub(super) fn became_router(record: &[Original], family: Family, host: &Snapshot) -> bool {
    let kind = if family == Family::V4 {
        Kind::Ipv4Global
    } else {
        Kind::Ipv6Global
    };
    record
        .iter()
        .any(|was| was.setting.kind == kind && was.setting.read(host) == Some(1))
}

/// Puts back what `record` lists, except the settings that other stacks still need.
pub(super) fn restore(record: &[Original], others: &[Original], host: &Snapshot) -> io::Result<()> {
    let mut record = record.to_vec();
    record.sort();
    let router = became_router(&record, Family::V4, host);
    let mut result = Ok(());
    for Original { setting, value } in record {
        let keep = match setting.kind {
            Kind::Ipv4Global | Kind::Ipv6Global => true,
            Kind::Ipv4Forwarding if router => true,
            _ => others.iter().any(|other| other.setting == setting),
        };
        if !keep {
            result = result.and(setting.write(host, value));
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::Link;

    #[test]
    fn every_kind_survives_its_chain_name() {
        for (kind, _) in KINDS {
            let original = Original {
                setting: Setting { kind, link: 7 },
                value: 1,
            };
            assert_eq!(
                Original::from_chain_name(&original.chain_name()),
                Some(original)
            );
        }
        assert_eq!(Original::from_chain_name("forward"), None);
    }

    #[test]
    fn older_kernels_keep_their_advertised_routes() {
        let links = vec![Link {
            index: 2,
            ..Link::default()
        }];
        let settings = Setting::to_forward_all_ipv6(&Snapshot {
            links,
            routes: Vec::new(),
        });
        let kinds: Vec<_> = settings.iter().map(|setting| setting.kind).collect();
        // The global switch purges those routes unless accept_ra is raised before it.
        assert_eq!(
            kinds,
            [
                Kind::Ipv6Forwarding,
                Kind::Ipv6AcceptRa,
                Kind::Ipv6AllForwarding
            ]
        );
    }
}
