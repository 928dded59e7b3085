use std::{
    fmt, io,
    net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    str::FromStr,
};

use crate::fair::{Gate, Owner};

/// A host, by name or address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    host: String,
    port: u16,
}

impl Destination {
    /// Refuses what cannot be a host, which includes anything that could forge a line of the log.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        let host = host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(host);
        let is_name = (1..=255).contains(&host.len())
            && !host.contains(|c: char| c.is_control() || c.is_whitespace() || ":/[]".contains(c));
        let valid = port != 0 && (is_name || host.parse::<Ipv6Addr>().is_ok());
        valid.then(|| Self {
            host: host.to_owned(),
            port,
        })
    }

    /// The name or address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port, never 0.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its address, unless the host is a name.
    pub(crate) fn literal(&self) -> Option<SocketAddr> {
        let ip = self.host.parse::<IpAddr>().ok()?;
        Some((ip, self.port).into())
    }

    /// Like [`Self::resolve`], for a name that `owner` has chosen. Each lookup holds a thread until the
    /// C library gives up, so it waits for its turn at the gate.
    pub(crate) async fn resolve_for(
        &self,
        owner: Owner,
        gate: &Gate,
    ) -> io::Result<Vec<SocketAddr>> {
        if let Some(address) = self.literal() {
            return Ok(vec![address]);
        }
        let (permit, name) = (gate.enter(owner).await, self.clone());
        let look_up = move || {
            let _permit = permit;
            Ok((name.host(), name.port).to_socket_addrs()?.collect())
        };
        tokio::task::spawn_blocking(look_up).await?
    }

    /// Its addresses, in the resolver's order.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Some(address) = self.literal() {
            return Ok(vec![address]);
        }
        Ok(tokio::net::lookup_host((self.host(), self.port))
            .await?
            .collect())
    }
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self {
            host: address.ip().to_canonical().to_string(),
            port: address.port(),
        }
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.rsplit_once(':')
            .filter(|(host, _)| host.starts_with('[') || !host.contains(':'))
            .and_then(|(host, port)| Self::new(host, port.parse().ok()?))
            .ok_or_else(|| {
                format!(
                    "{text:?} is not a host and port such as example.com:80 or [2001:db8::1]:80"
                )
            })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Destination;

    #[test]
    fn only_whole_destinations_parse() {
        for good in ["example.com:80", "192.0.2.1:65535", "[2001:db8::1]:443"] {
            assert_eq!(good.parse::<Destination>().unwrap().to_string(), good);
        }
        for bad in [
            "a",
            ":80",
            "a:0",
            "a:65536",
            "2001:db8::1:80",
            "a\nb:80",
            "http://a:80",
            "[]:1",
        ] {
            assert!(bad.parse::<Destination>().is_err(), "{bad}");
        }
    }
}
