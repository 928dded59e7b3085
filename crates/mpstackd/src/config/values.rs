//! The types of settings, and how a flag spells each.

use std::{
    fmt::{self, Display},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use mpstack::Carrier;
use serde::{Deserialize, Serialize};

use crate::net::{Destination, ServerPort};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Server,
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "client" => Ok(Self::Client),
            "server" => Ok(Self::Server),
            _ => Err(format!("{text:?} is no role; use \"client\" or \"server\"")),
        }
    }
}

impl Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Client {
            "client"
        } else {
            "server"
        })
    }
}

/// `--carrier`: one, or with `None` the TUN carrier and UDP for the links that need it.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Carriers(Option<Carrier>);

impl Carriers {
    pub fn first(self) -> Carrier {
        self.0.unwrap_or(crate::os::DEFAULT_CARRIER)
    }

    pub fn may_fall_back(self) -> bool {
        self.0.is_none()
    }
}

impl FromStr for Carriers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(carrier) => Ok(Self(Some(carrier))),
            Err(_) if text.eq_ignore_ascii_case("auto") => Ok(Self(None)),
            Err(_) => Err(format!("unknown carrier {text:?}; choose auto, tun or udp")),
        }
    }
}

impl Display for Carriers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(carrier) => carrier.fmt(f),
            None => f.write_str("auto"),
        }
    }
}

/// On or off.
#[derive(Clone, Copy)]
pub struct OnOff(pub bool);

impl FromStr for OnOff {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "on" | "true" | "yes" => Ok(Self(true)),
            "off" | "false" | "no" => Ok(Self(false)),
            _ => Err(format!("{text:?} is neither on nor off")),
        }
    }
}

impl Display for OnOff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0 { "on" } else { "off" })
    }
}

/// What becomes of new connections while no server answers.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum WhenDown {
    #[default]
    Block,
    Direct,
}

impl FromStr for WhenDown {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "block" => Ok(Self::Block),
            "direct" => Ok(Self::Direct),
            _ => Err(format!("{text:?} is neither block nor direct")),
        }
    }
}

impl Display for WhenDown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Block {
            "block"
        } else {
            "direct"
        })
    }
}

/// An address of this host. A port alone means loopback, so nothing is public by accident.
#[derive(Clone, Copy, PartialEq)]
pub struct LocalAddress(pub SocketAddr);

impl FromStr for LocalAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        match lower.strip_prefix("localhost:").unwrap_or(text).parse() {
            Ok(port) => Ok(Self((Ipv4Addr::LOCALHOST, port).into())),
            Err(_) => text.parse().map(Self).map_err(|_| {
                format!("{text:?} is not a local address such as 127.0.0.1:8080 or [::1]:8080")
            }),
        }
    }
}

/// An address for ADD_ADDR. Port 0 stands for the listener's own.
#[derive(Clone, Copy)]
pub struct Announced(pub SocketAddr);

impl FromStr for Announced {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text
            .parse()
            .or_else(|_| text.parse::<IpAddr>().map(|ip| (ip, 0).into()));
        address
            .ok()
            .filter(|at: &SocketAddr| !at.ip().is_unspecified())
            .map(Self)
            .ok_or_else(|| {
                format!(
                    "{text:?} is not an address that clients can reach, such as 203.0.113.7:4501"
                )
            })
    }
}

/// A CIDR range; an address alone is a range of one.
#[derive(Clone, Copy)]
pub struct Range(pub IpNet);

impl FromStr for Range {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = text
            .parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        range
            .map(|range| Self(range.trunc()))
            .map_err(|_| format!("{text:?} is not a range such as 10.0.0.0/8 or fd00::/8"))
    }
}

pub(super) fn networks(ranges: &[Range]) -> Vec<IpNet> {
    ranges.iter().map(|range| range.0).collect()
}

/// One `--forward` or `--expose`.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Mapping {
    pub listen: LocalAddress,
    pub to: Destination,
}

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (listen, to) = text.split_once('=').ok_or_else(|| {
            format!("{text:?} is not two addresses such as 127.0.0.1:8080=example.com:80")
        })?;
        Ok(Self {
            listen: listen.trim().parse()?,
            to: to.trim().parse()?,
        })
    }
}

/// One `--publish`.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Publish {
    pub port: ServerPort,
    pub to: Destination,
    /// Whether its service is to see this host's address, and not the visitors'.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub masquerade: bool,
}

impl FromStr for Publish {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (port, to) = text.split_once('=').ok_or_else(|| {
            format!("{text:?} is not a port and an address such as 8100=192.168.1.5:22")
        })?;
        let (to, masquerade) = match to.split_once(',') {
            None => (to, false),
            Some((to, option)) if option.trim() == "masquerade" => (to, true),
            Some((_, other)) => return Err(format!("{other:?} is no option; use masquerade")),
        };
        Ok(Self {
            port: port.parse()?,
            to: to.trim().parse()?,
            masquerade,
        })
    }
}

/// Something that the daemon listens for.
#[derive(Clone, PartialEq)]
pub enum Service {
    Forward(Mapping),
    ForwardUdp(Mapping),
    Socks(LocalAddress),
    HttpProxy(LocalAddress),
    /// `--transparent`, whichever LANs that names.
    Transparent,
    TransparentHost,
    Publish(Publish),
    Expose(Mapping),
    Tunnel(LocalAddress),
    Admin(LocalAddress),
}

impl Service {
    /// Its flag, without the dashes.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Forward(_) => "forward",
            Self::ForwardUdp(_) => "forward-udp",
            Self::Socks(_) => "socks",
            Self::HttpProxy(_) => "http-proxy",
            Self::Transparent => "transparent",
            Self::TransparentHost => "transparent-host",
            Self::Publish(_) => "publish",
            Self::Expose(_) => "expose",
            Self::Tunnel(_) => "listen",
            Self::Admin(_) => "admin",
        }
    }

    /// Where it listens, if that is on this host.
    pub fn address(&self) -> Option<LocalAddress> {
        match *self {
            Self::Forward(ref it) | Self::ForwardUdp(ref it) | Self::Expose(ref it) => {
                Some(it.listen)
            }
            Self::Socks(at) | Self::HttpProxy(at) | Self::Tunnel(at) | Self::Admin(at) => Some(at),
            Self::Transparent | Self::TransparentHost | Self::Publish(_) => None,
        }
    }
}

/// The limit on what is sent twice to save time.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Duplicates {
    #[default]
    Auto,
    Percent(u8),
}

impl Duplicates {
    pub fn share(self) -> Option<f64> {
        match self {
            Self::Auto => None,
            Self::Percent(percent) => Some(f64::from(percent) / 100.0),
        }
    }
}

impl Serialize for Duplicates {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Auto => out.collect_str(self),
            Self::Percent(percent) => out.serialize_u8(percent),
        }
    }
}

impl FromStr for Duplicates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(percent) => Ok(Self::Percent(percent)),
            Err(_) if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            Err(_) => Err(format!("{text:?} is not a percentage from 0 to 100")),
        }
    }
}

impl Display for Duplicates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Percent(percent) => percent.fmt(f),
        }
    }
}

/// In lower case, and without a final dot.
#[derive(Clone, PartialEq)]
pub struct HostName(pub String);

impl FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim_end_matches('.').to_ascii_lowercase();
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        match (1..=253).contains(&name.len()) && name.chars().all(is_allowed) {
            true => Ok(Self(name)),
            false => Err(format!(
                "{text:?} is not a host's name such as router.lan, without a port"
            )),
        }
    }
}

macro_rules! display_inner {
    ($($name:ty),*) => {$(
        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}
display_inner!(LocalAddress, Announced, Range, HostName);
