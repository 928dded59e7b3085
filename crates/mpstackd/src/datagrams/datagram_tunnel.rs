//! Carries one client's datagrams: in a session while UDP passes, and otherwise in the tunnel's TCP.

use std::{
    collections::VecDeque,
    future::pending,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use mpstack::{
    Options, Stack,
    datagram::{MAX_DATAGRAM, Port, Session, SessionOptions, Ticket},
};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    Batch,
    frames::{Frames, append_frame, split_frame},
    lock,
    meter::{Meter, Watched},
};
use crate::{cipher::Cipher, config::Duplicates, fair::Device, relay::Framing, tally::Traffic};

/// A datagram that would wait this much longer than a round trip is dropped.
const STALE_AFTER: Duration = Duration::from_millis(150);
const MAX_QUEUED: usize = 512 << 10;
/// So many datagrams are passed on before other tasks get their turn. The driver reads fewer in its own.
const PER_TURN: usize = 512;
const KEEPALIVE: Duration = Duration::from_secs(120);
/// The peer is gone if this long brings no frame, not even a keepalive.
const SILENCE: Duration = Duration::from_secs(300);

/// `cipher` is the channel's.
pub fn session_options(
    options: &Options,
    cipher: Cipher,
    duplicates: Duplicates,
) -> SessionOptions {
    let options = SessionOptions::new(options).cipher(Arc::new(cipher));
    match duplicates.share() {
        Some(share) => options.duplicates(share),
        None => options,
    }
}

pub struct DatagramTunnel {
    session: Option<Watched>,
    meter: Arc<Meter>,
    /// Counts the session's bytes. The channel counts its own.
    traffic: Arc<Traffic>,
    /// Frames for the TCP, and when the first was added.
    queue: Mutex<(BytesMut, Instant)>,
    queued: Notify,
}

/// A datagram tunnel with the channel that it lives by.
pub struct Opened<L> {
    pub(super) datagram_tunnel: Arc<DatagramTunnel>,
    frames: Frames<L>,
}

impl<L: Framing> Opened<L> {
    /// The client's end, on a channel that the server has just granted. `server` lists its addresses.
    pub async fn connect(
        channel: L,
        stack: &Stack,
        server: &[SocketAddr],
        options: &SessionOptions,
        meter: &Arc<Meter>,
    ) -> io::Result<Self> {
        let frames = Frames::new(channel);
        let session = match frames.read().await?.1[..]
            .try_into()
            .map(Ticket::from_bytes)
        {
            Ok(ticket) => Some(stack.connect_datagrams(server, ticket, options).await?),
            Err(_) => None,
        };
        let datagram_tunnel = DatagramTunnel::new(session, meter, Arc::default());
        Ok(Self {
            datagram_tunnel,
            frames,
        })
    }

    /// The server's end. Without a port, datagrams travel in the channel.
    pub async fn accept(
        channel: L,
        port: Option<&Port>,
        options: &SessionOptions,
        meter: &Arc<Meter>,
        traffic: Arc<Traffic>,
    ) -> io::Result<Self> {
        let (session, ticket) = port.map(|port| port.accept(options)).transpose()?.unzip();
        let (frames, ticket) = (Frames::new(channel), ticket.map(|ticket| ticket.to_bytes()));
        frames
            .write_one(0, ticket.as_slice().as_flattened())
            .await?;
        let datagram_tunnel = DatagramTunnel::new(session, meter, traffic);
        Ok(Self {
            datagram_tunnel,
            frames,
        })
    }

    /// Moves datagrams until the channel fails. `deliver` gets those that arrive.
    pub(super) async fn run(&self, deliver: impl Fn(u32, &[u8], &mut Batch)) -> io::Error {
        self.datagram_tunnel.run(&self.frames, deliver).await
    }
}

impl DatagramTunnel {
    fn new(session: Option<Session>, meter: &Arc<Meter>, traffic: Arc<Traffic>) -> Arc<Self> {
        Arc::new(Self {
            session: session.map(|session| meter.watch(session)),
            meter: meter.clone(),
            traffic,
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

    /// Whether the peer may send unasked, so that no link's NAT may forget the session.
    pub fn expect_datagrams(&self, expects: bool) {
        if let Some(Watched { session, .. }) = &self.session {
            session.expect_datagrams(expects);
        }
    }

    /// Never waits.
    pub fn send(&self, device: Device, flow: u32, message: Bytes) {
        self.meter.sent.add(1);
        let is_taken = match self.usable_session() {
            Some(session) => {
                self.traffic.sent.add(message.len() as u64);
                session.send_as(device.tenant(), flow, message).is_ok()
            }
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

    async fn run(
        &self,
        frames: &Frames<impl Framing>,
        deliver: impl Fn(u32, &[u8], &mut Batch),
    ) -> io::Error {
        let deliver = |(flow, message): (u32, Bytes), batch: &mut Batch| {
            if !message.is_empty() {
                self.meter.received.add(1);
                deliver(flow, &message, batch);
            }
        };
        let from_tcp = async {
            loop {
                let frame = timeout(SILENCE, frames.read()).await??;
                deliver(frame, &mut Batch::default());
                tokio::task::coop::consume_budget().await;
            }
        };
        let from_udp = async {
            let Some(Watched { session, .. }) = &self.session else {
                return pending().await;
            };
            let mut batch = Batch::default();
            loop {
                let first = session.recv().await?;
                let others = std::iter::from_fn(|| session.try_recv());
                let mut count = 0;
                for (flow, message) in [first].into_iter().chain(others).take(PER_TURN) {
                    self.traffic.received.add(message.len() as u64);
                    deliver((flow, message), &mut batch);
                    count += 1;
                }
                batch.flush();
                match count {
                    PER_TURN => tokio::task::yield_now().await,
                    _ => tokio::task::coop::consume_budget().await,
                }
            }
        };
        let Err(error): io::Result<std::convert::Infallible> = tokio::select! {
            ended = from_tcp => ended,
            ended = from_udp => ended,
            ended = self.write_to(frames) => ended,
        };
        error
    }

    /// What is written cannot be taken back, so nothing is while earlier writes are overdue.
    async fn write_to(
        &self,
        frames: &Frames<impl Framing>,
    ) -> io::Result<std::convert::Infallible> {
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
