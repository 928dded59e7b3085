//! Many flows of datagrams between one client and one server.

use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use mpstack_core::datagram::{self as core, SessionConfig, SessionId};
use tokio::sync::watch;

use super::{Cipher, PathState, Rejections, SessionStats, Ticket};
use crate::worker::Worker;
use crate::{Stack, Tenant, shut_down};

/// The settings of one end of a [`Session`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SessionOptions(SessionConfig);

impl SessionOptions {
    /// Takes the group, the scheduler and the congestion control of `options`.
    #[cfg(feature = "datagram")]
    pub fn new(options: &crate::Options) -> Self {
        Self(SessionConfig::new(
            &options.config,
            Arc::new(super::cipher::ChaCha),
        ))
    }

    /// Both ends must use the same. The default is ChaCha20-Poly1305 in pure Rust.
    pub fn cipher(self, cipher: Arc<dyn Cipher>) -> Self {
        Self(self.0.cipher(cipher))
    }

    /// Limits copies to this share of the bytes that the session is given; 0 allows none. By
    /// default calls are copied while that takes less than a fifth of the second link.
    pub fn duplicates(self, share: f64) -> Self {
        Self(self.0.duplicates(share))
    }
}

/// The UDP port with a listener's address. Made by
/// [`Listener::datagram_port`](crate::Listener::datagram_port); keep the listener while it is in use.
#[derive(Clone)]
pub struct Port(Arc<Binding>);

struct Binding {
    stack: Stack,
    /// The socket that the TUN carrier opened for it.
    socket: Option<IpAddr>,
}

impl Port {
    pub(crate) async fn open(
        stack: Stack,
        public: SocketAddr,
        inner: Vec<IpAddr>,
    ) -> io::Result<Self> {
        let site = stack.site().clone();
        site.run(move |site| {
            let socket = site.listen_for_datagrams(public, inner)?;
            Ok(Self(Arc::new(Binding { stack, socket })))
        })
        .await
    }

    /// Opens a session for the client that gets the ticket, which must reach it through an
    /// encrypted channel. The session is as forward secret as that channel.
    pub fn accept(&self, options: &SessionOptions) -> io::Result<(Session, Ticket)> {
        loop {
            let (mut secret, mut seed) = ([0; 32], [0; 32]);
            getrandom::fill(&mut secret).and_then(|()| getrandom::fill(&mut seed))?;
            let (ticket, config) = (Ticket::from_bytes(secret), options.0.clone());
            let engine = |now| core::Session::server(now, config, ticket, seed);
            match Session::open(&self.0.stack, None, engine) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                opened => {
                    let mut session = opened?;
                    session.port = Some(self.clone());
                    return Ok((session, Ticket::from_bytes(secret)));
                }
            }
        }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let Some(socket) = self.socket {
            worker(&self.stack).lock().datagrams.close_socket(socket);
        }
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port").finish_non_exhaustive()
    }
}

/// The first worker has the UDP sockets, and so all sessions.
fn worker(stack: &Stack) -> &Worker {
    &stack.site().workers[0]
}

impl Stack {
    /// Opens the client's end of the session that `ticket` is for, over all uplinks. `server` are
    /// its addresses, which each link tries in order.
    ///
    /// It does not wait for an answer; [`Session::usable`] does.
    pub async fn connect_datagrams(
        &self,
        server: &[SocketAddr],
        ticket: Ticket,
        options: &SessionOptions,
    ) -> io::Result<Session> {
        let server: Vec<_> = server.iter().copied().map(crate::canonical).collect();
        let first = server.first().ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidInput, "the server has no address")
        })?;
        let own_host = self.site().view().source_for_own_host(first.ip())?;
        (self.site().run(move |site| site.dial_datagrams(own_host))).await?;
        let config = options.0.clone();
        let engine = |now| core::Session::client(now, config, ticket, &server);
        Session::open(self, own_host, engine)
    }

    /// How many packets claimed to belong to a datagram session and were dropped.
    pub fn datagram_rejections(&self) -> Rejections {
        worker(self).lock().endpoint.sessions().rejections()
    }
}

/// One end of a session, from [`Port::accept`] or [`Stack::connect_datagrams`].
///
/// It ends when it is dropped, and the peer is not told. Tie it to the connection that carried its
/// ticket.
pub struct Session {
    stack: Stack,
    id: SessionId,
    usable: watch::Receiver<bool>,
    /// Keeps a server's socket open.
    port: Option<Port>,
}

impl Session {
    fn open(
        stack: &Stack,
        source: Option<IpAddr>,
        engine: impl FnOnce(mpstack_core::Instant) -> core::Session,
    ) -> io::Result<Self> {
        let (id, usable) = worker(stack).update(|state, now| {
            let (id, waiters) = state.open_session(now, engine(now), source)?;
            io::Result::Ok((id, waiters.usable()))
        })?;
        Ok(Self {
            stack: stack.clone(),
            id,
            usable,
            port: None,
        })
    }

    /// Changes the session, and has the driver run it.
    fn update<T>(
        &self,
        change: impl FnOnce(&mut core::Session, mpstack_core::Instant) -> T,
    ) -> io::Result<T> {
        worker(&self.stack).update(|state, now| {
            let session = state.session(self.id)?.0.get_mut(self.id);
            Ok(change(session.ok_or_else(shut_down)?, now))
        })
    }

    /// Queues a datagram of up to [`MAX_DATAGRAM`](super::MAX_DATAGRAM) bytes. It never waits: what
    /// the links cannot carry is dropped, from the fattest flow first.
    ///
    /// Datagrams with the same `flow` share a queue and keep their order. Flows need no opening.
    pub fn send(&self, flow: u32, datagram: Bytes) -> io::Result<()> {
        self.send_as(Tenant::default(), flow, datagram)
    }

    /// The same on behalf of `tenant`, which shares the paths with its group's other tenants.
    /// A flow moves to another tenant only while it has no queue; a new weight counts at once.
    pub fn send_as(&self, tenant: Tenant, flow: u32, datagram: Bytes) -> io::Result<()> {
        self.update(|session, now| session.send_as(now, tenant, flow, datagram))?
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
    }

    /// Says that the next datagrams of `flow`, of `size` bytes in all, are useful only together, as
    /// a video frame is. The scheduler places them as one object. A wrong size costs only time.
    pub fn declare_object(&self, flow: u32, size: u64) -> io::Result<()> {
        self.update(|session, now| session.declare_object(now, flow, size))
    }

    /// Tells a client whether the server may send unasked, as for an incoming call. Backup and metered
    /// links are then probed as often as the others, so that no NAT forgets them.
    pub fn expect_datagrams(&self, expects: bool) {
        _ = self.update(|session, _| session.expect_datagrams(expects));
    }

    /// Waits until `flow` has so little queued that another datagram will not be dropped for it.
    pub async fn writable(&self, flow: u32) -> io::Result<()> {
        poll_fn(|cx| {
            let mut state = worker(&self.stack).lock();
            let (sessions, waiters) = state.session(self.id)?;
            if sessions.get(self.id).is_some_and(|it| it.has_room(flow)) {
                return Poll::Ready(Ok(()));
            }
            waiters.await_room(flow, cx.waker());
            Poll::Pending
        })
        .await
    }

    /// Waits for a datagram, and returns it with its flow. Cancel-safe, and for one task at a time.
    pub async fn recv(&self) -> io::Result<(u32, Bytes)> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// Polls for a datagram. Only the task that polled last is woken.
    pub fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<io::Result<(u32, Bytes)>> {
        let mut state = worker(&self.stack).lock();
        let (sessions, waiters) = state.session(self.id)?;
        if let Some(datagram) = sessions.recv(self.id) {
            return Poll::Ready(Ok(datagram));
        }
        waiters.await_datagram(cx.waker());
        Poll::Pending
    }

    /// Returns a datagram if one has arrived.
    pub fn try_recv(&self) -> Option<(u32, Bytes)> {
        let mut state = worker(&self.stack).lock();
        state.session(self.id).ok()?.0.recv(self.id)
    }

    /// Whether any path answers. It is false for the first round trips, and from about a second
    /// after the last path fell silent.
    pub fn is_usable(&self) -> bool {
        *self.usable.borrow()
    }

    /// Waits until it [is usable](Self::is_usable), which is never if UDP passes on no link.
    pub async fn usable(&self) -> io::Result<()> {
        let mut usable = self.usable.clone();
        let result = usable.wait_for(|&usable| usable).await;
        result.map(drop).map_err(|_| shut_down())
    }

    fn stats_at_private_addresses(&self) -> SessionStats {
        let worker = worker(&self.stack);
        let mut state = worker.lock();
        let session = (state.session(self.id).ok()).and_then(|(all, _)| all.get(self.id));
        session.map_or_else(SessionStats::default, |it| it.stats(worker.now()))
    }

    /// This end's counts and paths.
    pub fn stats(&self) -> SessionStats {
        let mut stats = self.stats_at_private_addresses();
        let state = worker(&self.stack).lock();
        for path in &mut stats.paths {
            let (local, remote) = state.datagrams.real_route(path.local, path.remote);
            let (local, remote) = state.real_addresses((local, 0).into(), remote);
            (path.local, path.remote) = (local.ip(), remote);
        }
        stats
    }

    /// At a client, whether UDP passes on each [uplink](crate::UplinkStatus::name) that can reach
    /// the server.
    pub fn uplink_states(&self) -> Vec<(String, PathState)> {
        let paths = self.stats_at_private_addresses().paths;
        let view = self.stack.site().view();
        let states = view.uplinks.iter().filter_map(|uplink| {
            let is_its = |ip| uplink.sources.iter().any(|source| source.ip == ip);
            let own = paths.iter().filter(|path| is_its(path.local));
            let path = own.max_by_key(|path| path.state == PathState::Up)?;
            Some((uplink.link.name.clone(), path.state))
        });
        states.collect()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        worker(&self.stack).update(|state, _| state.close_session(self.id));
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}
