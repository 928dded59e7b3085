//! The choice of carrier, and its name in text.

use std::str::FromStr;
use std::{fmt, io};

/// How packets reach the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Carrier {
    /// As standard MPTCP, through a TUN device. Needs Linux, `CAP_NET_ADMIN` and the `nft` program.
    #[default]
    Tun,
    /// Inside UDP. Needs no privilege and passes networks that strip MPTCP's options, but the peer
    /// must be mpstack on the same carrier.
    Udp,
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Tun { "tun" } else { "udp" })
    }
}

impl FromStr for Carrier {
    type Err = io::Error;

    fn from_str(name: &str) -> io::Result<Self> {
        let named = |carrier: &Self| carrier.to_string().eq_ignore_ascii_case(name.trim());
        [Self::Tun, Self::Udp]
            .into_iter()
            .find(named)
            .ok_or_else(|| {
                let message = format!("unknown carrier {name:?}; choose tun or udp");
                io::Error::new(io::ErrorKind::InvalidInput, message)
            })
    }
}
