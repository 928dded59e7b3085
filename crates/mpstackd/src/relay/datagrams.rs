//! The UDP datagrams of one peer as one end of a relay: each is a 16-bit length and its bytes.
//!
//! What finds no room is dropped, as on any link, so a datagram waits no longer than a send buffer.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use socket2::SockRef;
use tokio::{
    io::ReadBuf,
    net::UdpSocket,
    sync::mpsc,
    time::{Instant, Sleep, sleep},
};

use super::{Buffer, End, Progress};

/// RFC 4787 4.3.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const ROOM: usize = 16 * 1024;

pub struct Datagrams {
    socket: Arc<UdpSocket>,
    peer: SocketAddr,
    /// The peer's datagrams, if the socket serves others too.
    inbox: Option<mpsc::Receiver<Bytes>>,
    unsent: Vec<Bytes>,
    partial: BytesMut,
    idle: Pin<Box<Sleep>>,
    is_ended: bool,
}

impl Datagrams {
    pub fn new(
        socket: Arc<UdpSocket>,
        peer: SocketAddr,
        inbox: Option<mpsc::Receiver<Bytes>>,
    ) -> Self {
        Self {
            socket,
            peer,
            inbox,
            unsent: Vec::new(),
            partial: BytesMut::new(),
            idle: Box::pin(sleep(IDLE_TIMEOUT)),
            is_ended: false,
        }
    }

    fn poll_datagram(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        if let Some(inbox) = &mut self.inbox {
            return inbox.poll_recv(cx);
        }
        let mut buffer = Buffer::take();
        loop {
            let mut datagram = ReadBuf::new(&mut buffer[..u16::MAX.into()]);
            // An error reports an earlier datagram of ours, which is lost like any other.
            if ready!(self.socket.poll_recv(cx, &mut datagram)).is_ok() {
                return Poll::Ready(Some(Bytes::copy_from_slice(datagram.filled())));
            }
        }
    }

    fn note_activity(&mut self) {
        self.idle.as_mut().reset(Instant::now() + IDLE_TIMEOUT);
    }
}

impl End for Datagrams {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
        _: usize,
    ) -> Poll<io::Result<usize>> {
        if self.is_ended || self.idle.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Ok(0));
        }
        let Some(datagram) = ready!(self.poll_datagram(cx)) else {
            return Poll::Ready(Ok(0));
        };
        self.note_activity();
        out.push(
            [&(datagram.len() as u16).to_be_bytes(), &datagram[..]]
                .concat()
                .into(),
        );
        Poll::Ready(Ok(2 + datagram.len()))
    }

    fn queue(&mut self) -> &mut Vec<Bytes> {
        &mut self.unsent
    }

    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        for chunk in self.unsent.drain(..) {
            self.partial.extend_from_slice(&chunk);
        }
        while let Some((length, rest)) = self.partial.split_first_chunk()
            && let Some(datagram) = rest.get(..u16::from_be_bytes(*length).into())
        {
            SockRef::from(&*self.socket)
                .send_to(datagram, &self.peer.into())
                .ok();
            let used = 2 + datagram.len();
            self.partial.advance(used);
            self.note_activity();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.poll_flush(cx).map_ok(|()| ROOM)
    }

    /// There is no half-close: the other direction ends too.
    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_ended = true;
        cx.waker().wake_by_ref();
        self.poll_flush(cx)
    }

    fn poll_failed(&mut self, _: &mut Context<'_>) -> Poll<io::Error> {
        Poll::Pending
    }

    fn poll_delivered(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn progress(&self) -> Progress {
        Progress::default()
    }

    fn was_cut(&mut self) -> bool {
        true
    }

    fn release(&mut self) {}
}
