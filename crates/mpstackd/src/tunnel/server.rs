//! The tunnel's far end: authenticates channels and connects their flows.

use std::{io, net::SocketAddr, sync::Arc};

use mpstack::{Listener, Stream};
use tokio::{net::TcpStream, time::timeout};
use tracing::debug;

use super::{
    Channel, Guard, HANDSHAKE_TIMEOUT, IDLE_TIMEOUT, OPEN_TIMEOUT,
    key::Key,
    lobby::Lobby,
    message::{Refusal, Request},
};
use crate::{
    daemon::{Admission, Shared},
    ingress::retry_accept,
    log::warn_throttled,
    net::{self, Destination},
    relay::{Flow, Link, relay},
};

pub struct Server {
    shared: Arc<Shared>,
    key: Key,
    guard: Guard,
    lobby: Lobby,
}

impl Server {
    pub fn new(shared: Arc<Shared>, key: Key, guard: Guard) -> Arc<Self> {
        Arc::new(Self {
            shared,
            key,
            guard,
            lobby: Lobby::default(),
        })
    }

    pub async fn run(self: Arc<Self>, listener: Listener) {
        for arrival in 0.. {
            let (stream, peer) = retry_accept(|| listener.accept()).await;
            tokio::spawn(self.clone().attend(stream, peer, arrival));
        }
    }

    async fn attend(self: Arc<Self>, stream: Stream, peer: SocketAddr, arrival: u64) {
        match Box::pin(self.authenticate(stream, arrival)).await {
            Ok((channel, request)) => {
                if let Err(error) = self.serve(channel, request).await {
                    debug!("tunnel connection from {peer} ended: {error}");
                }
            }
            Err(error) => {
                self.shared.tally.handshakes_failed.add(1);
                warn_throttled!("turned away {peer}: {error}");
            }
        }
    }

    /// The client is proven by its first record, which a replayed hello cannot produce. Whoever
    /// fails is reset, since an orderly close would let it keep our state alive.
    async fn authenticate(
        &self,
        mut stream: Stream,
        arrival: u64,
    ) -> io::Result<(Channel, Request)> {
        let given_up = async {
            match timeout(HANDSHAKE_TIMEOUT, self.lobby.evicted(arrival)).await {
                Ok(()) => io::Error::other("too many handshakes are under way"),
                Err(_) => io::Error::other("it did not finish the handshake in time"),
            }
        };
        tokio::pin!(given_up);
        let records = tokio::select! {
            records = Channel::respond(&mut stream, &self.key) => records,
            error = &mut given_up => Err(error),
        };
        let records = records.inspect_err(|_| stream.abort())?;
        let mut channel = Channel::new(stream, records);
        let request = tokio::select! {
            request = channel.next_request() => request,
            error = &mut given_up => Err(error),
        };
        let request = request.inspect_err(|_| channel.stream().abort())?;
        Ok((channel, request))
    }

    async fn serve(&self, mut channel: Channel, mut request: Request) -> io::Result<()> {
        loop {
            match request {
                Request::Ping => channel.answer(Ok(())).await?,
                Request::Open(to) => match Box::pin(self.connect(&to)).await {
                    Ok((socket, _admission)) => {
                        channel.answer(Ok(())).await?;
                        channel = relay(socket, Flow::new(channel, &self.shared.tally)).await?;
                    }
                    Err(refusal) => {
                        debug!("no flow to {to}: {refusal}");
                        channel.answer(Err(refusal)).await?;
                    }
                },
            }
            request = tokio::select! {
                biased;
                () = self.shared.draining() => return Ok(()),
                request = timeout(IDLE_TIMEOUT, channel.next_request()) => request??,
            };
        }
    }

    async fn connect(&self, to: &Destination) -> Result<(TcpStream, Admission), Refusal> {
        let admission = self.shared.admit().ok_or(Refusal::Busy)?;
        let connect = async {
            let mut addresses = to.resolve().await.map_err(|_| Refusal::UnknownName)?;
            self.guard.screen(&mut addresses)?;
            if addresses.is_empty() {
                self.shared.tally.destinations_refused.add(1);
                warn_throttled!("refused {to}: it is private or our own, and no --allow covers it");
                return Err(Refusal::NotAllowed);
            }
            Ok((net::connect_tcp(addresses).await?, admission))
        };
        timeout(OPEN_TIMEOUT, connect)
            .await
            .unwrap_or(Err(Refusal::TimedOut))
    }
}
