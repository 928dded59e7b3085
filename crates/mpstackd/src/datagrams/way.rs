//! What the switch needs of a way in.

use std::net::SocketAddr;

use super::{Batch, message::Message};

pub trait Way: Send + Sync {
    /// Passes on what `from` has sent to the flow of `inner`, at once or with the `batch`.
    fn answer(&self, inner: SocketAddr, from: SocketAddr, message: &Message<'_>, batch: &mut Batch);

    /// Whether its users take it for the network itself. Only such a way is given errors.
    fn is_transparent(&self) -> bool {
        false
    }

    /// The address from which `target` is to hear a visitor of its published port.
    fn present(&self, visitor: SocketAddr, _target: SocketAddr) -> SocketAddr {
        visitor
    }
}
