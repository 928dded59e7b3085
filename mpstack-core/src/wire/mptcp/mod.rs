//! The MPTCP options of RFC 8684 section 3, as they stand after the kind and length bytes.

use std::net::IpAddr;

use arrayvec::ArrayVec;
use bytes::{Buf, TryGetError};

use super::widen;

pub(crate) const KIND: u8 = 30;
const VERSION: u8 = 1;

/// The body of one option.
pub(crate) type Body = ArrayVec<u8, 38>;

/// An option whose length does not fit its subtype.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Malformed;

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self
    }
}

/// MP_CAPABLE (3.1). Each field is present only if those before it are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Capable {
    pub wants_checksum: bool,
    pub denies_joins: bool,
    pub sender_key: Option<u64>,
    pub receiver_key: Option<u64>,
    pub data_length: Option<u16>,
    pub checksum: Option<u16>,
}

/// MP_JOIN (3.2), in the three steps of its handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Join {
    Syn {
        backup: bool,
        address_id: u8,
        token: u32,
        nonce: u32,
    },
    SynAck {
        backup: bool,
        address_id: u8,
        hmac: [u8; 8],
        nonce: u32,
    },
    Ack {
        hmac: [u8; 20],
    },
}

/// A data sequence number in either of its two sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DataSeq {
    Short(u32),
    Long(u64),
}

/// The mapping part of a DSS option. A length of zero is the infinite mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DssMapping {
    pub data_seq: DataSeq,
    pub subflow_seq: u32,
    pub length: u16,
    pub checksum: Option<u16>,
    pub data_fin: bool,
}

/// DSS (3.3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Dss {
    pub data_ack: Option<DataSeq>,
    pub mapping: Option<DssMapping>,
}

/// ADD_ADDR (3.4.1). The echo carries no HMAC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AddAddress {
    pub id: u8,
    pub ip: IpAddr,
    pub port: Option<u16>,
    pub hmac: Option<[u8; 8]>,
}

/// Reason codes of MP_TCPRST (3.6).
pub(crate) mod reason {
    pub const UNSPECIFIED: u8 = 0;
    pub const MPTCP_ERROR: u8 = 1;
    pub const NO_RESOURCES: u8 = 2;
    pub const PROHIBITED: u8 = 3;
    pub const TOO_MUCH_OUTSTANDING: u8 = 4;
    pub const MIDDLEBOX: u8 = 6;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum MptcpOption {
    Capable(Capable),
    Join(Join),
    Dss(Dss),
    AddAddress(AddAddress),
    RemoveAddresses(ArrayVec<u8, 37>),
    Priority { backup: bool },
    Fail { data_seq: u64 },
    FastClose { receiver_key: u64 },
    Reset { transient: bool, reason: u8 },
}

impl DataSeq {
    pub fn widen(self, near: u64) -> u64 {
        match self {
            Self::Short(low) => widen(low, near),
            Self::Long(full) => full,
        }
    }

    fn read(body: &mut &[u8], long: bool) -> Result<Self, Malformed> {
        Ok(if long {
            Self::Long(body.try_get_u64()?)
        } else {
            Self::Short(body.try_get_u32()?)
        })
    }

    /// Returns the option's "present" and "8 bytes" flag bits.
    fn write(self, out: &mut Body) -> u8 {
        match self {
            Self::Short(low) => put(out, &low.to_be_bytes()),
            Self::Long(full) => put(out, &full.to_be_bytes()),
        }
        if matches!(self, Self::Long(_)) {
            0b11
        } else {
            0b01
        }
    }
}

fn put(out: &mut Body, bytes: &[u8]) {
    out.try_extend_from_slice(bytes)
        .expect("no MPTCP option is longer than the option space");
}

fn array<const N: usize>(body: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let mut bytes = [0; N];
    body.try_copy_to_slice(&mut bytes)?;
    Ok(bytes)
}

impl MptcpOption {
    /// `None` is an option that is well formed but not for us: another version or subtype.
    pub fn parse(mut body: &[u8]) -> Result<Option<Self>, Malformed> {
        let body = &mut body;
        let first = body.try_get_u8()?;
        let low_bit = first & 1 != 0;
        let option = match first >> 4 {
            0 => match parse_capable(first & 0xf, body)? {
                Some(capable) => Self::Capable(capable),
                None => return Ok(None),
            },
            1 => Self::Join(parse_join(low_bit, body)?),
            2 => Self::Dss(parse_dss(body)?),
            3 => Self::AddAddress(parse_add_address(low_bit, body)?),
            4 if body.is_empty() => return Err(Malformed),
            4 => Self::RemoveAddresses(std::mem::take(body).try_into().map_err(|_| Malformed)?),
            5 => Self::Priority { backup: low_bit },
            6 => Self::Fail {
                data_seq: array::<1>(body).and(Ok(body.try_get_u64()?))?,
            },
            7 => Self::FastClose {
                receiver_key: array::<1>(body).and(Ok(body.try_get_u64()?))?,
            },
            8 => Self::Reset {
                transient: low_bit,
                reason: body.try_get_u8()?,
            },
            _ => return Ok(None),
        };
        if body.is_empty() {
            Ok(Some(option))
        } else {
            Err(Malformed)
        }
    }

    pub fn body(&self) -> Body {
        let mut body = Body::new();
        let out = &mut body;
        match self {
            Self::Capable(capable) => write_capable(capable, out),
            Self::Join(join) => write_join(join, out),
            Self::Dss(dss) => write_dss(dss, out),
            Self::AddAddress(address) => write_add_address(address, out),
            Self::RemoveAddresses(ids) => {
                out.push(0x40);
                put(out, ids);
            }
            Self::Priority { backup } => out.push(0x50 | u8::from(*backup)),
            Self::Fail { data_seq } => {
                put(out, &[0x60, 0]);
                put(out, &data_seq.to_be_bytes());
            }
            Self::FastClose { receiver_key } => {
                put(out, &[0x70, 0]);
                put(out, &receiver_key.to_be_bytes());
            }
            Self::Reset { transient, reason } => put(out, &[0x80 | u8::from(*transient), *reason]),
        }
        body
    }
}

const CHECKSUM_REQUIRED: u8 = 0x80;
const EXTENSIBILITY: u8 = 0x40;
const DENY_JOINS: u8 = 0x20;
const HMAC_SHA256: u8 = 0x01;

fn parse_capable(version: u8, body: &mut &[u8]) -> Result<Option<Capable>, Malformed> {
    let flags = body.try_get_u8()?;
    // A higher version on the SYN is answered with ours; anything that we cannot speak is plain TCP.
    let speakable = version == VERSION || (version > VERSION && body.is_empty());
    if !speakable || flags & EXTENSIBILITY != 0 || flags & HMAC_SHA256 == 0 {
        return Ok(None);
    }
    if ![0, 8, 16, 18, 20].contains(&body.len()) {
        return Err(Malformed);
    }
    Ok(Some(Capable {
        wants_checksum: flags & CHECKSUM_REQUIRED != 0,
        denies_joins: flags & DENY_JOINS != 0,
        sender_key: body.try_get_u64().ok(),
        receiver_key: body.try_get_u64().ok(),
        data_length: body.try_get_u16().ok(),
        checksum: body.try_get_u16().ok(),
    }))
}

fn write_capable(capable: &Capable, out: &mut Body) {
    let flag = |set: bool, bit: u8| if set { bit } else { 0 };
    let flags =
        flag(capable.wants_checksum, CHECKSUM_REQUIRED) | flag(capable.denies_joins, DENY_JOINS);
    put(out, &[VERSION, flags | HMAC_SHA256]);
    for key in [capable.sender_key, capable.receiver_key]
        .into_iter()
        .flatten()
    {
        put(out, &key.to_be_bytes());
    }
    for field in [capable.data_length, capable.checksum]
        .into_iter()
        .flatten()
    {
        put(out, &field.to_be_bytes());
    }
}

fn parse_join(backup: bool, body: &mut &[u8]) -> Result<Join, Malformed> {
    let address_id = body.try_get_u8()?;
    Ok(match body.len() {
        8 => Join::Syn {
            backup,
            address_id,
            token: body.try_get_u32()?,
            nonce: body.try_get_u32()?,
        },
        12 => Join::SynAck {
            backup,
            address_id,
            hmac: array(body)?,
            nonce: body.try_get_u32()?,
        },
        _ => Join::Ack { hmac: array(body)? },
    })
}

fn write_join(join: &Join, out: &mut Body) {
    match *join {
        Join::Syn {
            backup,
            address_id,
            token,
            nonce,
        } => {
            put(out, &[0x10 | u8::from(backup), address_id]);
            put(out, &token.to_be_bytes());
            put(out, &nonce.to_be_bytes());
        }
        Join::SynAck {
            backup,
            address_id,
            hmac,
            nonce,
        } => {
            put(out, &[0x10 | u8::from(backup), address_id]);
            put(out, &hmac);
            put(out, &nonce.to_be_bytes());
        }
        Join::Ack { hmac } => {
            put(out, &[0x10, 0]);
            put(out, &hmac);
        }
    }
}

const DATA_FIN: u8 = 0x10;

fn parse_dss(body: &mut &[u8]) -> Result<Dss, Malformed> {
    let flags = body.try_get_u8()?;
    let mut dss = Dss::default();
    if flags & 0x01 != 0 {
        dss.data_ack = Some(DataSeq::read(body, flags & 0x02 != 0)?);
    }
    if flags & 0x04 != 0 {
        dss.mapping = Some(DssMapping {
            data_seq: DataSeq::read(body, flags & 0x08 != 0)?,
            subflow_seq: body.try_get_u32()?,
            length: body.try_get_u16()?,
            checksum: body.try_get_u16().ok(),
            data_fin: flags & DATA_FIN != 0,
        });
    }
    Ok(dss)
}

fn write_dss(dss: &Dss, out: &mut Body) {
    put(out, &[0x20, 0]);
    let mut flags = dss.data_ack.map_or(0, |data_ack| data_ack.write(out));
    if let Some(mapping) = dss.mapping {
        flags |= mapping.data_seq.write(out) << 2 | if mapping.data_fin { DATA_FIN } else { 0 };
        put(out, &mapping.subflow_seq.to_be_bytes());
        put(out, &mapping.length.to_be_bytes());
        if let Some(checksum) = mapping.checksum {
            put(out, &checksum.to_be_bytes());
        }
    }
    out[1] = flags;
}

fn parse_add_address(echo: bool, body: &mut &[u8]) -> Result<AddAddress, Malformed> {
    let id = body.try_get_u8()?;
    let address_and_port = body
        .len()
        .checked_sub(if echo { 0 } else { 8 })
        .ok_or(Malformed)?;
    let ip = match address_and_port {
        4 | 6 => IpAddr::from(array::<4>(body)?),
        16 | 18 => IpAddr::from(array::<16>(body)?),
        _ => return Err(Malformed),
    };
    let port = if address_and_port % 4 == 2 {
        Some(body.try_get_u16()?)
    } else {
        None
    };
    Ok(AddAddress {
        id,
        ip,
        port,
        hmac: array(body).ok(),
    })
}

fn write_add_address(address: &AddAddress, out: &mut Body) {
    put(out, &[0x30 | u8::from(address.hmac.is_none()), address.id]);
    match address.ip {
        IpAddr::V4(ip) => put(out, &ip.octets()),
        IpAddr::V6(ip) => put(out, &ip.octets()),
    }
    if let Some(port) = address.port {
        put(out, &port.to_be_bytes());
    }
    if let Some(hmac) = address.hmac {
        put(out, &hmac);
    }
}

#[cfg(test)]
mod tests;
