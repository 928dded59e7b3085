//! Keeps a kernel socket's receive buffer near its flow's share of the links.
//!
//! The kernel grows the buffer by how fast we read, and we read in bursts far faster than the links.
//! An uploader would run megabytes ahead, and take its upload for done long before it is.

use mpstack::host::unlock_buffer_sizes;
use socket2::SockRef;
use tokio::net::TcpStream;

/// The largest size that a process may set unless `net.core.rmem_max` was raised, as the kernel
/// counts it. A flow that needs more is left to the kernel.
const MAX_FROZEN: usize = 2 * 212_992;

/// It only ever stops the growth. Shrinking would drop what the window has promised to take, and
/// setting a larger size does not widen the window.
#[derive(Default)]
pub struct ReceiveBuffer {
    frozen_at: Option<usize>,
}

impl ReceiveBuffer {
    /// `share` is the size of the flow's send buffer while that holds the socket back.
    pub fn follow(&mut self, socket: &TcpStream, share: Option<usize>) {
        match (self.frozen_at, share) {
            (Some(size), Some(share)) if size >= share => {}
            (Some(_), _) => {
                unlock_buffer_sizes(socket).ok();
                self.frozen_at = None;
            }
            (None, Some(share @ ..=MAX_FROZEN)) => {
                let options = SockRef::from(socket);
                // Where it could not be unlocked again, it is not locked. The kernel doubles it.
                self.frozen_at = options.recv_buffer_size().ok().filter(|size| {
                    (share..=MAX_FROZEN).contains(size)
                        && unlock_buffer_sizes(socket).is_ok()
                        && options.set_recv_buffer_size(size / 2).is_ok()
                });
            }
            (None, _) => {}
        }
    }
}
