//! A steady flow of datagrams to an [`Echo`](super::Echo).

use std::io;
use std::net::UdpSocket;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use super::{MAX_DATAGRAM, POLL};
use crate::calls::{Echoes, datagram, number_of};
use crate::scenario::Cadence;

/// A call or a video in the background.
#[derive(Debug)]
pub struct Call(JoinHandle<Echoes>);

impl Call {
    /// Sends on a connected socket until a second after `timed`, which counts from now.
    pub fn start(socket: UdpSocket, cadence: Cadence, timed: Range<Duration>) -> io::Result<Self> {
        socket.set_read_timeout(Some(POLL))?;
        let (began, end) = (Instant::now(), timed.end + Echoes::GRACE);
        Ok(Self(thread::spawn(move || {
            let record = Mutex::new(Echoes::new(timed));
            let echoes = || record.lock().unwrap_or_else(PoisonError::into_inner);
            thread::scope(|scope| {
                scope.spawn(|| {
                    let mut buffer = vec![0; MAX_DATAGRAM];
                    while began.elapsed() < end {
                        if let Ok(length) = socket.recv(&mut buffer) {
                            let number = number_of(&buffer[..length], cadence.size);
                            echoes().on_echo(began.elapsed(), number);
                        }
                    }
                });
                let times = (0..).map(|index| cadence.due(index));
                for due in times.take_while(|due| *due < end) {
                    sleep(due.saturating_sub(began.elapsed()));
                    let number = echoes().on_sent(began.elapsed());
                    // What cannot be sent is lost, and is counted so.
                    let _ = socket.send(&datagram(number, cadence.size));
                }
            });
            record.into_inner().unwrap_or_else(PoisonError::into_inner)
        })))
    }

    /// Waits for its end.
    pub fn finish(self) -> io::Result<Echoes> {
        (self.0.join()).map_err(|_| io::Error::other("the call panicked"))
    }
}
