//! The name in a QUIC client's Initial packets, whose keys anybody can derive (RFC 9001 5.2).

use rustls::{Side, crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256, quic::Version};

use super::hello::{self, MAX_HELLO, Reading};

/// Frame types (RFC 9000 19).
const PADDING: u64 = 0;
const PING: u64 = 1;
const CRYPTO: u64 = 6;
/// The header's protection is derived from a sample that begins this far past the packet number's start.
const MAX_PACKET_NUMBER: usize = 4;

/// A packet that opens a connection.
pub struct Initial {
    /// The ID that the client has made up for the server.
    pub connection: Vec<u8>,
    /// Pieces of the hello, by their offsets. Chromium shuffles them.
    pieces: Vec<(usize, Vec<u8>)>,
}

/// A hello as far as it has come.
#[derive(Default)]
pub struct Hello(Vec<Option<u8>>);

impl Initial {
    /// `None` unless the datagram begins with one.
    pub fn read(datagram: &[u8]) -> Option<Self> {
        let (&first, rest) = datagram.split_first()?;
        let (version, mut rest) = rest.split_first_chunk()?;
        // The long form and the packet's type, without the bit that may be greased (RFC 9287).
        let version = match (u32::from_be_bytes(*version), first & 0xb0) {
            (1, 0x80) => Version::V1,
            // RFC 9369 3.
            (0x6b33_43cf, 0x90) => Version::V2,
            _ => return None,
        };
        let mut id = || {
            let length = *rest.split_off_first()?;
            rest.split_off(..length.into())
        };
        let (connection, _source) = (id()?, id()?);
        let _token = with_length(&mut rest)?;
        let protected = with_length(&mut rest)?;
        let mut header = datagram[..datagram.len() - rest.len() - protected.len()].to_vec();

        let suite = TLS13_AES_128_GCM_SHA256.tls13()?.quic_suite()?;
        let keys = suite.keys(connection, Side::Server, version).remote;
        let sample = protected
            .get(MAX_PACKET_NUMBER..)?
            .get(..keys.header.sample_len())?;
        let mut protected = protected.to_vec();
        let number = &mut protected[..MAX_PACKET_NUMBER];
        keys.header
            .decrypt_in_place(sample, &mut header[0], number)
            .ok()?;
        let (number, payload) = protected.split_at_mut(usize::from(header[0] & 3) + 1);
        header.extend_from_slice(number);
        let number = number
            .iter()
            .fold(0, |number, &byte| number << 8 | u64::from(byte));
        let frames = keys
            .packet
            .decrypt_in_place(number, &header, payload)
            .ok()?;
        Some(Self::of_frames(connection, frames))
    }

    /// From a packet's plain text.
    pub fn of_frames(connection: &[u8], frames: &[u8]) -> Self {
        Self {
            connection: connection.into(),
            pieces: crypto_frames(frames),
        }
    }
}

/// As far as the frames are those that a first flight has.
fn crypto_frames(mut frames: &[u8]) -> Vec<(usize, Vec<u8>)> {
    let next = || loop {
        match varint(&mut frames)? {
            PADDING | PING => {}
            CRYPTO => {
                return Some((
                    varint(&mut frames)?.try_into().ok()?,
                    with_length(&mut frames)?.to_vec(),
                ));
            }
            _ => return None,
        }
    };
    std::iter::from_fn(next).collect()
}

/// RFC 9000 16.
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let first = *bytes.split_off_first()?;
    let rest = bytes.split_off(..(1 << (first >> 6)) - 1)?;
    Some(rest.iter().fold(u64::from(first & 0x3f), |number, &byte| {
        number << 8 | u64::from(byte)
    }))
}

fn with_length<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(varint(bytes)?).ok()?;
    bytes.split_off(..length)
}

impl Hello {
    /// Adds what one more packet brings.
    pub fn add(&mut self, initial: &Initial) -> Reading {
        for (offset, piece) in &initial.pieces {
            let Some(end) = offset
                .checked_add(piece.len())
                .filter(|&end| end <= MAX_HELLO)
            else {
                return Reading::Complete(None);
            };
            self.0.resize(self.0.len().max(end), None);
            (self.0[*offset..].iter_mut().zip(piece))
                .for_each(|(place, &byte)| *place = Some(byte));
        }
        hello::of_messages(&Vec::from_iter(self.0.iter().map_while(|&byte| byte)))
    }
}
