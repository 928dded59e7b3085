//! The Noise handshake: `NNpsk0`, a fresh X25519 exchange authenticated by the shared key.

use snow::{
    Builder, HandshakeState,
    resolvers::{DefaultResolver, FallbackResolver, RingResolver},
};

use super::{
    key::{Key, KeyId},
    records::Records,
};
pub use crate::cipher::Cipher;

/// The one wire version that both ends must speak. Each begins with its own.
pub const VERSION: u8 = 3;
/// An ephemeral public key and a tag.
const NOISE_LEN: usize = 48;

/// The server's first two bytes, if it goes on and if it does not.
pub const ACCEPTED: [u8; 2] = [VERSION, 0];
/// See [`ACCEPTED`].
pub const REFUSED: [u8; 2] = [VERSION, 1];

/// The client's first bytes: version, cipher, the first Noise message and the key's id.
pub type Hello = [u8; 2 + NOISE_LEN + size_of::<KeyId>()];
/// The second Noise message, which follows [`ACCEPTED`].
pub type Welcome = [u8; NOISE_LEN];

/// Why a handshake failed.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The first two bytes are not ours.
    #[error("the peer does not speak the tunnel protocol")]
    Foreign,
    /// They are those of another release.
    #[error(
        "the peer speaks tunnel version {0}, and this end version {VERSION}: run the same release at both ends"
    )]
    Version(u8),
    /// Authentication failed.
    #[error("the peer does not hold our key; do both ends have the same key file?")]
    Key,
    /// The fault is on this side.
    #[error("Noise failed: {0}")]
    Noise(#[from] snow::Error),
}

/// Checks either end's first byte. Text and TLS begin with higher ones.
pub(super) fn check_version(version: u8) -> Result<(), Error> {
    match version {
        VERSION => Ok(()),
        1..16 => Err(Error::Version(version)),
        _ => Err(Error::Foreign),
    }
}

pub(super) fn key_id(hello: &Hello) -> KeyId {
    *hello.last_chunk().expect("a hello ends in it")
}

/// The client's side, between its hello and the server's welcome.
pub struct Initiator(Box<HandshakeState>, Cipher);

impl Initiator {
    /// Begins a handshake.
    pub fn new(key: &Key, cipher: Cipher) -> Result<(Self, Hello), Error> {
        let mut noise = noise(key, cipher, |builder| builder.build_initiator())?;
        let mut hello = [0; size_of::<Hello>()];
        hello[..2].copy_from_slice(&[VERSION, cipher as u8]);
        noise.write_message(&[], &mut hello[2..])?;
        hello[2 + NOISE_LEN..].copy_from_slice(&key.id());
        Ok((Self(Box::new(noise), cipher), hello))
    }

    /// Completes it, which proves that the server holds the key.
    pub fn finish(mut self, welcome: &Welcome) -> Result<Records, Error> {
        self.0
            .read_message(welcome, &mut [])
            .map_err(|_| Error::Key)?;
        Ok(Records::new(self.0.into_transport_mode()?, self.1))
    }
}

/// The server's side. A hello can be a replay: only the first record proves the client.
pub fn respond(key: &Key, hello: &Hello) -> Result<(Records, Welcome), Error> {
    let cipher = [Cipher::Aes, Cipher::ChaCha]
        .into_iter()
        .find(|&cipher| hello[..2] == [VERSION, cipher as u8])
        .ok_or(Error::Foreign)?;
    let mut noise = noise(key, cipher, |builder| builder.build_responder())?;
    noise
        .read_message(&hello[2..][..NOISE_LEN], &mut [])
        .map_err(|_| Error::Key)?;
    let mut welcome = [0; NOISE_LEN];
    noise.write_message(&[], &mut welcome)?;
    Ok((Records::new(noise.into_transport_mode()?, cipher), welcome))
}

fn noise(
    key: &Key,
    cipher: Cipher,
    build: fn(Builder<'_>) -> Result<HandshakeState, snow::Error>,
) -> Result<HandshakeState, snow::Error> {
    let name = match cipher {
        Cipher::Aes => "Noise_NNpsk0_25519_AESGCM_SHA256",
        Cipher::ChaCha => "Noise_NNpsk0_25519_ChaChaPoly_SHA256",
    };
    // The prologue authenticates the two bytes that travel in the clear.
    let prologue = [b"mpstack tunnel".as_slice(), &[VERSION, cipher as u8]].concat();
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    let builder = Builder::with_resolver(name.parse()?, Box::new(resolver));
    build(builder.psk(0, &key.0)?.prologue(&prologue)?)
}
