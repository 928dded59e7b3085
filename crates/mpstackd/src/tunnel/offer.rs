//! What a server will do for a client, as a list of fields.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::{
    fields::{field, values},
    records::MAX_PLAIN,
};
use crate::net::{Reach, Rule};

const RULE: u8 = 2;
const ADDRESS: u8 = 3;
const DATAGRAMS: u8 = 16;
const UNSHARED: u8 = 17;

/// From the server.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    /// The first that covers a destination decides. With none, the client can only try.
    pub(crate) rules: Vec<Rule>,
    /// The server's end of this channel, as the server knows it.
    pub(crate) address: IpAddr,
    pub(crate) takes_datagrams: bool,
    /// Behind a load balancer: the address that reaches this server alone.
    pub(crate) unshared: Option<SocketAddr>,
}

impl Offer {
    /// Its fields. Rules that do not all fit in a record are all left out, as a partial list
    /// would mislead.
    pub fn encode(&self) -> Vec<u8> {
        let encode = |Rule { range, reach }: &Rule| {
            let head = [*reach as u8, range.prefix_len()];
            field(RULE, &[&head[..], &octets(range.addr())].concat())
        };
        let rules: Vec<u8> = self.rules.iter().flat_map(encode).collect();
        let mut record = field(ADDRESS, &octets(self.address));
        if self.takes_datagrams {
            record.extend(field(DATAGRAMS, &[]));
        }
        if let Some(own) = self.unshared {
            let value = [&own.port().to_be_bytes()[..], &octets(own.ip())].concat();
            record.extend(field(UNSHARED, &value));
        }
        if record.len() + rules.len() <= MAX_PLAIN {
            record.extend(rules);
        }
        record
    }

    /// `None` if it is malformed.
    pub fn decode(record: &[u8]) -> Option<Self> {
        let decode = |value: &[u8]| {
            let (&[reach, prefix], octets) = value.split_first_chunk()?;
            let range = IpNet::new(address(octets)?, prefix).ok()?.trunc();
            let mut known = [Reach::Open, Reach::Forbidden, Reach::NoRoute].into_iter();
            let reach = known.find(|&known| known as u8 == reach)?;
            Some(Rule { range, reach })
        };
        let unshared = values(record, UNSHARED)?.pop().and_then(|value| {
            let (&port, octets) = value.split_first_chunk()?;
            Some((address(octets)?, u16::from_be_bytes(port)).into())
        });
        let rules = values(record, RULE)?.into_iter().map(decode);
        Some(Self {
            rules: rules.collect::<Option<_>>()?,
            address: address(values(record, ADDRESS)?.pop()?)?,
            takes_datagrams: !values(record, DATAGRAMS)?.is_empty(),
            unshared,
        })
    }

    /// A provider that translates `dialled` to the server seldom lets the server itself reach it, so
    /// it counts as an address that the server refuses.
    pub(super) fn seen_from(mut self, dialled: IpAddr) -> Self {
        let (range, reach) = (dialled.into(), Reach::Forbidden);
        let refusal = Rule { range, reach };
        // A server that listens on every address has such a rule for each, behind what it allows.
        let is_among_own = self.address.is_unspecified() && self.rules.contains(&refusal);
        if dialled != self.address && !is_among_own {
            self.rules.insert(0, refusal);
        }
        self
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn address(octets: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_have_the_documented_bytes() {
        let rule = Rule {
            range: "10.0.0.0/8".parse().unwrap(),
            reach: Reach::Forbidden,
        };
        let mut offer = Offer {
            rules: vec![rule],
            address: [192, 0, 2, 1].into(),
            takes_datagrams: true,
            unshared: None,
        };
        let head = b"\x03\0\x04\xc0\0\x02\x01\x10\0\0";
        assert_eq!(
            offer.encode(),
            [&head[..], b"\x02\0\x06\x01\x08\x0a\0\0\0"].concat()
        );
        assert_eq!(Offer::decode(&offer.encode()).as_ref(), Some(&offer));
        for bad in [
            &b"\x02"[..],
            b"\x02\0\x06\x01",
            b"\x02\0\x06\x01\x21\x0a\0\0\0",
        ] {
            assert_eq!(Offer::decode(&[head, bad].concat()), None);
        }
        offer.rules = vec![rule; MAX_PLAIN];
        assert_eq!(offer.encode(), head);
        (offer.rules, offer.unshared) = (Vec::new(), "192.0.2.9:258".parse().ok());
        assert!(
            offer
                .encode()
                .ends_with(b"\x11\0\x06\x01\x02\xc0\0\x02\x09")
        );
        assert_eq!(Offer::decode(&offer.encode()), Some(offer));
    }
}
