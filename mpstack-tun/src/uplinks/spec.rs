//! The user's choice of interfaces.

use std::str::FromStr;
use std::{fmt, io};

use wildmatch::WildMatch;

use crate::Snapshot;

/// Linux's `IFNAMSIZ`, less the NUL.
const MAX_NAME: usize = 15;

/// Names an interface to use as an uplink, or several with the wildcards `*` and `?`.
///
/// As text it is the name, optionally followed by `,backup`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathSpec {
    interface: String,
    backup: bool,
    metered: bool,
    overflow: bool,
    interactive: bool,
}

impl PathSpec {
    /// Selects the interfaces whose names match `interface`.
    pub fn new(interface: impl Into<String>) -> Self {
        Self {
            interface: interface.into(),
            backup: false,
            metered: false,
            overflow: false,
            interactive: false,
        }
    }

    /// Carries data on them, in either direction, only while no other uplink works.
    #[must_use]
    pub fn backup(mut self, backup: bool) -> Self {
        self.backup = backup;
        self
    }

    /// Spares them speculative copies and most probes, and opens connections on other uplinks first.
    /// They still carry their share of the data. The text form leaves this out.
    #[must_use]
    pub fn metered(mut self, metered: bool) -> Self {
        self.metered = metered;
        self
    }

    /// Uses them only for flows that have found the other uplinks full for over a second, or while no other
    /// works. They are then also metered.
    #[must_use]
    pub fn overflow(mut self, overflow: bool) -> Self {
        self.overflow = overflow;
        self
    }

    /// Uses them only for calls and the first megabyte of each flow, or while no other uplink works.
    /// They are then also metered.
    #[must_use]
    pub fn interactive(mut self, interactive: bool) -> Self {
        self.interactive = interactive;
        self
    }

    /// Whether they are kept for [`overflow`](Self::overflow).
    pub fn is_overflow(&self) -> bool {
        self.overflow
    }

    /// Whether they are kept for [`interactive`](Self::interactive) traffic.
    pub fn is_interactive(&self) -> bool {
        self.interactive
    }

    /// The name or pattern.
    pub fn interface(&self) -> &str {
        &self.interface
    }

    /// Whether they are held in reserve.
    pub fn is_backup(&self) -> bool {
        self.backup
    }

    /// Whether their bytes cost money.
    pub fn is_metered(&self) -> bool {
        self.metered || self.overflow || self.interactive
    }

    /// Whether the name has wildcards. A pattern takes only interfaces with a default route.
    pub fn is_pattern(&self) -> bool {
        self.interface.contains(['*', '?'])
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        WildMatch::new(&self.interface).matches(name)
    }
}

impl Snapshot {
    /// Whether any interface matches `spec`.
    pub fn has_match(&self, spec: &PathSpec) -> bool {
        self.outer_links().any(|link| spec.matches(&link.name))
    }
}

impl From<&str> for PathSpec {
    fn from(interface: &str) -> Self {
        Self::new(interface)
    }
}

impl fmt::Display for PathSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            self.interface,
            if self.backup { ",backup" } else { "" }
        )
    }
}

impl FromStr for PathSpec {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let invalid = |why: &str| {
            Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("{text:?} {why}"),
            ))
        };
        let (name, backup) = match text.rsplit_once(',') {
            None => (text.trim(), false),
            Some((name, flag)) if flag.trim().eq_ignore_ascii_case("backup") => (name.trim(), true),
            Some(_) => {
                return invalid("is not NAME or NAME,backup; give each interface separately");
            }
        };
        if name.is_empty() {
            invalid("names no interface")
        } else if cfg!(not(target_os = "linux")) {
            Ok(Self::new(name).backup(backup))
        } else if name.contains(|c: char| matches!(c, '/' | ':' | '\0') || c.is_whitespace()) {
            invalid("cannot be an interface: names have no spaces, slashes or colons")
        } else if name.bytes().filter(|&byte| byte != b'*').count() > MAX_NAME {
            invalid("cannot be an interface: names have at most 15 bytes")
        } else {
            Ok(Self::new(name).backup(backup))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_round_trips() {
        for text in ["wan1", "wwan*,backup", "a\"<b>;"] {
            assert_eq!(text.parse::<PathSpec>().unwrap().to_string(), text);
        }
        assert_eq!(
            "lte, Backup".parse::<PathSpec>().unwrap(),
            PathSpec::new("lte").backup(true)
        );
    }

    #[test]
    fn impossible_names_are_refused() {
        for text in [
            "",
            ",backup",
            "wan1,wan2",
            "wan1,bakup",
            "a b",
            "../all",
            "sixteen-letters!",
        ] {
            assert!(text.parse::<PathSpec>().is_err(), "{text}");
        }
    }
}
