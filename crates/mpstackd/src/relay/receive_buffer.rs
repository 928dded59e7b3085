//! Keeps a kernel socket's receive buffer near its flow's share of the links.
//!
//! The kernel grows the buffer by how fast we read, and we read in bursts far faster than the links.
//! An uploader would run megabytes ahead, and take its upload for done long before it is.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use socket2::SockRef;
use tokio::net::TcpStream;

use crate::os::unlock_buffer_sizes;

/// The largest size that a process may set unless `net.core.rmem_max` was raised, as the kernel
/// counts it.
const MAX_FROZEN: usize = 2 * 212_992;
/// A flow with a larger send buffer carries whatever the kernel gathers within a second or two.
const MAX_SHARE: usize = 800_000;
/// The kernel first grows a buffer when ten segments are read in one round trip, and then at once
/// by as much as tenfold.
const REVIEW_BYTES: usize = 14_000;
/// A near sender fills the send buffer within the first of these. A far one, which its window holds
/// back, still sends two windows within the second.
const RUN_TIME: Range<Duration> = Duration::from_millis(30)..Duration::from_secs(2);

/// It only ever stops the growth. Shrinking would drop what the window has promised to take, and
/// setting a larger size does not widen the window.
#[derive(Default)]
pub struct ReceiveBuffer {
    frozen_at: Option<usize>,
    read: usize,
    reviewed: usize,
    /// Since when the sink has taken all that came, and how much had been read then.
    run: Option<(Instant, usize)>,
    /// The last run showed that the links could take more than the socket gives.
    is_bottleneck: bool,
}

impl ReceiveBuffer {
    /// The most to read at once, so that the first review comes before the first growth.
    pub fn limit(&self) -> usize {
        match self.read < REVIEW_BYTES {
            true => REVIEW_BYTES - self.read,
            false => usize::MAX,
        }
    }

    /// Follows a read of `len` bytes. `share` gives the size of the flow's send buffer.
    pub fn follow(
        &mut self,
        socket: &TcpStream,
        len: usize,
        was_held_back: bool,
        share: &dyn Fn() -> Option<usize>,
    ) {
        self.read = self.read.wrapping_add(len);
        if was_held_back {
            (self.run, self.is_bottleneck) = (None, false);
        }
        if self.read.wrapping_sub(self.reviewed) < REVIEW_BYTES {
            return;
        }
        self.reviewed = self.read;
        if let Some(size) = self.frozen_at.filter(|_| !was_held_back) {
            self.run.take_if(|(at, _)| at.elapsed() >= RUN_TIME.end);
            let (at, read) = *self.run.get_or_insert((Instant::now(), self.read));
            self.is_bottleneck =
                RUN_TIME.contains(&at.elapsed()) && self.read.wrapping_sub(read) > size;
        }
        let should_freeze = !self.is_bottleneck && share().is_some_and(|size| size <= MAX_SHARE);
        if should_freeze && self.frozen_at.is_none() {
            self.frozen_at = freeze(socket);
        } else if !should_freeze && self.frozen_at.take().is_some() {
            unlock_buffer_sizes(socket).ok();
        }
    }
}

/// Locks the buffer at its size, and returns that.
fn freeze(socket: &TcpStream) -> Option<usize> {
    let options = SockRef::from(socket);
    // Where it could not be unlocked again, it is not locked. The kernel doubles what it is given.
    options.recv_buffer_size().ok().filter(|&size| {
        size <= MAX_FROZEN
            && unlock_buffer_sizes(socket).is_ok()
            && options.set_recv_buffer_size(size / 2).is_ok()
    })
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_sender_that_the_links_never_hold_back_gets_the_kernels_tuning_again() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await;
        let (socket, mut buffer) = (socket.unwrap(), ReceiveBuffer::default());
        let mut read = |len, was_held_back| {
            buffer.follow(&socket, len, was_held_back, &|| Some(100_000));
            buffer.frozen_at.is_some()
        };
        assert!(!read(REVIEW_BYTES - 1, false));
        assert!(read(1, false));
        assert!(read(MAX_FROZEN, true));
        assert!(read(REVIEW_BYTES, false));
        std::thread::sleep(RUN_TIME.start);
        assert!(!read(MAX_FROZEN + 1, false));
        assert!(read(REVIEW_BYTES, true));
    }
}
