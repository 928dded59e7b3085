//! Turning the packets of a device into flows, as their far end would.
//!
//! It needs nothing of the host but that device, so it serves a router's LAN and the VPN interface
//! of a phone alike.

mod incoming;
mod path_mtu;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use mpstack_core::{Endpoint, EndpointConfig};
use mpstack_tun::{Captured, Ends, Protocol, Syn};
use tokio::sync::{Mutex, mpsc};

use crate::wire::Wire;
use crate::worker::{Clock, Datagram, Sorter, Worker, Workers};
use crate::{CongestionControl, Options, SchedulerKind, Stack, Stream, lock, shut_down};
pub use incoming::Incoming;
use path_mtu::PathMtus;

/// What may wait for the inner end beyond its window: a millisecond at a gigabit.
const MAX_UNSENT: usize = 128 << 10;
/// The first window: a sender's initial one (RFC 6928). More would let an uploader run seconds ahead of slow links.
const RECEIVE_BUFFER: usize = 16 << 10;
/// A connection that we accept is probed after three of these. That is less than the minute for
/// which conntrack remembers one that is half closed.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// A source and sink of IP packets, such as a TUN device.
pub trait Device: Send + 'static {
    /// Reads one packet into `buffer`, and returns its length.
    fn poll_receive(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>>;

    /// Writes one packet, or drops it. It must not wait.
    fn send(&mut self, packet: &[u8]) -> io::Result<()>;
}

/// What lies between the device and the flows' inner ends.
pub(crate) trait Inside: Send + Sync {
    /// Precedes a packet that answers `flow`.
    fn admit(&self, _flow: Ends) {}

    /// Precedes a SYN from the outer end.
    fn admit_inbound(&self, _flow: Ends) {}

    /// Calls `send`, which turns `flow` down.
    fn admit_briefly(&self, _flow: Ends, send: &mut dyn FnMut()) {
        send();
    }

    fn mtu(&self) -> usize;
}

/// A device that leads straight to the inner ends.
pub(crate) struct Mtu(pub u16);

impl Inside for Mtu {
    fn mtu(&self) -> usize {
        // RFC 8200 5.
        self.0.max(1280).into()
    }
}

/// The TCP connections, UDP and ping that arrive on a device. Dropping it resets them.
pub struct Flows {
    shared: Arc<Shared>,
    requests: Mutex<mpsc::UnboundedReceiver<Syn>>,
    datagrams: Mutex<mpsc::Receiver<Datagram>>,
    path_mtus: std::sync::Mutex<PathMtus>,
    last_id: AtomicU32,
}

struct Shared {
    stack: Stack,
    workers: Workers,
    inside: Box<dyn Inside>,
    options: Options,
}

impl Flows {
    pub(crate) fn start(
        stack: Stack,
        wire: Wire,
        clock: Clock,
        inside: impl Inside + 'static,
    ) -> io::Result<Self> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed)?;
        let endpoint = Endpoint::new(EndpointConfig::default(), seed);
        let (sorter, requests, datagrams) = Sorter::new();
        let workers = Workers::start_sorting(endpoint, wire, clock, sorter)?;
        stack.share_memory(&workers);
        // Of our controllers, only this one fills a WiFi that has both loss and jitter.
        let options = Options::default()
            .multipath(false)
            .scheduler(SchedulerKind::MinRtt)
            .congestion_control(CongestionControl::LowQueue)
            .unsent_limit(MAX_UNSENT)
            .receive_buffer(RECEIVE_BUFFER)
            .keepalive(KEEPALIVE);
        Ok(Self {
            shared: Arc::new(Shared {
                stack,
                workers,
                inside: Box::new(inside),
                options,
            }),
            requests: requests.into(),
            datagrams: datagrams.into(),
            path_mtus: Default::default(),
            last_id: AtomicU32::new(0),
        })
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn workers(&self) -> &Workers {
        &self.shared.workers
    }

    /// Returns the next connection that an inner end asks for. Nothing has answered it yet.
    /// Cancel-safe.
    pub async fn accept(&self) -> io::Result<Incoming> {
        let syn = self.requests.lock().await.recv().await;
        Ok(Incoming::new(
            syn.ok_or_else(shut_down)?,
            self.shared.clone(),
        ))
    }

    /// Connects to `inner` as if from `outer`, which may be any address of its family.
    pub async fn connect(&self, outer: SocketAddr, inner: SocketAddr) -> io::Result<Stream> {
        let Shared { stack, options, .. } = &*self.shared;
        let (worker, options) = (
            self.shared.worker(),
            options.clone().keepalive(3 * KEEPALIVE),
        );
        let open = |endpoint: &mut Endpoint, now| {
            let id = endpoint.connect_from(now, outer, inner, options.config)?;
            self.shared.inside.admit_inbound(Ends {
                protocol: Protocol::Tcp,
                inner,
                outer,
            });
            Ok(id)
        };
        let id = worker.update(|state, now| state.open(|endpoint| open(endpoint, now)))?;
        let mut stream = Stream::new(stack.clone(), worker.clone(), id);
        poll_fn(|cx| stream.poll_connected(cx)).await?;
        Ok(stream)
    }

    /// Calls `take` with each datagram, put together from its fragments, until the device fails.
    /// Cancel-safe.
    pub async fn for_each_datagram(&self, mut take: impl FnMut(Captured<'_>)) -> io::Error {
        let mut datagrams = self.datagrams.lock().await;
        while let Some((header, payload)) = datagrams.recv().await {
            let mut datagram = header.with_payload(&payload);
            if datagram.dont_fragment && path_mtu::hides_cuts(&datagram) {
                let link_mtu = self.shared.inside.mtu();
                datagram.dont_fragment = !lock(&self.path_mtus).was_cut(&datagram, link_mtu);
            }
            take(datagram);
        }
        shut_down()
    }

    /// Sends a datagram to its inner end, as if from its outer one. It never waits.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if its ends differ in family, or it is too long for IP.
    pub fn answer(&self, datagram: Captured<'_>) -> io::Result<()> {
        let (id, inside) = (self.last_id.fetch_add(1, Relaxed), &self.shared.inside);
        let packets = datagram.to_packets(id, inside.mtu());
        let packets = packets.ok_or(io::ErrorKind::InvalidInput)?;
        match datagram.error {
            Some(error) => {
                if error.mtu > 0 && path_mtu::hides_cuts(&datagram) {
                    lock(&self.path_mtus).note(&datagram, error.mtu);
                }
                let mut send = || packets.iter().for_each(|packet| self.shared.send(packet));
                inside.admit_briefly(datagram.ends(), &mut send);
            }
            None => {
                inside.admit(datagram.ends());
                self.shared.worker().update(|state, _| {
                    packets
                        .into_iter()
                        .for_each(|it| state.wire.queue_packet(it));
                });
            }
        }
        Ok(())
    }
}

impl Shared {
    fn worker(&self) -> &Arc<Worker> {
        &self.workers[0]
    }

    fn send(&self, packet: &[u8]) {
        self.worker().lock().wire.send_packet(packet);
    }
}

impl Drop for Flows {
    fn drop(&mut self) {
        self.shared.workers.stop();
    }
}

impl fmt::Debug for Flows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flows").finish_non_exhaustive()
    }
}
