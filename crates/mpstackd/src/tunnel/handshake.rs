//! The Noise handshake: `NNpsk0`, a fresh X25519 exchange authenticated by the shared key.

use snow::{
    Builder, HandshakeState,
    resolvers::{DefaultResolver, FallbackResolver, RingResolver},
};

use super::{key::Key, records::Records};
pub use crate::cipher::Cipher;

/// An ephemeral public key and a tag.
const NOISE_LEN: usize = 48;

/// The client's first bytes: version, cipher and the first Noise message.
pub type Hello = [u8; 2 + NOISE_LEN];
/// The server's first bytes: the second Noise message.
pub type Welcome = [u8; NOISE_LEN];

/// Why a handshake failed.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The first two bytes are not ours.
    #[error("the peer speaks no version of the tunnel protocol that we know")]
    Version,
    /// Authentication failed.
    #[error("the peer does not hold our key")]
    Key,
    /// The fault is on this side.
    #[error("Noise failed: {0}")]
    Noise(#[from] snow::Error),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    /// The messages are only ping and open.
    Unnamed = 1,
    /// The key's id follows the hello.
    Named = 2,
}

/// The client's side, between its hello and the server's welcome.
pub struct Initiator(Box<HandshakeState>, Cipher);

impl Initiator {
    /// Begins a handshake in version 1.
    pub fn new(key: &Key, cipher: Cipher) -> Result<(Self, Hello), Error> {
        Self::in_version(Version::Unnamed, key, cipher)
    }

    pub(crate) fn in_version(
        version: Version,
        key: &Key,
        cipher: Cipher,
    ) -> Result<(Self, Hello), Error> {
        let mut noise = noise(version, key, cipher, |builder| builder.build_initiator())?;
        let mut hello = [0; size_of::<Hello>()];
        hello[..2].copy_from_slice(&[version as u8, cipher as u8]);
        noise.write_message(&[], &mut hello[2..])?;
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

/// The server's side, in version 1. A hello can be a replay: only the first record proves the client.
pub fn respond(key: &Key, hello: &Hello) -> Result<(Records, Welcome), Error> {
    respond_in(Version::Unnamed, key, hello)
}

pub(crate) fn respond_in(
    version: Version,
    key: &Key,
    hello: &Hello,
) -> Result<(Records, Welcome), Error> {
    let cipher = [Cipher::Aes, Cipher::ChaCha]
        .into_iter()
        .find(|&cipher| hello[..2] == [version as u8, cipher as u8])
        .ok_or(Error::Version)?;
    let mut noise = noise(version, key, cipher, |builder| builder.build_responder())?;
    noise
        .read_message(&hello[2..], &mut [])
        .map_err(|_| Error::Key)?;
    let mut welcome = [0; NOISE_LEN];
    noise.write_message(&[], &mut welcome)?;
    Ok((Records::new(noise.into_transport_mode()?, cipher), welcome))
}

fn noise(
    version: Version,
    key: &Key,
    cipher: Cipher,
    build: fn(Builder<'_>) -> Result<HandshakeState, snow::Error>,
) -> Result<HandshakeState, snow::Error> {
    let name = match cipher {
        Cipher::Aes => "Noise_NNpsk0_25519_AESGCM_SHA256",
        Cipher::ChaCha => "Noise_NNpsk0_25519_ChaChaPoly_SHA256",
    };
    // The prologue authenticates the two bytes that travel in the clear.
    let prologue = [b"mpstack tunnel".as_slice(), &[version as u8, cipher as u8]].concat();
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    let builder = Builder::with_resolver(name.parse()?, Box::new(resolver));
    build(builder.psk(0, &key.0)?.prologue(&prologue)?)
}
