//! The application at one end of a connection: it writes the pattern and checks what it reads.

use std::{collections::VecDeque, time::Duration};

use mpstack_core::{ConnectionId, Event, ObjectReport, Stream, StreamError};

use super::{SimError, Socket, pattern::Pattern};

/// Writes up to this size are copied, as a real application's would be; larger ones are shared.
const COPIED_WRITE: u64 = 4096;

/// What the application at one end of a connection has seen.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SocketStatus {
    /// Whether the handshake has completed at this end.
    pub connected: bool,
    /// Bytes handed to [`Network::send`](super::Network::send).
    pub queued: u64,
    /// How many of those the stack has taken.
    pub written: u64,
    /// Bytes read, all found correct.
    pub received: u64,
    /// When the last of them was read.
    pub received_at: Duration,
    /// Whether reading has reached a clean end.
    pub ended: bool,
    /// Whether the connection is over, cleanly or not.
    pub closed: bool,
    /// Why the connection failed, if it did.
    pub error: Option<StreamError>,
    /// Whether the connection fell back to plain TCP.
    pub fell_back: bool,
    /// The stack's report on the latest declared object that it delivered.
    pub last_object: Option<ObjectReport>,
}

struct Write {
    remaining: u64,
    to_declare: bool,
}

pub(super) type OnWake = Box<dyn FnMut(Duration, &mut Stream<'_>)>;

pub(super) struct Application {
    pub socket: Socket,
    /// None until the server accepts, and again once the socket is closed or its host restarted.
    pub id: Option<ConnectionId>,
    pub status: SocketStatus,
    writes: VecDeque<Write>,
    pub finish_after_writes: bool,
    pub is_paused: bool,
    pub is_released: bool,
    pub is_watched: bool,
    /// Whether the network has yet to tell of a change in the status.
    pub has_news: bool,
    pub on_wake: Option<OnWake>,
}

impl Application {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            id: None,
            status: SocketStatus::default(),
            writes: VecDeque::new(),
            finish_after_writes: false,
            is_paused: false,
            is_released: false,
            is_watched: false,
            has_news: false,
            on_wake: None,
        }
    }

    pub fn queue(&mut self, bytes: u64, declare: bool) {
        self.status.queued += bytes;
        self.writes.push_back(Write {
            remaining: bytes,
            to_declare: declare,
        });
    }

    pub fn on_event(&mut self, event: Event) {
        match event {
            Event::Connected | Event::Accepted { .. } => self.status.connected = true,
            Event::Closed => self.status.closed = true,
            Event::FellBack => self.status.fell_back = true,
            Event::ObjectDelivered(report) => self.status.last_object = Some(report),
            _ => {}
        }
    }

    /// Reads and writes until the stream would block.
    pub fn work(&mut self, now: Duration, stream: &mut Stream<'_>) -> Result<(), SimError> {
        while !self.is_paused && !self.status.ended {
            match stream.read_bytes(usize::MAX) {
                Ok(Some(data)) => self.check(now, &data)?,
                Ok(None) => self.status.ended = true,
                Err(_) => break,
            }
        }
        if let Some(on_wake) = &mut self.on_wake {
            on_wake(now, stream);
        }
        if self.write(stream).is_ok() && std::mem::take(&mut self.finish_after_writes) {
            stream.finish();
        }
        self.status.error = stream.error();
        Ok(())
    }

    pub fn read_once(
        &mut self,
        now: Duration,
        stream: &mut Stream<'_>,
        max: usize,
    ) -> Result<(), SimError> {
        let mut buffer = vec![0; max];
        match stream.read(&mut buffer) {
            Ok(0) => self.status.ended |= max > 0,
            Ok(length) => self.check(now, &buffer[..length])?,
            Err(_) => {}
        }
        Ok(())
    }

    fn check(&mut self, now: Duration, data: &[u8]) -> Result<(), SimError> {
        let pattern = pattern_of(self.socket.peer());
        if let Some(offset) = pattern.first_difference(self.status.received, data) {
            let socket = self.socket;
            return Err(SimError::WrongByte { socket, offset });
        }
        self.status.received += data.len() as u64;
        self.status.received_at = now;
        Ok(())
    }

    fn write(&mut self, stream: &mut Stream<'_>) -> Result<(), StreamError> {
        while let Some(write) = self.writes.front_mut() {
            // An object that the stack has no room to track still goes, as plain data.
            if std::mem::take(&mut write.to_declare) {
                stream.declare_object(write.remaining).ok();
            }
            if write.remaining == 0 {
                self.writes.pop_front();
                continue;
            }
            let mut data = pattern_of(self.socket).bytes(self.status.written, write.remaining);
            let taken = match write.remaining {
                ..=COPIED_WRITE => stream.write(&data)?,
                _ => stream.write_bytes(&mut data)?,
            };
            write.remaining -= taken as u64;
            self.status.written += taken as u64;
        }
        Ok(())
    }
}

fn pattern_of(writer: Socket) -> Pattern {
    Pattern::new(u64::from(writer.connection) * 2 + writer.side as u64)
}
