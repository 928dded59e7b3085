//! Taking datagrams at a listener's address.

use std::io;
use std::net::SocketAddr;

use super::Port;
use crate::Listener;

impl Listener {
    /// Takes [datagrams](crate::datagram) on the UDP port with the same address.
    ///
    /// # Errors
    ///
    /// `AddrInUse` if another socket has that port.
    pub async fn datagram_port(&self) -> io::Result<Port> {
        let inner = self.listening.inner.iter().map(SocketAddr::ip).collect();
        Port::open(self.stack.clone(), self.listening.public, inner).await
    }
}
