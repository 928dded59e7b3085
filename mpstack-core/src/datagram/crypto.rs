//! Packet protection: one key for each direction of each path, renewed as in RFC 9001 section 6.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hmac_sha256::HKDF;
use mpstack_sched::Instant;

use super::Rejection;
use super::wire::{HEADER_LEN, TAG_LEN};

/// A key protects this many packet numbers: half of AES-GCM's limit (RFC 9001 6.6).
const EPOCH_PACKETS: u64 = 1 << 22;
/// And it is renewed after this long, as in WireGuard, so that a stolen key opens little.
const EPOCH_TIME: Duration = Duration::from_secs(120);

/// An AEAD with 256-bit keys, 96-bit nonces and 128-bit tags, such as ChaCha20-Poly1305.
pub trait Cipher: Send + Sync {
    /// Prepares a key for use.
    fn key(&self, key: &[u8; 32]) -> Box<dyn PacketKey>;
}

/// One key of a [`Cipher`].
pub trait PacketKey: Send {
    /// Encrypts `payload` in place, and returns the tag over it and `header`.
    fn seal(&self, nonce: [u8; 12], header: &[u8], payload: &mut [u8]) -> [u8; 16];

    /// Decrypts `payload` in place. Returns whether the tag is right.
    fn open(&self, nonce: [u8; 12], header: &[u8], payload: &mut [u8], tag: [u8; 16]) -> bool;
}

/// The secret from which both ends of one session derive their keys.
///
/// Make it from fresh randomness, and pass it only through an encrypted channel. Using the same
/// bytes for a second session repeats nonces, which breaks the encryption of both.
pub struct Ticket([u8; 32]);

impl Ticket {
    /// Takes the secret.
    pub fn from_bytes(secret: [u8; 32]) -> Self {
        Self(secret)
    }

    /// The secret, for the other end.
    pub fn to_bytes(&self) -> [u8; 32] {
        self.0
    }

    /// The number by which this session's packets name it.
    pub fn session_id(&self) -> u32 {
        u32::from_be_bytes(expand(&self.0, b"id"))
    }

    /// The first secret of what one end sends on a path.
    pub(super) fn secret(&self, from_client: bool, slot: u8) -> [u8; 32] {
        let sender = if from_client { b'c' } else { b's' };
        expand(&self.0, &[sender, slot])
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Ticket").finish_non_exhaustive()
    }
}

/// HKDF-SHA256 (RFC 5869).
fn expand<const N: usize>(secret: &[u8; 32], label: &[u8]) -> [u8; N] {
    let mut output = [0; N];
    HKDF::expand(
        &mut output,
        HKDF::extract(b"mpstack datagrams 2", secret),
        label,
    );
    output
}

fn nonce(number: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&number.to_be_bytes());
    nonce
}

/// Gives the keys of successive epochs. Earlier ones cannot be had from it.
struct KeyChain {
    cipher: Arc<dyn Cipher>,
    secret: [u8; 32],
}

impl KeyChain {
    fn next_key(&mut self) -> Box<dyn PacketKey> {
        let key = self.cipher.key(&expand(&self.secret, b"key"));
        self.secret = expand(&self.secret, b"next");
        key
    }
}

/// Numbers and protects what leaves on one path.
pub(super) struct Sealer {
    chain: KeyChain,
    key: Box<dyn PacketKey>,
    epoch: u64,
    epoch_began: Instant,
    next_number: u64,
}

impl Sealer {
    pub fn new(now: Instant, cipher: Arc<dyn Cipher>, secret: [u8; 32]) -> Self {
        let mut chain = KeyChain { cipher, secret };
        Self {
            key: chain.next_key(),
            chain,
            epoch: 0,
            epoch_began: now,
            next_number: 0,
        }
    }

    /// The peer has packet `number`. Only then may its epoch end early, or we could get two ahead.
    pub fn on_acknowledged(&mut self, now: Instant, number: u64) {
        if number / EPOCH_PACKETS == self.epoch && now.since(self.epoch_began) >= EPOCH_TIME {
            self.next_number = (self.epoch + 1) * EPOCH_PACKETS;
        }
    }

    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    /// Protects a packet whose header has [`Self::next_number`].
    pub fn seal(&mut self, now: Instant, packet: &mut Vec<u8>) {
        if self.next_number / EPOCH_PACKETS > self.epoch {
            self.key = self.chain.next_key();
            (self.epoch, self.epoch_began) = (self.epoch + 1, now);
        }
        let (header, payload) = packet.split_at_mut(HEADER_LEN);
        let tag = self.key.seal(nonce(self.next_number), header, payload);
        packet.extend(tag);
        self.next_number += 1;
    }
}

/// Checks and decrypts what arrives on one path.
pub(super) struct Opener {
    chain: KeyChain,
    epoch: u64,
    previous: Option<Box<dyn PacketKey>>,
    current: Box<dyn PacketKey>,
    /// Made ahead, so that a forged packet costs no derivation.
    next: Box<dyn PacketKey>,
}

impl Opener {
    pub fn new(cipher: Arc<dyn Cipher>, secret: [u8; 32]) -> Self {
        let mut chain = KeyChain { cipher, secret };
        Self {
            current: chain.next_key(),
            next: chain.next_key(),
            previous: None,
            epoch: 0,
            chain,
        }
    }

    /// Returns the payload of a packet whose header has `number`.
    pub fn open<'a>(&mut self, number: u64, packet: &'a mut [u8]) -> Result<&'a [u8], Rejection> {
        let (header, rest) =
            (packet.split_at_mut_checked(HEADER_LEN)).ok_or(Rejection::Truncated)?;
        let (payload, tag) =
            (rest.split_last_chunk_mut::<TAG_LEN>()).ok_or(Rejection::Truncated)?;
        let epoch = number / EPOCH_PACKETS;
        let key = match (epoch as i64 - self.epoch as i64, &self.previous) {
            (-1, Some(previous)) => previous,
            (0, _) => &self.current,
            (1, _) => &self.next,
            (..0, _) => return Err(Rejection::Replayed),
            _ => return Err(Rejection::Forged),
        };
        if !key.open(nonce(number), header, payload, *tag) {
            return Err(Rejection::Forged);
        }
        if epoch > self.epoch {
            let current = std::mem::replace(&mut self.next, self.chain.next_key());
            self.previous = Some(std::mem::replace(&mut self.current, current));
            self.epoch = epoch;
        }
        Ok(payload)
    }
}
