//! The types of settings, and how a flag spells each.

use std::{
    fmt::{self, Display},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::spelling::optional_list;
use crate::net::{Destination, Port, Ports};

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

/// One `--forward` or `--expose`.
#[derive(Clone, Deserialize, Serialize)]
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
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Publish {
    pub port: Port,
    pub to: Destination,
}

impl FromStr for Publish {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (port, to) = text.split_once('=').ok_or_else(|| {
            format!("{text:?} is not a port and an address such as 8100=192.168.1.5:22")
        })?;
        Ok(Self {
            port: port.parse()?,
            to: to.trim().parse()?,
        })
    }
}

/// One `[[client]]` of a server.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ClientEntry {
    pub name: String,
    pub key_file: PathBuf,
    /// In place of the server's.
    #[serde(default, deserialize_with = "optional_list")]
    pub allow: Option<Vec<Range>>,
    #[serde(default, skip_serializing_if = "Ports::is_empty")]
    pub ports: Ports,
    pub max_connections: Option<usize>,
    /// In MiB.
    pub max_memory: Option<usize>,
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
display_inner!(LocalAddress, Announced, Range);
