//! Moves bytes both ways between a socket and a flow.

use std::{
    io::{self, IoSlice, Read},
    net::Shutdown,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use socket2::SockRef;
use tokio::{io::Interest, net::TcpStream};

use super::{Buffer, Flow, Link};

/// Steps in each direction before the stack and other connections get their turn.
const STEPS_PER_TURN: usize = 4;
const MAX_SLICES: usize = 64;

/// Which side broke.
pub enum Failure {
    Socket(io::Error),
    Link(io::Error),
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Open,
    /// The source has ended, and the other side has yet to be told.
    Ending,
    Ended,
}

type Step = Poll<Result<(), Failure>>;

pub struct Pump<'a, L> {
    socket: &'a TcpStream,
    flow: &'a mut Flow<L>,
    /// Inbound bytes for which the socket had no room yet.
    unwritten: Vec<Bytes>,
    outbound: Direction,
    inbound: Direction,
}

impl<'a, L: Link> Pump<'a, L> {
    pub fn new(socket: &'a TcpStream, flow: &'a mut Flow<L>) -> Self {
        Self {
            socket,
            flow,
            unwritten: Vec::new(),
            outbound: Direction::Open,
            inbound: Direction::Open,
        }
    }

    /// Ready when both directions have ended, or at the first failure.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        let (mut sending, mut receiving) = (true, true);
        for _ in 0..STEPS_PER_TURN {
            sending = sending && self.step_outbound(cx)?.is_ready();
            receiving = receiving && self.step_inbound(cx)?.is_ready();
            if (self.outbound, self.inbound) == (Direction::Ended, Direction::Ended) {
                return Poll::Ready(Ok(()));
            }
            if !sending && !receiving {
                return self
                    .flow
                    .stream()
                    .poll_failed(cx)
                    .map(|error| Err(Failure::Link(error)));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Passes on what the broken side sent before it broke, but never an end: once a write has
    /// taken a socket's error, reading it looks like a clean close.
    pub fn poll_last_words(&mut self, cx: &mut Context<'_>, failure: &Failure) -> Poll<()> {
        match failure {
            Failure::Socket(_) => {
                while self.outbound == Direction::Open && ready!(self.socket_to_flow(cx)).is_ok() {}
                if ready!(self.flow.poll_flush(cx)).is_err() {
                    return Poll::Ready(());
                }
                self.flow.stream().poll_acknowledged(cx).map(drop)
            }
            Failure::Link(_) => {
                while self.inbound == Direction::Open && ready!(self.flow_to_socket(cx)).is_ok() {}
                Poll::Ready(())
            }
        }
    }

    fn step_outbound(&mut self, cx: &mut Context<'_>) -> Step {
        match self.outbound {
            Direction::Open => self.socket_to_flow(cx),
            Direction::Ending => {
                ready!(self.flow.poll_end(cx)).map_err(Failure::Link)?;
                self.outbound = Direction::Ended;
                Poll::Ready(Ok(()))
            }
            Direction::Ended => Poll::Pending,
        }
    }

    fn step_inbound(&mut self, cx: &mut Context<'_>) -> Step {
        match self.inbound {
            Direction::Open => self.flow_to_socket(cx),
            Direction::Ending => {
                self.inbound = Direction::Ended;
                Poll::Ready(
                    SockRef::from(self.socket)
                        .shutdown(Shutdown::Write)
                        .map_err(Failure::Socket),
                )
            }
            Direction::Ended => Poll::Pending,
        }
    }

    fn socket_to_flow(&mut self, cx: &mut Context<'_>) -> Step {
        ready!(self.flow.poll_flush(cx)).map_err(Failure::Link)?;
        ready!(self.socket.poll_read_ready(cx)).map_err(Failure::Socket)?;
        let room = ready!(self.flow.poll_room(cx)).map_err(Failure::Link)?;
        let mut buffer = Buffer::take();
        match self.read(&mut buffer[..room]).map_err(Failure::Socket)? {
            None => {}
            Some(0) => self.outbound = Direction::Ending,
            Some(len) => {
                self.flow.send(buffer, len).map_err(Failure::Link)?;
                ready!(self.flow.poll_flush(cx)).map_err(Failure::Link)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// `None` if nothing was there. A short read has emptied the socket, so it is reported to tokio
    /// as blocking, which saves the system call that would only find that out.
    fn read(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let mut len = None;
        let result = self.socket.try_io(Interest::READABLE, || {
            len = Some((&*SockRef::from(self.socket)).read(buffer)?);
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

    fn flow_to_socket(&mut self, cx: &mut Context<'_>) -> Step {
        if self.unwritten.is_empty() {
            ready!(self.flow.poll_receive(cx, &mut self.unwritten)).map_err(Failure::Link)?;
            if self.unwritten.is_empty() {
                self.inbound = Direction::Ending;
                return Poll::Ready(Ok(()));
            }
        }
        ready!(self.socket.poll_write_ready(cx)).map_err(Failure::Socket)?;
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let filled = slices.iter_mut().zip(&self.unwritten);
        let count = filled
            .map(|(slice, chunk)| *slice = IoSlice::new(chunk))
            .count();
        let mut written = match self.socket.try_write_vectored(&slices[..count]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            written => written.map_err(Failure::Socket)?,
        };
        self.unwritten.retain_mut(|chunk| {
            let taken = written.min(chunk.len());
            written -= taken;
            chunk.advance(taken);
            !chunk.is_empty()
        });
        Poll::Ready(Ok(()))
    }
}
