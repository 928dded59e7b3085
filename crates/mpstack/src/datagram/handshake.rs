//! How a [`Socket`](super::Socket) gets its ticket: Noise's `NNpsk0` on a stream.

use std::io;

use snow::{Builder, HandshakeState};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Ticket;
use crate::Stream;

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
const PROLOGUE: &[u8] = b"mpstack datagram socket 1";
/// An ephemeral key and a tag. The answer also has the ticket.
const HELLO_LEN: usize = 48;
const ANSWER_LEN: usize = HELLO_LEN + 32;

fn builder(key: &[u8; 32]) -> Result<Builder<'_>, snow::Error> {
    Builder::new(PATTERN.parse()?)
        .psk(0, key)?
        .prologue(PROLOGUE)
}

fn wrong_key<E>(_: E) -> io::Error {
    let message = "the peer is no datagram socket with the same key";
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}

pub(super) async fn request(stream: &mut Stream, key: &[u8; 32]) -> io::Result<Ticket> {
    let noise = builder(key).and_then(Builder::build_initiator);
    let mut noise = noise.map_err(io::Error::other)?;
    let (mut hello, mut answer, mut ticket) = ([0; HELLO_LEN], [0; ANSWER_LEN], [0; 32]);
    (noise.write_message(&[], &mut hello)).map_err(io::Error::other)?;
    stream.write_all(&hello).await?;
    match stream.read_exact(&mut answer).await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(wrong_key(error)),
        result => result,
    }?;
    (noise.read_message(&answer, &mut ticket)).map_err(wrong_key)?;
    Ok(Ticket::from_bytes(ticket))
}

/// A hello that was made with the key. It may be a replay, whose sender cannot read the answer.
pub(super) struct Request(HandshakeState);

impl Request {
    pub async fn read(stream: &mut Stream, key: &[u8; 32]) -> io::Result<Self> {
        let mut hello = [0; HELLO_LEN];
        stream.read_exact(&mut hello).await?;
        let noise = builder(key).and_then(Builder::build_responder);
        let mut noise = noise.map_err(io::Error::other)?;
        noise.read_message(&hello, &mut []).map_err(wrong_key)?;
        Ok(Self(noise))
    }

    pub async fn answer(mut self, stream: &mut Stream, ticket: Ticket) -> io::Result<()> {
        let mut answer = [0; ANSWER_LEN];
        (self.0.write_message(&ticket.to_bytes(), &mut answer)).map_err(io::Error::other)?;
        stream.write_all(&answer).await
    }
}
