//! The server's end: gives each client that asks a session and a NAT of its own.

use std::{io, sync::Arc};

use mpstack::{Options, datagram::Port};
use tokio::sync::Semaphore;

use super::{
    Meter, Screen,
    cipher::session_options,
    conduit::{Conduit, Frames},
    keep_sweeping,
    nat::Nat,
};
use crate::relay::Link;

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

    /// Serves a client's datagrams for as long as its channel lasts.
    pub async fn serve(
        &self,
        channel: impl Link,
        options: &Options,
        screen: Screen,
    ) -> io::Result<()> {
        let accepted = self
            .port
            .as_ref()
            .map(|port| port.accept(&session_options(options, self.duplicates)));
        let (session, ticket) = accepted.transpose()?.unzip();
        let frames = Frames::new(channel);
        let ticket = ticket.map(|ticket| ticket.to_bytes());
        frames
            .write_one(0, ticket.as_slice().as_flattened())
            .await?;

        let conduit = Conduit::new(session, &self.meter);
        let answer = {
            let conduit = conduit.clone();
            move |flow, message| conduit.send(flow, message)
        };
        let nat = Nat::new(screen, answer, self.sockets.clone(), self.meter.clone());
        tokio::select! {
            error = conduit.run(frames, |flow, message| nat.send(flow, message)) => Err(error),
            never = keep_sweeping(|| nat.sweep()) => match never {},
        }
    }
}
