//! The client's introduction and the server's offer, each a list of fields.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    fields::{field, values},
    records::MAX_PLAIN,
};
use crate::net::{Reach, Rule};

const CLIENT_ID: u8 = 1;
const RULE: u8 = 2;
const DATAGRAMS: u8 = 16;

/// Random, and the same on all of one client process's connections.
pub type ClientId = [u8; 16];

/// From the client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Introduction {
    pub(super) client: ClientId,
}

/// From the server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    /// The first that covers a destination decides. With none, the client can only try.
    pub(crate) rules: Vec<Rule>,
    pub(crate) takes_datagrams: bool,
}

impl Introduction {
    /// Its fields.
    pub fn encode(&self) -> Vec<u8> {
        field(CLIENT_ID, &self.client)
    }

    /// `None` if it is malformed.
    pub fn decode(record: &[u8]) -> Option<Self> {
        let client = values(record, CLIENT_ID)?.pop()?.try_into().ok()?;
        Some(Self { client })
    }
}

impl Offer {
    /// Its fields. Rules that do not all fit in a record are all left out, as a partial list
    /// would mislead.
    pub fn encode(&self) -> Vec<u8> {
        let encode = |Rule { range, reach }: &Rule| {
            let address = match range.addr() {
                IpAddr::V4(ip) => ip.octets().to_vec(),
                IpAddr::V6(ip) => ip.octets().to_vec(),
            };
            let head = [*reach as u8, range.prefix_len()];
            field(RULE, &[&head[..], &address].concat())
        };
        let mut record: Vec<u8> = self.rules.iter().flat_map(encode).collect();
        let datagrams = match self.takes_datagrams {
            true => field(DATAGRAMS, &[]),
            false => Vec::new(),
        };
        if record.len() + datagrams.len() > MAX_PLAIN {
            record.clear();
        }
        record.extend(datagrams);
        record
    }

    /// `None` if it is malformed.
    pub fn decode(record: &[u8]) -> Option<Self> {
        let decode = |value: &[u8]| {
            let (&[reach, prefix], address) = value.split_first_chunk()?;
            let address = match <[u8; 4]>::try_from(address) {
                Ok(octets) => IpAddr::from(octets),
                Err(_) => <[u8; 16]>::try_from(address).ok()?.into(),
            };
            let range = IpNet::new(address, prefix).ok()?.trunc();
            let reach = [Reach::Forbidden, Reach::NoRoute]
                .into_iter()
                .find(|&known| known as u8 == reach)
                .unwrap_or(Reach::Open);
            Some(Rule { range, reach })
        };
        let rules = values(record, RULE)?.into_iter().map(decode);
        Some(Self {
            rules: rules.collect::<Option<_>>()?,
            takes_datagrams: !values(record, DATAGRAMS)?.is_empty(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_have_the_documented_bytes_and_unknown_ones_are_skipped() {
        let rule = Rule {
            range: "10.0.0.0/8".parse().unwrap(),
            reach: Reach::Forbidden,
        };
        let (offer, introduction) = (
            Offer {
                rules: vec![rule],
                takes_datagrams: true,
            },
            Introduction { client: [7; 16] },
        );
        assert_eq!(offer.encode(), b"\x02\0\x06\x01\x08\x0a\0\0\0\x10\0\0");
        assert_eq!(introduction.encode(), [&[1, 0, 16][..], &[7; 16]].concat());

        let extended = |record: Vec<u8>| [field(99, b"later"), record, field(98, b"")].concat();
        assert_eq!(
            Introduction::decode(&extended(introduction.encode())),
            Some(introduction)
        );
        assert_eq!(Offer::decode(&extended(offer.encode())), Some(offer));
        for bad in [
            &b"\x02"[..],
            b"\x02\0\x06\x01",
            b"\x02\0\x06\x01\x21\x0a\0\0\0",
        ] {
            assert_eq!(Offer::decode(bad), None);
        }
        let rules = vec![rule; MAX_PLAIN];
        assert_eq!(
            Offer {
                rules,
                ..Offer::default()
            }
            .encode(),
            b""
        );
    }
}
