//! One multipath connection that speaks the tunnel's records.

use std::{
    future::poll_fn,
    io, mem,
    pin::pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use mpstack::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    greeting::{Introduction, Offer},
    handshake::{self, Cipher, Hello, Initiator, Welcome},
    key::Key,
    message::{self, Answer, Message, Request},
    records::{MAX_SEALED, Records, sealed_size},
    roster::{Enrolment, Roster},
};
use crate::relay::{Buffer, CHUNK, Link};

pub struct Channel {
    stream: Stream,
    records: Box<Records>,
    /// Ciphertext not yet opened, newest first.
    unopened: Vec<Bytes>,
    /// The flow's end has been opened, behind data that is reported first.
    end_waits: bool,
    is_introduced: bool,
    _enrolment: Enrolment,
}

impl Channel {
    pub async fn initiate(mut stream: Stream, key: &Key, roster: &Roster) -> io::Result<Self> {
        let (initiator, hello) =
            Initiator::new(key, Cipher::fastest()).map_err(io::Error::other)?;
        stream.write_all(&hello).await?;
        let mut welcome = [0; size_of::<Welcome>()];
        stream.read_exact(&mut welcome).await.map_err(|error| {
            let hint = "do both ends have the same key file and release?";
            io::Error::new(
                error.kind(),
                format!("the server broke off the handshake; {hint}"),
            )
        })?;
        Ok(Self::new(
            stream,
            initiator.finish(&welcome).map_err(io::Error::other)?,
            roster,
        ))
    }

    /// Borrows the stream, so that the caller can reset it if this fails or takes too long.
    pub async fn respond(stream: &mut Stream, key: &Key) -> io::Result<Box<Records>> {
        let mut hello = [0; size_of::<Hello>()];
        stream.read_exact(&mut hello).await?;
        let (records, welcome) = handshake::respond(key, &hello).map_err(io::Error::other)?;
        let records = Box::new(records);
        stream.write_all(&welcome).await?;
        Ok(records)
    }

    pub fn new(stream: Stream, records: impl Into<Box<Records>>, roster: &Roster) -> Self {
        Self {
            _enrolment: roster.enrol(stream.control()),
            stream,
            records: records.into(),
            unopened: Vec::new(),
            end_waits: false,
            is_introduced: false,
        }
    }

    /// A change of key resets the channels on the roster, and this one may have just missed that.
    pub fn unless_revoked(self, used: &Key, current: &Key) -> io::Result<Self> {
        if used != current {
            self.stream.abort();
            return Err(io::Error::other("the key changed during the handshake"));
        }
        Ok(self)
    }

    /// For an idle channel at a client. A server says nothing unasked, so anything to read is a
    /// close or a reset.
    pub async fn broken(&self) {
        poll_fn(|cx| self.stream.poll_read_bytes(cx, 1)).await.ok();
    }

    pub fn is_broken(&self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        pin!(self.broken()).poll(&mut cx).is_ready()
    }

    pub fn is_introduced(&self) -> bool {
        self.is_introduced
    }

    pub async fn introduce(&mut self, introduction: &Introduction) -> io::Result<()> {
        self.is_introduced = true;
        self.send(&Message::Introduce(*introduction).encode()).await
    }

    pub async fn ask(&mut self, request: &Request) -> io::Result<Answer> {
        self.send(&request.encode()).await?;
        self.receive(message::decode_answer).await
    }

    pub async fn ask_for_offer(&mut self) -> io::Result<Offer> {
        self.send(&Message::Describe.encode()).await?;
        self.receive(Offer::decode).await
    }

    pub(super) async fn next_message(&mut self) -> io::Result<Message> {
        self.receive(Message::decode).await
    }

    pub async fn answer(&mut self, answer: Answer) -> io::Result<()> {
        self.send(&message::encode_answer(answer)).await
    }

    pub async fn offer(&mut self, offer: &Offer) -> io::Result<()> {
        self.send(&offer.encode()).await
    }

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let mut sealed = self.seal(message)?;
        self.stream.write_bytes(&mut sealed).await
    }

    async fn receive<T>(&mut self, decode: fn(&[u8]) -> Option<T>) -> io::Result<T> {
        poll_fn(|cx| {
            loop {
                ready!(self.poll_fill(cx, MAX_SEALED))?;
                let mut plain = Buffer::take();
                if let Some(len) = self.open_next(&mut plain)? {
                    let malformed = || io::Error::other("the peer sent an unknown tunnel message");
                    return Poll::Ready(decode(&plain[..len]).ok_or_else(malformed));
                }
            }
        })
        .await
    }

    fn seal(&mut self, plain: &[u8]) -> io::Result<Bytes> {
        let mut sealed = Buffer::take();
        let len = self.records.seal(plain, &mut sealed)?;
        Ok(sealed.into_bytes(len))
    }

    /// Waits for ciphertext. Anyone on the path can end the stream, so only a record ends a flow.
    fn poll_fill(&mut self, cx: &mut Context<'_>, limit: usize) -> Poll<io::Result<()>> {
        if self.unopened.is_empty() {
            let limit = limit.min(CHUNK - 2 * MAX_SEALED);
            if ready!(self.stream.poll_read_chunks(cx, &mut self.unopened, limit))? == 0 {
                return Poll::Ready(Err(io::Error::new(
                    io::ErrorKind::ConnectionAborted,
                    "the tunnel was closed",
                )));
            }
            self.unopened.reverse();
        }
        Poll::Ready(Ok(()))
    }

    /// Opens the next record, if all of it has been read.
    fn open_next(&mut self, out: &mut [u8]) -> io::Result<Option<usize>> {
        while let Some(chunk) = self.unopened.last_mut() {
            let mut rest = &chunk[..];
            let opened = self.records.open(&mut rest, out)?;
            chunk.advance(chunk.len() - rest.len());
            self.unopened.pop_if(|chunk| chunk.is_empty());
            if opened.is_some() {
                return Ok(opened);
            }
        }
        Ok(None)
    }
}

impl Link for Channel {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn wire_size(size: u64) -> u64 {
        sealed_size(size)
    }

    fn encode(&mut self, data: Bytes) -> io::Result<Bytes> {
        self.seal(&data)
    }

    fn encode_end(&mut self) -> io::Result<Bytes> {
        self.seal(&[])
    }

    fn poll_decode(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        while !mem::take(&mut self.end_waits) {
            ready!(self.poll_fill(cx, limit))?;
            // One fill and the record that it completes always fit, with room for a tag.
            let (mut plain, mut filled) = (Buffer::take(), 0);
            while !self.end_waits
                && let Some(len) = self.open_next(&mut plain[filled..])?
            {
                filled += len;
                self.end_waits = len == 0;
            }
            if filled > 0 {
                out.push(plain.into_bytes(filled));
                return Poll::Ready(Ok(filled));
            }
        }
        Poll::Ready(Ok(0))
    }
}
