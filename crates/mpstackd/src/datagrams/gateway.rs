//! The server's end: gives each client that asks a session and a NAT of its own.

use std::{io, sync::Arc};

use mpstack::{Options, datagram::Port};
use tokio::sync::Semaphore;

use super::{
    Batch, Meter, Opened, Screen, keep_sweeping,
    message::{CLOSE, Message},
    nat::Nat,
    session_options,
};
use crate::{cipher::Cipher, relay::Framing, tally::Traffic};

/// Flows of all clients together. Each has a socket, and TCP must keep most of the descriptors.
const MAX_SOCKETS: usize = 16_384;

pub struct Gateway {
    /// Without one, datagrams travel in the tunnel's TCP.
    port: Option<Port>,
    duplicates: Option<u8>,
    meter: Arc<Meter>,
    sockets: Arc<Semaphore>,
}

impl Gateway {
    pub fn new(
        port: Option<Port>,
        duplicates: Option<u8>,
        meter: Arc<Meter>,
        max_connections: usize,
    ) -> Self {
        let sockets = (max_connections / 4).clamp(64, MAX_SOCKETS);
        Self {
            port,
            duplicates,
            meter,
            sockets: Arc::new(Semaphore::new(sockets)),
        }
    }

    /// For a channel that was just granted.
    pub async fn accept<L: Framing>(
        &self,
        channel: L,
        (options, cipher): (&Options, Cipher),
        traffic: Arc<Traffic>,
    ) -> io::Result<Opened<L>> {
        let options = session_options(options, cipher, self.duplicates);
        Opened::accept(channel, self.port.as_ref(), &options, &self.meter, traffic).await
    }

    /// Sends a client's datagrams into the world for as long as its channel lasts.
    pub async fn serve(&self, opened: Opened<impl Framing>, screen: Screen) -> io::Error {
        let conduit = opened.conduit.clone();
        let answer = move |flow, message: Message<'_>| conduit.send(flow, message.encode());
        let nat = Nat::new(screen, answer, self.sockets.clone(), self.meter.clone());
        let deliver = |flow, bytes: &[u8], batch: &mut Batch| match Message::decode(bytes) {
            Some(message) => nat.send(flow, &message, batch),
            None if bytes == CLOSE => nat.close(flow),
            None => {}
        };
        tokio::select! {
            error = opened.run(deliver) => error,
            never = keep_sweeping(|| nat.sweep()) => match never {},
        }
    }
}
