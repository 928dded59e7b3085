//! A socket like UDP's, with one session for each peer.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio::net::ToSocketAddrs;
use tokio::sync::{self, mpsc};
use tokio::time::{sleep, timeout};

use super::handshake::{self, Request};
use super::{Port, Session, SessionOptions, SessionStats};
use crate::{Listener, Stack, Stream, lock};

/// For the handshake and the first answer over UDP.
const CONNECT_TIME: Duration = Duration::from_secs(10);
/// How long what was sent last may take to leave, after the socket is dropped.
const LINGER: Duration = Duration::from_millis(500);
/// Datagrams that wait for the reader here. More wait in their sessions.
const INBOX: usize = 64;

/// A socket that feels like `tokio::net::UdpSocket`, and bonds the client's uplinks.
///
/// A datagram arrives whole and once, or not at all. Both ends need the same key, which should be
/// 32 random bytes. They exchange fresh keys over a connection to the same port, and a peer is
/// forgotten when that ends.
///
/// ```no_run
/// use mpstack::datagram::Socket;
///
/// # async fn echo(stack: mpstack::Stack, key: [u8; 32]) -> std::io::Result<()> {
/// let socket = Socket::bind(&stack, "[::]:7", &key).await?;
/// let mut buffer = [0; 2000];
/// loop {
///     let (length, peer) = socket.recv_from(&mut buffer).await?;
///     socket.send_to(&buffer[..length], peer).await.ok();
/// }
/// # }
/// ```
pub struct Socket {
    local: SocketAddr,
    peer: Option<SocketAddr>,
    sessions: Sessions,
    inbox: sync::Mutex<mpsc::Receiver<(SocketAddr, Bytes)>>,
}

type Sessions = Arc<Mutex<HashMap<SocketAddr, Arc<Session>>>>;

/// What the tasks that serve a socket's peers have of it.
#[derive(Clone)]
struct Outlet {
    sessions: Sessions,
    inbox: mpsc::Sender<(SocketAddr, Bytes)>,
}

impl Socket {
    fn new(local: SocketAddr, peer: Option<SocketAddr>) -> (Self, Outlet) {
        let (sessions, (inbox, receiver)) = (Sessions::default(), mpsc::channel(INBOX));
        let socket = Self {
            local,
            peer,
            sessions: sessions.clone(),
            inbox: receiver.into(),
        };
        (socket, Outlet { sessions, inbox })
    }

    /// Takes datagrams from any client that [connects](Self::connect) with `key`. It uses the port
    /// as a [listener](Stack::listen) does, and in UDP.
    pub async fn bind(
        stack: &Stack,
        address: impl ToSocketAddrs,
        key: &[u8; 32],
    ) -> io::Result<Self> {
        let listener = stack.listen(address).await?;
        let port = listener.datagram_port().await?;
        let (socket, outlet) = Self::new(listener.local_addr(), None);
        let options = SessionOptions::new(&stack.options());
        tokio::spawn(outlet.accept_all(listener, port, options, *key));
        Ok(socket)
    }

    /// Connects to a socket that is [bound](Self::bind) with `key`, over all of the stack's uplinks.
    ///
    /// # Errors
    ///
    /// Those of [`Stack::connect`]; `PermissionDenied` if the keys differ; `TimedOut` after ten
    /// seconds if UDP passes on no link.
    pub async fn connect(
        stack: &Stack,
        address: impl ToSocketAddrs,
        key: &[u8; 32],
    ) -> io::Result<Self> {
        let mut stream = stack.connect(address).await?;
        let (peer, options) = (stream.peer_addr(), SessionOptions::new(&stack.options()));
        let session = in_time(async {
            let ticket = handshake::request(&mut stream, key).await?;
            let session = stack.connect_datagrams(&[peer], ticket, &options).await?;
            session.usable().await.map(|()| session)
        });
        let session = session.await?;
        let (socket, outlet) = Self::new(stream.local_addr(), Some(peer));
        outlet.serve(stream, session);
        Ok(socket)
    }

    /// The address that it is bound to, or that its first link had.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The address that it is connected to. A bound socket fails with `NotConnected`.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        let message = "a bound socket has no single peer";
        (self.peer).ok_or_else(|| io::Error::new(io::ErrorKind::NotConnected, message))
    }

    /// Sends a datagram to the connected peer, and returns its length.
    pub async fn send(&self, datagram: &[u8]) -> io::Result<usize> {
        self.send_to(datagram, self.peer_addr()?).await
    }

    /// Sends a datagram to a peer that [`recv_from`](Self::recv_from) named. What the links cannot
    /// carry is dropped.
    ///
    /// # Errors
    ///
    /// `NotConnected` if that peer has gone; `InvalidInput` past
    /// [`MAX_DATAGRAM`](super::MAX_DATAGRAM) bytes.
    pub async fn send_to(&self, datagram: &[u8], peer: SocketAddr) -> io::Result<usize> {
        // Otherwise a loop of sends would keep the stack from running.
        tokio::task::coop::consume_budget().await;
        let session = self.session(peer)?;
        session.send(0, Bytes::copy_from_slice(datagram))?;
        Ok(datagram.len())
    }

    /// Says that the next datagrams to `peer`, of `size` bytes in all, are useful only together, as
    /// a video frame is. The scheduler places them as one object. A wrong size costs only time.
    pub fn declare_object(&self, size: u64, peer: SocketAddr) -> io::Result<()> {
        self.session(peer)?.declare_object(0, size)
    }

    /// Waits until the links to `peer` have room. A sender that calls it before each
    /// [`send_to`](Self::send_to) goes at their rate, and loses nothing to its own queue.
    pub async fn writable(&self, peer: SocketAddr) -> io::Result<()> {
        // In steps, to notice a peer that has gone.
        loop {
            if let Ok(room) = timeout(LINGER, self.session(peer)?.writable(0)).await {
                return room;
            }
        }
    }

    /// Like [`recv_from`](Self::recv_from), without the address.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer).await?.0)
    }

    /// Waits for a datagram, and returns its length and its sender, whose address stays the same
    /// whatever becomes of its links. What does not fit in `buffer` is lost. Cancel-safe.
    ///
    /// # Errors
    ///
    /// `NotConnected` once the connected peer has gone, or the stack has shut down.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let (peer, datagram) = self.inbox.lock().await.recv().await.ok_or_else(|| {
            let message = "the peer has gone, or the stack has shut down";
            io::Error::new(io::ErrorKind::NotConnected, message)
        })?;
        let length = datagram.len().min(buffer.len());
        buffer[..length].copy_from_slice(&datagram[..length]);
        Ok((length, peer))
    }

    /// The counts and paths of the session with `peer`.
    pub fn stats(&self, peer: SocketAddr) -> io::Result<SessionStats> {
        Ok(self.session(peer)?.stats())
    }

    fn session(&self, peer: SocketAddr) -> io::Result<Arc<Session>> {
        lock(&self.sessions).get(&peer).cloned().ok_or_else(|| {
            let message = format!("{peer} is not connected to this socket");
            io::Error::new(io::ErrorKind::NotConnected, message)
        })
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Socket").field(&self.local).finish()
    }
}

async fn in_time(opening: impl Future<Output = io::Result<Session>>) -> io::Result<Session> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, "the peer does not answer over UDP");
    timeout(CONNECT_TIME, opening).await.map_err(late)?
}

impl Outlet {
    async fn accept_all(
        self,
        listener: Listener,
        port: Port,
        options: SessionOptions,
        key: [u8; 32],
    ) {
        while let Some(Ok((mut stream, _))) = self.while_open(listener.accept()).await {
            let (outlet, port, options) = (self.clone(), port.clone(), options.clone());
            tokio::spawn(async move {
                let session = in_time(async {
                    let request = Request::read(&mut stream, &key).await?;
                    let (session, ticket) = port.accept(&options)?;
                    request.answer(&mut stream, ticket).await?;
                    session.usable().await.map(|()| session)
                });
                match session.await {
                    Ok(session) => outlet.serve(stream, session),
                    Err(error) => tracing::debug!("refused {}: {error}", stream.peer_addr()),
                }
            });
        }
    }

    async fn while_open<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            result = work => Some(result),
            () = self.inbox.closed() => None,
        }
    }

    /// Passes a peer's datagrams to the socket until either has gone.
    fn serve(self, mut stream: Stream, session: Session) {
        let (peer, session) = (stream.peer_addr(), Arc::new(session));
        lock(&self.sessions).insert(peer, session.clone());
        tokio::spawn(async move {
            let forward = async {
                loop {
                    let datagram = tokio::select! {
                        biased;
                        datagram = session.recv() => datagram.ok()?.1,
                        _ = stream.read_u8() => return None::<()>,
                    };
                    self.inbox.send((peer, datagram)).await.ok()?;
                }
            };
            self.while_open(forward).await;
            if self.inbox.is_closed() {
                sleep(LINGER).await;
            }
            let mut sessions = lock(&self.sessions);
            if (sessions.get(&peer)).is_some_and(|current| Arc::ptr_eq(current, &session)) {
                sessions.remove(&peer);
            }
        });
    }
}
