//! The tunnel's client, for an application that has a [`Stack`] of its own.

use std::{
    fmt,
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use mpstack::Stack;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    runtime::Handle,
    sync::watch,
};

use crate::{
    config::{ClientSettings, Common},
    fair::Device,
    net::Destination,
    relay::End,
    setup::Invitation,
    shared::Shared,
    tunnel::{Client, Lease, key::Key, message::Refusal},
};

/// Reaches the internet through an `mpstackd server`, over all of a stack's uplinks.
///
/// It keeps connections to the server ready, on the runtime that made it, until it is dropped. Open
/// streams outlast it.
pub struct Tunnel {
    client: Arc<Client>,
    _settings: watch::Sender<ClientSettings>,
}

impl Tunnel {
    /// From the line that `mpstackd invite` prints. It does not wait for the server.
    pub fn from_invitation(stack: &Stack, line: &str) -> io::Result<Self> {
        let Invitation { server, key } = Invitation::parse(line.as_bytes()).map_err(invalid)?;
        Self::start(stack, server, key)
    }

    /// From the server's `HOST:PORT` and the contents of a key file.
    pub fn new(stack: &Stack, server: &str, key_file: &[u8]) -> io::Result<Self> {
        let key = Key::parse(key_file).map_err(invalid)?;
        Self::start(stack, server.parse().map_err(invalid)?, key)
    }

    fn start(stack: &Stack, server: Destination, key: Key) -> io::Result<Self> {
        let settings = watch::Sender::new(ClientSettings::of_library());
        let shared = Shared::around(stack.clone(), &Common::default());
        let client = Client::start(shared, settings.subscribe())?;
        client.set_servers(vec![(server, key)]);
        Ok(Self {
            client,
            _settings: settings,
        })
    }

    /// Has the server open TCP to `HOST:PORT`, and resolve it if it is a name.
    ///
    /// # Errors
    ///
    /// `NotConnected`, with the cause, if the server does not answer or refuses the key;
    /// `PermissionDenied` if it does not allow the destination; and otherwise what it met itself.
    pub async fn connect(&self, to: &str) -> io::Result<TunnelStream> {
        let to: Destination = to.parse().map_err(invalid)?;
        match self.client.open(Device::default(), &to).await {
            Some(Ok(lease)) => Ok(TunnelStream {
                lease: Some(lease),
                runtime: Handle::current(),
                unread: Vec::new(),
                at_end: false,
                is_shut: false,
                has_tail: false,
                reader: None,
            }),
            Some(Err(refusal)) => Err(io::Error::new(kind_of(refusal), refusal)),
            None => {
                let servers = self.client.servers();
                let servers = servers.borrow();
                let cause = servers.reports.iter().find_map(|it| it.health.cause());
                let message = format!("the tunnel is down: {}", cause.unwrap_or("no answer"));
                Err(io::Error::new(io::ErrorKind::NotConnected, message))
            }
        }
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.client.stop();
    }
}

fn invalid(cause: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause.to_string())
}

fn kind_of(refusal: Refusal) -> io::ErrorKind {
    match refusal {
        Refusal::NotAllowed => io::ErrorKind::PermissionDenied,
        Refusal::NetworkUnreachable => io::ErrorKind::NetworkUnreachable,
        Refusal::HostUnreachable => io::ErrorKind::HostUnreachable,
        Refusal::UnknownName => io::ErrorKind::NotFound,
        Refusal::Refused => io::ErrorKind::ConnectionRefused,
        Refusal::TimedOut => io::ErrorKind::TimedOut,
        Refusal::Busy => io::ErrorKind::ResourceBusy,
        Refusal::Failed => io::ErrorKind::Other,
    }
}

/// A TCP connection that the server has opened. Dropping it delivers what was written, and then closes it.
pub struct TunnelStream {
    /// Until it is dropped.
    lease: Option<Lease>,
    runtime: Handle,
    unread: Vec<Bytes>,
    at_end: bool,
    is_shut: bool,
    /// A write has returned with its last bytes unsent, which a waiting reader then sends.
    has_tail: bool,
    reader: Option<Waker>,
}

impl TunnelStream {
    fn end(&mut self) -> &mut dyn End {
        self.lease.as_mut().expect("only a drop takes it").end()
    }

    /// The stream wakes only one task for room, so a writer takes the tail back from the reader.
    fn for_writing(&mut self) -> &mut dyn End {
        self.has_tail = false;
        self.end()
    }
}

impl AsyncRead for TunnelStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.has_tail {
            this.has_tail = this.end().poll_flush(cx).is_pending();
        }
        if this.unread.is_empty() && !this.at_end {
            this.reader = Some(cx.waker().clone());
            let mut chunks = Vec::new();
            let read = ready!(
                this.end()
                    .poll_read(cx, &mut chunks, out.remaining().max(1))
            )?;
            (this.unread, this.at_end) = (chunks, read == 0);
        }
        this.unread.retain_mut(|chunk| {
            out.put_slice(&chunk.split_to(chunk.len().min(out.remaining())));
            !chunk.is_empty()
        });
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TunnelStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.is_shut {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let end = self.for_writing();
        let length = ready!(end.poll_room(cx))?.min(data.len());
        end.queue().push(Bytes::copy_from_slice(&data[..length]));
        if end.poll_flush(cx)?.is_pending() {
            self.has_tail = true;
            self.reader.take().into_iter().for_each(Waker::wake);
        }
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.for_writing().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut = true;
        self.for_writing().poll_end(cx)
    }
}

impl Drop for TunnelStream {
    fn drop(&mut self) {
        let (Some(mut lease), at_end) = (self.lease.take(), self.at_end) else {
            return;
        };
        self.runtime.spawn(async move {
            poll_fn(|cx| lease.end().poll_end(cx)).await?;
            if at_end {
                lease.end().release();
                lease.recycle();
            } else {
                poll_fn(|cx| lease.end().poll_delivered(cx)).await;
            }
            io::Result::Ok(())
        });
    }
}
