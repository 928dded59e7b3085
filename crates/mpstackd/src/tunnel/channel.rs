//! One multipath connection that speaks the tunnel's records.

use std::{
    future::poll_fn,
    io, mem,
    pin::pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use mpstack::{Control, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    gauge::{Gauge, Gauges, active_subflows},
    handshake::{self, Cipher, Initiator, Welcome},
    key::Key,
    message::{self, Answer, ClientId, Command, Visitor},
    offer::Offer,
    records::{MAX_PLAIN, MAX_SEALED, Records, sealed_size},
    registry::{Enrolment, Registry},
};
use crate::relay::{Buffer, CHUNK, Framing};

/// The peer holds a record until it is whole, so a flow with a small share of the links sends short ones.
const RECORDS_PER_BUFFER: usize = 12;
const MIN_RECORD: usize = 2048;

pub struct Channel {
    stream: Stream,
    records: Box<Records>,
    /// Ciphertext not yet opened, newest first.
    unopened: Vec<Bytes>,
    /// The flow's end has been opened, behind data that is reported first.
    end_waits: bool,
    enrolment: Option<Enrolment>,
}

/// Resets a stream, unless it is taken out first.
pub struct ResetOnDrop(pub Option<Control>);

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(Control::abort);
    }
}

impl Channel {
    /// The client's side of the handshake.
    pub async fn initiate(mut stream: Stream, key: &Key, client: ClientId) -> io::Result<Self> {
        let (initiator, hello) =
            Initiator::new(key, Cipher::fastest()).map_err(io::Error::other)?;
        stream.write_all(&hello).await?;
        let mut verdict = [0; 2];
        // Versions 1 and 2 close without a word.
        stream.read_exact(&mut verdict).await.map_err(|_| {
            io::Error::other(format!(
                "the server broke off the handshake, as one does whose tunnel version is below this end's {}: run the same release at both ends",
                handshake::VERSION
            ))
        })?;
        handshake::check_version(verdict[0]).map_err(io::Error::other)?;
        if verdict != handshake::ACCEPTED {
            return Err(io::Error::other(handshake::Error::Key));
        }
        let mut welcome = [0; size_of::<Welcome>()];
        stream.read_exact(&mut welcome).await?;
        let records = initiator.finish(&welcome).map_err(io::Error::other)?;
        let mut channel = Self::new(stream, records);
        channel.send(&client).await?;
        Ok(channel)
    }

    pub fn new(stream: Stream, records: Records) -> Self {
        Self {
            stream,
            records: records.into(),
            unopened: Vec::new(),
            end_waits: false,
            enrolment: None,
        }
    }

    pub fn enrol(&mut self, registry: &Registry) {
        self.enrolment = Some(registry.enrol(self.stream.control()));
    }

    pub fn cipher(&self) -> Cipher {
        self.records.cipher
    }

    /// For a channel whose peer has nothing to say, so that anything to read is a close or a reset.
    pub async fn broken(&self) {
        poll_fn(|cx| self.stream.poll_read_bytes(cx, 1)).await.ok();
    }

    /// Takes nothing away from the next read.
    pub async fn readable(&mut self) {
        poll_fn(|cx| self.poll_fill(cx, MAX_SEALED)).await.ok();
    }

    pub fn is_broken(&self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        pin!(self.broken()).poll(&mut cx).is_ready()
    }

    pub(super) async fn client_id(&mut self) -> io::Result<ClientId> {
        self.receive(|record| record.try_into().ok()).await
    }

    pub async fn ping(&mut self) -> io::Result<()> {
        self.ask(&Command::Ping).await.map(drop)
    }

    pub(super) async fn ask(&mut self, message: &Command) -> io::Result<Answer> {
        self.send(&message.encode()).await?;
        self.receive(message::decode_answer).await
    }

    pub async fn ask_for_gauges(
        &mut self,
        metered: Vec<(u8, mpstack::Reserve)>,
    ) -> io::Result<Gauges> {
        self.send(&Command::Gauge { metered }.encode()).await?;
        self.receive(Gauges::decode).await
    }

    pub async fn send_gauges(&mut self, has_new_offer: bool) -> io::Result<()> {
        let links = active_subflows(&self.stream)
            .iter()
            .map(Gauge::from)
            .collect();
        self.send(
            &Gauges {
                links,
                has_new_offer,
            }
            .encode(),
        )
        .await
    }

    pub async fn announce(&mut self, visitor: Visitor) -> io::Result<()> {
        self.send(&visitor.encode()).await
    }

    pub async fn next_visitor(&mut self) -> io::Result<Visitor> {
        self.receive(Visitor::decode).await
    }

    pub async fn ask_for_offer(&mut self) -> io::Result<Offer> {
        self.send(&Command::Describe.encode()).await?;
        let offer = self.receive(Offer::decode).await?;
        Ok(offer.seen_from(self.stream.peer_addr().ip()))
    }

    pub(super) async fn next_message(&mut self) -> io::Result<Command> {
        self.receive(Command::decode).await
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
        let buffer = (plain.len() > MIN_RECORD).then(|| self.stream.control().send_buffer_size());
        let most = buffer.and_then(Result::ok).unwrap_or(0) / RECORDS_PER_BUFFER;
        let len = (self.records).seal(plain, most.clamp(MIN_RECORD, MAX_PLAIN), &mut sealed)?;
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

impl Framing for Channel {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn wire_size(size: u64) -> u64 {
        sealed_size(size)
    }

    fn encode(&mut self, data: Bytes) -> io::Result<Bytes> {
        if let Some(enrolment) = &self.enrolment {
            enrolment.traffic().sent.add(data.len() as u64);
        }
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
                if let Some(enrolment) = &self.enrolment {
                    enrolment.traffic().received.add(filled as u64);
                }
                out.push(plain.into_bytes(filled));
                return Poll::Ready(Ok(filled));
            }
        }
        Poll::Ready(Ok(0))
    }
}
