//! Connections taken over on their way through the host.

use std::io;
use std::net::SocketAddr;

use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};

use crate::site::Chore;
use crate::{InterceptRules, Stack};

/// Accepts the connections that [`Stack::intercept`] redirects. Dropping it ends the redirection.
#[derive(Debug)]
pub struct Interceptor {
    stack: Stack,
    socket: TcpListener,
    port: u16,
}

impl Interceptor {
    pub(crate) fn new(stack: Stack, socket: std::net::TcpListener) -> io::Result<Self> {
        let port = socket.local_addr()?.port();
        let socket = TcpListener::from_std(socket)
            .inspect_err(|_| stack.assign(Chore::StopIntercepting { port }))?;
        Ok(Self {
            stack,
            socket,
            port,
        })
    }

    /// Replaces the rules, in one step. Existing connections are not affected. After an error the
    /// old rules stand.
    pub async fn set_rules(&self, rules: InterceptRules) -> io::Result<()> {
        let (site, port) = (self.stack.site(), self.port);
        site.run(move |site| site.firewall()?.set_intercept_rules(port, rules))
            .await
    }

    /// Returns the next connection and the address that it was meant for. Cancel-safe.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        loop {
            let (stream, peer) = self.socket.accept().await?;
            let socket = SockRef::from(&stream);
            let original = match peer.ip().to_canonical().is_ipv4() {
                true => socket.original_dst_v4(),
                false => socket.original_dst_v6(),
            };
            // It has none if it was reset while it waited to be accepted.
            if let Some(destination) = original.ok().and_then(|address| address.as_socket()) {
                return Ok((stream, destination));
            }
        }
    }
}

impl Drop for Interceptor {
    fn drop(&mut self) {
        self.stack
            .assign(Chore::StopIntercepting { port: self.port });
    }
}
