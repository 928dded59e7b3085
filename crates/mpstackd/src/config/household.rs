//! The values that name a household's devices and destinations.

use std::{
    fmt::{self, Display},
    num::NonZeroU16,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use super::{HostName, Range};

/// A hardware address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mac(pub [u8; 6]);

impl FromStr for Mac {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let octet = |digits: &str| {
            u8::from_str_radix(digits, 16)
                .ok()
                .filter(|_| digits.len() == 2)
        };
        let octets: Option<Vec<_>> = text.split([':', '-']).map(octet).collect();
        octets
            .and_then(|octets| octets.try_into().ok())
            .map(Self)
            .ok_or(())
    }
}

impl Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

/// Devices on the LAN.
#[derive(Clone, Copy)]
pub enum Source {
    Range(Range),
    Mac(Mac),
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text
            .parse()
            .map(Self::Mac)
            .or_else(|()| text.parse().map(Self::Range));
        parsed.map_err(|_| {
            format!("{text:?} is not a range such as 192.168.1.0/24, or a MAC address such as 02:11:22:33:44:55")
        })
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Mac(mac) => mac.fmt(f),
        }
    }
}

/// One `--bypass`.
#[derive(Clone)]
pub enum Bypass {
    Range(Range),
    /// With its subdomains.
    Domain(HostName),
    Port(NonZeroU16),
}

impl FromStr for Bypass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(port) = text.to_ascii_lowercase().strip_prefix("port:") {
            let port = port.trim().parse().map(Self::Port);
            return port.map_err(|_| format!("{text:?} does not name a port from 1 to 65535"));
        }
        // No top-level domain is a number (RFC 3696 2), so that is a mistyped address.
        let is_domain = |name: &HostName| {
            let is_number = |label: &str| label.bytes().all(|it| it.is_ascii_digit() || it == b'-');
            !name.0.split('.').any(str::is_empty)
                && !name.0.rsplit('.').next().is_some_and(is_number)
        };
        let name = text.trim_start_matches("*.").trim_start_matches('.');
        let domain = name.parse().ok().filter(is_domain).map(Self::Domain);
        text.parse().map(Self::Range).ok().or(domain).ok_or_else(|| match text.is_ascii() {
            true => format!("{text:?} is not a range such as 10.0.0.0/8, a domain such as example.com, or port:25"),
            false => format!("{text:?} is not a domain in ASCII; give its form with xn--"),
        })
    }
}

impl Display for Bypass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Domain(name) => name.fmt(f),
            Self::Port(port) => write!(f, "port:{port}"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Rank {
    #[default]
    Normal,
    High,
    Low,
}

impl Rank {
    pub const ALL: [Self; 3] = [Self::Normal, Self::High, Self::Low];

    /// A device's share of a full link, beside the others'.
    pub fn weight(self) -> u8 {
        match self {
            Self::Low => 1,
            Self::Normal => 5,
            Self::High => 25,
        }
    }
}

impl FromStr for Rank {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = Self::ALL
            .into_iter()
            .find(|rank| rank.to_string().eq_ignore_ascii_case(text));
        named.ok_or_else(|| format!("{text:?} is no priority; use high, normal or low"))
    }
}

impl Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["normal", "high", "low"][*self as usize])
    }
}

/// One `--priority`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Priority {
    #[serde(alias = "cidr", alias = "mac")]
    pub device: Source,
    pub level: Rank,
}

impl FromStr for Priority {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (device, level) = (text.split_once('=')).ok_or_else(|| {
            format!("{text:?} is not a device and a level such as 192.168.1.7=high")
        })?;
        Ok(Self {
            device: device.trim().parse()?,
            level: level.trim().parse()?,
        })
    }
}

#[test]
fn a_mistyped_address_is_not_taken_for_a_domain() {
    let read = |text: &str| text.parse::<Bypass>().map(|it| it.to_string()).ok();
    for text in ["*.Video.Test.", ".video.test", "video.test"] {
        assert_eq!(read(text).as_deref(), Some("video.test"));
    }
    for text in [
        "10.0.0.256",
        "10.0.0.0/33",
        "443",
        "a..b",
        "port:0",
        "https://video.test",
        "10.0.0.1-9",
    ] {
        assert_eq!(read(text), None, "{text}");
    }
}
