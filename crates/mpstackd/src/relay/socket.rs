//! A kernel TCP socket as one end of a relay.

use std::{
    future::poll_fn,
    io::{self, IoSlice, Read},
    net::Shutdown,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use socket2::SockRef;
use tokio::{io::Interest, net::TcpStream};

use super::{Buffer, CHUNK, End, Progress, receive_buffer::ReceiveBuffer};
use crate::{net::tcp, tally::Traffic};

const MAX_SLICES: usize = 64;
/// What is taken for a reader that may have stopped: it waits here, outside `--max-memory`.
const MIN_ROOM: usize = 16 * 1024;
/// A whole batch of the stack's then leaves in one write, and wakes the reader once.
const MAX_ROOM: usize = 1 << 20;
/// Room grows by a byte for this many that the socket took without blocking.
const CREDIT_PER_BYTE: usize = 16;

type Wait = Option<Pin<Box<dyn Future<Output = ()> + Send>>>;

pub struct Socket {
    stream: Arc<TcpStream>,
    unwritten: Vec<Bytes>,
    written: u64,
    receive_buffer: ReceiveBuffer,
    /// Bytes written, halved whenever the socket blocks.
    credit: usize,
    is_shut: bool,
    /// It failed before its peer's FIN. Once that error is taken, reading looks like a clean close.
    is_cut: bool,
    failure: Wait,
    delivery: Wait,
    traffic: Option<Arc<Traffic>>,
}

impl Socket {
    /// `stream` must have been through [`tcp::prepare`].
    pub fn new(stream: TcpStream) -> Self {
        Self {
            stream: stream.into(),
            unwritten: Vec::new(),
            written: 0,
            receive_buffer: ReceiveBuffer::default(),
            credit: 0,
            is_shut: false,
            is_cut: false,
            failure: None,
            delivery: None,
            traffic: None,
        }
    }

    /// Has it count its payload.
    pub fn counted(mut self, traffic: Arc<Traffic>) -> Self {
        self.traffic = Some(traffic);
        self
    }

    /// Keeps a released socket until its peer has everything. The kernel gives up on a closed one
    /// after two minutes of a zero window.
    pub async fn close(mut self) {
        poll_fn(|cx| self.poll_delivered(cx)).await;
    }

    /// `None` if nothing was there. A short read has emptied the socket, so it is reported to tokio
    /// as blocking, which saves the system call that would only find that out.
    fn read(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let mut len = None;
        let result = self.stream.try_io(Interest::READABLE, || {
            len = Some((&*SockRef::from(&*self.stream)).read(buffer)?);
            if len < Some(buffer.len()) {
                Err(io::ErrorKind::WouldBlock.into())
            } else {
                Ok(())
            }
        });
        match result {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(len),
        }
    }

    fn write(&mut self) -> io::Result<()> {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let filled = slices.iter_mut().zip(&self.unwritten);
        let count = filled
            .map(|(slice, chunk)| *slice = IoSlice::new(chunk))
            .count();
        let mut written = match self.stream.try_write_vectored(&slices[..count]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.credit /= 2;
                0
            }
            written => written.inspect_err(|error| self.note(error))?,
        };
        self.written += written as u64;
        self.traffic
            .iter()
            .for_each(|it| it.sent.add(written as u64));
        self.credit = (self.credit + written).min(MAX_ROOM * CREDIT_PER_BYTE);
        self.unwritten.retain_mut(|chunk| {
            let taken = written.min(chunk.len());
            written -= taken;
            chunk.advance(taken);
            !chunk.is_empty()
        });
        Ok(())
    }

    /// Linux reports a reset as `EPIPE` if the peer's FIN came first and ours has not left.
    fn note(&mut self, error: &io::Error) {
        self.is_cut |= error.kind() != io::ErrorKind::BrokenPipe;
    }
}

impl End for Socket {
    fn poll_readable(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.poll_read_ready(cx)
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.stream.poll_read_ready(cx))?;
            let mut buffer = Buffer::take();
            let limit = limit.min(CHUNK).min(self.receive_buffer.limit());
            let read = self.read(&mut buffer[..limit]);
            match read.inspect_err(|error| self.note(error))? {
                None => {}
                Some(0) if self.is_cut => {
                    return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
                }
                Some(len) => {
                    self.traffic
                        .iter()
                        .for_each(|it| it.received.add(len as u64));
                    out.extend((len > 0).then(|| buffer.into_bytes(len)));
                    return Poll::Ready(Ok(len));
                }
            }
        }
    }

    fn on_read(&mut self, len: usize, was_held_back: bool, share: &dyn Fn() -> Option<usize>) {
        (self.receive_buffer).follow(&self.stream, len, was_held_back, share);
    }

    fn queue(&mut self) -> &mut Vec<Bytes> {
        &mut self.unwritten
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.is_empty() {
            ready!(self.stream.poll_write_ready(cx))?;
            self.write()?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        Poll::Ready(Ok(MIN_ROOM.max(self.credit / CREDIT_PER_BYTE)))
    }

    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        if !self.is_shut {
            SockRef::from(&*self.stream).shutdown(Shutdown::Write)?;
            self.is_shut = true;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_failed(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let failure = self.failure.get_or_insert_with(|| {
            let stream = self.stream.clone();
            Box::pin(async move { drop(stream.ready(Interest::ERROR).await) })
        });
        ready!(failure.as_mut().poll(cx));
        self.failure = None;
        Poll::Ready(io::ErrorKind::ConnectionReset.into())
    }

    fn poll_delivered(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let delivery = self.delivery.get_or_insert_with(|| {
            let stream = self.stream.clone();
            Box::pin(async move { tcp::delivered(&stream).await })
        });
        ready!(delivery.as_mut().poll(cx));
        self.delivery = None;
        Poll::Ready(())
    }

    fn progress(&self) -> Progress {
        let waiting = crate::os::unacknowledged_bytes(&self.stream).unwrap_or(0) as u64;
        // Our FIN is one of them.
        let waiting = waiting.saturating_sub(self.is_shut.into());
        Progress {
            acknowledged: self.written.saturating_sub(waiting),
            is_complete: waiting == 0 && self.unwritten.is_empty(),
        }
    }

    fn was_cut(&mut self) -> bool {
        if !self.is_shut
            && let Ok(Some(error)) = self.stream.take_error()
        {
            self.note(&error);
        }
        self.is_cut
    }

    fn release(&mut self) {
        tcp::release(&self.stream);
    }
}
