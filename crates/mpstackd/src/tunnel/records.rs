//! Encrypted records: a 16-bit length, then that many bytes of Noise transport message.

use std::{io, mem};

use snow::TransportState;

use crate::cipher::Cipher;

/// The most plaintext in a record. None of it is usable until all of it has arrived.
pub const MAX_PLAIN: usize = 16 * 1024;
/// The room that [`Records::open`] needs for its output.
pub const MAX_SEALED: usize = MAX_PLAIN + TAG;
const TAG: usize = 16;
const HEADER: usize = 2;
/// Keeps each key well within the usage limit of AES-GCM (RFC 8446 5.5).
const RECORDS_PER_KEY: u64 = 1 << 20;

/// The fewest bytes that [`Records::seal`] makes of `size`.
pub fn sealed_size(size: u64) -> u64 {
    size.saturating_add(size.div_ceil(MAX_PLAIN as u64).max(1) * (HEADER + TAG) as u64)
}

/// Both directions of an established session.
pub struct Records {
    noise: TransportState,
    pub(super) cipher: Cipher,
    /// The start of a record whose rest has yet to arrive.
    partial: Vec<u8>,
}

impl Records {
    pub(super) fn new(noise: TransportState, cipher: Cipher) -> Self {
        Self {
            noise,
            cipher,
            partial: Vec::new(),
        }
    }

    /// Encrypts `plain` into records of up to `most` bytes of it, at least one, and returns their size.
    pub fn seal(&mut self, mut plain: &[u8], most: usize, out: &mut [u8]) -> io::Result<usize> {
        let mut size = 0;
        loop {
            let (part, rest) = plain.split_at(plain.len().min(most));
            let (header, body) = out[size..].split_at_mut(HEADER);
            let len = self
                .noise
                .write_message(part, body)
                .map_err(io::Error::other)?;
            header.copy_from_slice(&(len as u16).to_be_bytes());
            if self.noise.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
                self.noise.rekey_outgoing();
            }
            (size, plain) = (size + HEADER + len, rest);
            if plain.is_empty() {
                return Ok(size);
            }
        }
    }

    /// Consumes `input` up to the end of the next record, decrypts it into `out` and returns its
    /// length. `None` means that `input` ran out first.
    pub fn open(&mut self, input: &mut &[u8], out: &mut [u8]) -> io::Result<Option<usize>> {
        if self.partial.is_empty()
            && let Some(record) = input.split_off(..record_size(input)?)
        {
            return self.decrypt(record, out).map(Some);
        }
        loop {
            let missing = record_size(&self.partial)? - self.partial.len();
            if missing == 0 {
                let record = mem::take(&mut self.partial);
                return self.decrypt(&record, out).map(Some);
            }
            if input.is_empty() {
                return Ok(None);
            }
            let (part, rest) = input.split_at(missing.min(input.len()));
            if self.partial.len() == HEADER {
                self.partial.reserve_exact(missing);
            }
            self.partial.extend_from_slice(part);
            *input = rest;
        }
    }

    fn decrypt(&mut self, record: &[u8], out: &mut [u8]) -> io::Result<usize> {
        let len = self
            .noise
            .read_message(&record[HEADER..], out)
            .map_err(|_| forged())?;
        if self.noise.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.noise.rekey_incoming();
        }
        Ok(len)
    }
}

/// The size of the record that begins with `start`, or that of a header while it has none.
fn record_size(start: &[u8]) -> io::Result<usize> {
    match start
        .first_chunk()
        .map(|header| usize::from(u16::from_be_bytes(*header)))
    {
        None => Ok(HEADER),
        Some(len @ TAG..=MAX_SEALED) => Ok(HEADER + len),
        Some(_) => Err(forged()),
    }
}

fn forged() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "a tunnel record failed authentication",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tunnel::{
        handshake::{Error, Initiator, respond},
        key::Key,
    };

    const KEY: Key = Key([7; 32]);

    fn session(cipher: Cipher) -> (Records, Records) {
        let (client, hello) = Initiator::new(&KEY, cipher).unwrap();
        let (server, welcome) = respond(&KEY, &hello).unwrap();
        (client.finish(&welcome).unwrap(), server)
    }

    fn seal(records: &mut Records, plain: &[u8]) -> Vec<u8> {
        let mut out = vec![0; sealed_size(plain.len() as u64) as usize];
        assert_eq!(records.seal(plain, MAX_PLAIN, &mut out).unwrap(), out.len());
        out
    }

    fn open(records: &mut Records, sealed: &[u8], read: usize) -> io::Result<Vec<u8>> {
        let (mut plain, mut out) = (Vec::new(), vec![0; MAX_SEALED]);
        for mut input in sealed.chunks(read) {
            while let Some(len) = records.open(&mut input, &mut out)? {
                plain.extend_from_slice(&out[..len]);
            }
        }
        Ok(plain)
    }

    #[test]
    fn data_survives_any_read_size_under_both_ciphers() {
        let plain: Vec<u8> = (0..40_000u32).map(|n| (n % 251) as u8).collect();
        for cipher in [Cipher::Aes, Cipher::ChaCha] {
            let (mut client, mut server) = session(cipher);
            for read in [1, 2, 3, 1400, 16_401, 16_402, 16_403, 100_000] {
                assert_eq!(
                    open(&mut server, &seal(&mut client, &plain), read).unwrap(),
                    plain
                );
                assert_eq!(
                    open(&mut client, &seal(&mut server, b"x"), read).unwrap(),
                    b"x"
                );
            }
        }
    }

    #[test]
    fn a_changed_repeated_or_dropped_record_is_an_error() {
        for at in 0..HEADER + 5 + TAG {
            let (mut client, mut server) = session(Cipher::Aes);
            let mut sealed = [seal(&mut client, b"hello"), seal(&mut client, &[0; 600])].concat();
            sealed[at] ^= 1;
            assert!(open(&mut server, &sealed, 7).is_err(), "byte {at}");
        }
        let (mut client, mut server) = session(Cipher::Aes);
        assert!(open(&mut server, &seal(&mut client, b"twice").repeat(2), 99).is_err());
        seal(&mut server, b"dropped");
        assert!(open(&mut client, &seal(&mut server, b"next"), 99).is_err());
    }

    /// Each end is held against bare Noise, since two ends that never rekey agree too.
    #[test]
    fn both_directions_change_keys_after_2_to_the_20_records() {
        let (
            mut ours,
            Records {
                noise: mut peer, ..
            },
        ) = session(Cipher::fastest());
        let (mut sealed, mut out) = ([0; HEADER + TAG], [0; TAG]);
        for record in 0..=1 << 20 {
            if record == 1 << 20 {
                peer.rekey_incoming();
                peer.rekey_outgoing();
            }
            ours.seal(&[], MAX_PLAIN, &mut sealed).unwrap();
            peer.read_message(&sealed[HEADER..], &mut out).unwrap();
            peer.write_message(&[], &mut sealed[HEADER..]).unwrap();
            assert_eq!(ours.open(&mut &sealed[..], &mut out).unwrap(), Some(0));
        }
    }

    #[test]
    fn handshakes_need_the_key_and_cannot_be_replayed() {
        let (client, hello) = Initiator::new(&KEY, Cipher::Aes).unwrap();
        assert_eq!(respond(&Key([8; 32]), &hello).err(), Some(Error::Key));
        for (at, error) in [(0, Error::Foreign), (1, Error::Key)] {
            let mut changed = hello;
            changed[at] = 2;
            assert_eq!(respond(&KEY, &changed).err(), Some(error));
        }

        let (_, welcome) = respond(&KEY, &hello).unwrap();
        let first_record = seal(&mut client.finish(&welcome).unwrap(), b"open");
        let (mut replayed, _) = respond(&KEY, &hello).unwrap();
        assert!(open(&mut replayed, &first_record, 99).is_err());
        let (other_client, _) = Initiator::new(&KEY, Cipher::Aes).unwrap();
        assert_eq!(other_client.finish(&welcome).err(), Some(Error::Key));
    }
}
