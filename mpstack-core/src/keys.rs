//! Keys, and what RFC 8684 derives from them: tokens, initial data sequence numbers and HMACs.

use std::net::IpAddr;

use hmac_sha256::{HMAC, Hash};
use subtle::ConstantTimeEq;

use crate::wire::mptcp::{AddAddress, DataSeq};

/// One end's key (RFC 8684 3.1).
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub value: u64,
    pub token: u32,
    /// The data sequence number of stream offset 0.
    first_data_seq: u64,
}

impl Key {
    pub fn new(value: u64) -> Self {
        let hash = Hash::hash(&value.to_be_bytes());
        let initial_data_seq = u64::from_be_bytes(part(&hash, 24));
        Self {
            value,
            token: u32::from_be_bytes(part(&hash, 0)),
            first_data_seq: initial_data_seq.wrapping_add(1),
        }
    }

    pub fn data_seq(&self, offset: u64) -> u64 {
        self.first_data_seq.wrapping_add(offset)
    }

    /// The stream offset that `data_seq` names, taking a short one to lie near the offset `near`.
    /// `None` lies before the stream or absurdly far into it.
    pub fn offset(&self, data_seq: DataSeq, near: u64) -> Option<u64> {
        Some(
            data_seq
                .widen(self.data_seq(near))
                .wrapping_sub(self.first_data_seq),
        )
        .filter(|offset| offset >> 62 == 0)
    }
}

fn part<const N: usize>(hash: &[u8], start: usize) -> [u8; N] {
    std::array::from_fn(|index| hash[start + index])
}

pub(crate) fn hmac_sha256(key: &[u8], message: &[&[u8]]) -> [u8; 32] {
    let mut mac = HMAC::new(key);
    message.iter().for_each(|piece| mac.update(piece));
    mac.finalize()
}

fn sign(sender: &Key, receiver: &Key, message: &[&[u8]]) -> [u8; 32] {
    hmac_sha256(
        &(u128::from(sender.value) << 64 | u128::from(receiver.value)).to_be_bytes(),
        message,
    )
}

/// The leftmost `N` bytes of a join's HMAC (RFC 8684 3.2).
pub(crate) fn join_hmac<const N: usize>(sender: (&Key, u32), receiver: (&Key, u32)) -> [u8; N] {
    part(
        &sign(
            sender.0,
            receiver.0,
            &[&sender.1.to_be_bytes(), &receiver.1.to_be_bytes()],
        ),
        0,
    )
}

/// The rightmost 8 bytes of an announcement's HMAC (RFC 8684 3.4.1).
pub(crate) fn address_hmac(sender: &Key, receiver: &Key, address: &AddAddress) -> [u8; 8] {
    let port = address.port.unwrap_or(0).to_be_bytes();
    let sign_with = |ip: &[u8]| sign(sender, receiver, &[&[address.id], ip, &port]);
    let hmac = match address.ip {
        IpAddr::V4(ip) => sign_with(&ip.octets()),
        IpAddr::V6(ip) => sign_with(&ip.octets()),
    };
    part(&hmac, 24)
}

pub(crate) fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.ct_eq(other).into()
}

/// The expected values are from an exchange between two Linux hosts.
#[cfg(test)]
mod tests {
    use super::*;

    fn keys() -> (Key, Key) {
        (
            Key::new(0x38d1_ea21_b340_1b9b),
            Key::new(0x8b83_b261_3f67_85b7),
        )
    }

    #[test]
    fn token_and_first_data_sequence_number() {
        let (client, _) = keys();
        assert_eq!(
            (client.token, client.data_seq(0)),
            (0x8a93_36ee, 0xbbc6_6423_b4bd_bd0b)
        );
        assert_eq!(client.offset(DataSeq::Short(0xb4bd_bd10), 0), Some(5));
        assert_eq!(
            client.offset(DataSeq::Short(0xb4bd_bd10), 5 << 30),
            Some((1 << 32) + 5)
        );
        assert_eq!(client.offset(DataSeq::Long(0xbbc6_6423_b4bd_bd0a), 0), None);
    }

    #[test]
    fn hmacs() {
        let (client, server) = keys();
        let (client_side, server_side) = ((&client, 0xdee3_7116), (&server, 0x0535_8f26));
        assert_eq!(
            u64::from_be_bytes(join_hmac(server_side, client_side)),
            0x079d_e67b_c592_ec70
        );
        assert_eq!(
            join_hmac::<20>(client_side, server_side)[16..],
            [0xc6, 0x4f, 0x85, 0x3f]
        );
        let address = AddAddress {
            id: 5,
            ip: [127, 0, 0, 2].into(),
            port: None,
            hmac: None,
        };
        assert_eq!(
            u64::from_be_bytes(address_hmac(&server, &client, &address)),
            0x5aaf_bc8a_d16d_92e0
        );
    }
}
