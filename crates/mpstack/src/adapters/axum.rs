//! Lets `axum::serve` take a [`Listener`].

use std::future::pending;
use std::io;
use std::net::SocketAddr;

use crate::{Listener, Stream};

impl axum::serve::Listener for Listener {
    type Io = Stream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Stream, SocketAddr) {
        match Listener::accept(self).await {
            Ok(accepted) => accepted,
            // It fails only once the stack has shut down, and axum has no way to hear of that.
            Err(error) => {
                tracing::warn!("no more connections are accepted: {error}");
                pending().await
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(Listener::local_addr(self))
    }
}
