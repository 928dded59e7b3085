//! Carries one client's datagrams: in a session while UDP passes, and otherwise in the tunnel's TCP.

use std::{
    collections::VecDeque,
    future::{pending, poll_fn},
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use mpstack::{
    Control,
    datagram::{MAX_DATAGRAM, Session},
};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    lock,
    meter::{Meter, Metered},
};
use crate::relay::{CHUNK, Link};

/// The length and the flow.
const FRAME_HEADER: usize = 8;
/// A datagram that would wait this much longer than a round trip is dropped.
const STALE_AFTER: Duration = Duration::from_millis(150);
const MAX_QUEUED: usize = 512 << 10;
const KEEPALIVE: Duration = Duration::from_secs(120);
/// The peer is gone if this long brings no frame, not even a keepalive.
const SILENCE: Duration = Duration::from_secs(300);

pub struct Conduit {
    session: Option<Metered>,
    meter: Arc<Meter>,
    /// Frames for the TCP, and when the first was added.
    queue: Mutex<(BytesMut, Instant)>,
    queued: Notify,
}

/// Frames on a channel of the tunnel. An empty one is a keepalive.
pub struct Frames<L> {
    link: Mutex<L>,
    control: Control,
    unread: Mutex<BytesMut>,
}

impl<L: Link> Frames<L> {
    pub fn new(link: L) -> Self {
        Self {
            control: link.stream().control().clone(),
            link: link.into(),
            unread: Mutex::default(),
        }
    }

    pub async fn read(&self) -> io::Result<(u32, Bytes)> {
        loop {
            if let Some(frame) = split_frame(&mut lock(&self.unread))? {
                return Ok(frame);
            }
            let mut chunks = Vec::new();
            if poll_fn(|cx| lock(&self.link).poll_decode(cx, &mut chunks, CHUNK)).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            lock(&self.unread).extend(chunks);
        }
    }

    pub async fn write_one(&self, flow: u32, payload: &[u8]) -> io::Result<()> {
        let mut frame = BytesMut::new();
        append_frame(&mut frame, flow, payload);
        self.write(frame.freeze()).await
    }

    async fn write(&self, mut frames: Bytes) -> io::Result<()> {
        while !frames.is_empty() {
            let part = frames.split_to(frames.len().min(CHUNK));
            let mut sealed = lock(&self.link).encode(part)?;
            while !sealed.is_empty() {
                poll_fn(|cx| lock(&self.link).stream().poll_write_bytes(cx, &mut sealed)).await?;
            }
        }
        Ok(())
    }
}

/// Nobody wants what is still on its way.
impl<L> Drop for Frames<L> {
    fn drop(&mut self) {
        self.control.abort();
    }
}

fn append_frame(out: &mut BytesMut, flow: u32, payload: &[u8]) {
    out.put_u32(payload.len() as u32);
    out.put_u32(flow);
    out.put_slice(payload);
}

/// Takes the first frame from `input`, if all of it is there.
pub fn split_frame(input: &mut BytesMut) -> io::Result<Option<(u32, Bytes)>> {
    let Some(mut header) = input.get(..FRAME_HEADER) else {
        return Ok(None);
    };
    let (length, flow) = (header.get_u32() as usize, header.get_u32());
    if length > MAX_DATAGRAM {
        return Err(io::Error::other(
            "the peer sent a datagram that is too long",
        ));
    }
    let end = FRAME_HEADER + length;
    Ok((input.len() >= end).then(|| (flow, input.split_to(end).freeze().slice(FRAME_HEADER..))))
}

impl Conduit {
    pub fn new(session: Option<Session>, meter: &Arc<Meter>) -> Arc<Self> {
        Arc::new(Self {
            session: session.map(|session| meter.watch(session)),
            meter: meter.clone(),
            queue: Mutex::new((BytesMut::new(), Instant::now())),
            queued: Notify::new(),
        })
    }

    fn usable_session(&self) -> Option<&Session> {
        let session = &*self.session.as_ref()?.session;
        session.is_usable().then_some(session)
    }

    pub fn is_on_udp(&self) -> bool {
        self.usable_session().is_some()
    }

    /// Never waits.
    pub fn send(&self, flow: u32, message: Bytes) {
        self.meter.sent.add(1);
        let is_taken = match self.usable_session() {
            Some(session) => session.send(flow, message).is_ok(),
            None => self.enqueue(flow, &message),
        };
        self.meter.stale.add((!is_taken).into());
    }

    /// Sends a keepalive, to which a peer that has forgotten the channel answers with a reset.
    pub fn probe(&self) {
        self.enqueue(0, &[]);
    }

    fn enqueue(&self, flow: u32, message: &[u8]) -> bool {
        let (frames, since) = &mut *lock(&self.queue);
        if frames.is_empty() {
            *since = Instant::now();
        }
        let fits = message.len() <= MAX_DATAGRAM && frames.len() < MAX_QUEUED;
        if fits {
            append_frame(frames, flow, message);
            self.queued.notify_one();
        }
        fits
    }

    /// Moves datagrams until the channel fails. `deliver` gets those that arrive.
    pub async fn run(&self, frames: Frames<impl Link>, deliver: impl Fn(u32, &[u8])) -> io::Error {
        let deliver = |(flow, message): (u32, Bytes)| {
            if !message.is_empty() {
                self.meter.received.add(1);
                deliver(flow, &message);
            }
        };
        let from_tcp = async {
            loop {
                deliver(timeout(SILENCE, frames.read()).await??);
                tokio::task::coop::consume_budget().await;
            }
        };
        let from_udp = async {
            let Some(Metered { session, .. }) = &self.session else {
                return pending().await;
            };
            loop {
                deliver(session.recv().await?);
                tokio::task::coop::consume_budget().await;
            }
        };
        let Err(error): io::Result<std::convert::Infallible> = tokio::select! {
            ended = from_tcp => ended,
            ended = from_udp => ended,
            ended = self.write_to(&frames) => ended,
        };
        error
    }

    /// What is written cannot be taken back, so nothing is while earlier writes are overdue.
    async fn write_to(&self, frames: &Frames<impl Link>) -> io::Result<std::convert::Infallible> {
        // Where each write ended on the stream, and when it was made.
        let mut writes: VecDeque<(u64, Instant)> = VecDeque::new();
        let mut written_at = Instant::now();
        loop {
            tokio::time::timeout_at(written_at + KEEPALIVE, self.queued.notified())
                .await
                .ok();
            let (mut batch, since) = {
                let (queued, since) = &mut *lock(&self.queue);
                (queued.split(), *since)
            };
            let stats = frames.control.stats()?;
            while writes
                .pop_front_if(|(end, _)| *end <= stats.bytes_acked)
                .is_some()
            {}
            let rtt = stats.subflows.iter().map(|subflow| subflow.min_rtt).max();
            let patience = rtt.unwrap_or_default() + STALE_AFTER;
            let is_overdue = writes
                .front()
                .is_some_and(|(_, at)| at.elapsed() > patience);

            let mut counted = batch.clone();
            let count = std::iter::from_fn(|| split_frame(&mut counted).ok()?)
                .filter(|(_, message)| !message.is_empty())
                .count() as u64;
            if is_overdue || since.elapsed() > STALE_AFTER {
                self.meter.stale.add(count);
                batch.clear();
            } else {
                self.meter.in_tcp.add(count);
            }
            if batch.is_empty() && written_at.elapsed() >= KEEPALIVE {
                append_frame(&mut batch, 0, &[]);
            }
            if !batch.is_empty() {
                written_at = Instant::now();
                frames.write(batch.freeze()).await?;
                writes.push_back((frames.control.stats()?.bytes_written, written_at));
            }
        }
    }
}
