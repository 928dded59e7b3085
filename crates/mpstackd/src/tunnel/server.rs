//! The tunnel's far end: authenticates channels and connects their flows.

use std::{io, net::SocketAddr, sync::Arc};

use mpstack::{Listener, Stream};
use tokio::{net::TcpStream, sync::watch, time::timeout};
use tracing::debug;

use super::{
    Channel, HANDSHAKE_TIMEOUT, IDLE_TIMEOUT, OPEN_TIMEOUT,
    greeting::Offer,
    key::Key,
    lobby::Lobby,
    message::{Message, Refusal, Request},
    roster::Roster,
};
use crate::{
    log::warn_throttled,
    net::{self, Destination, Guard, retry_accept},
    relay::{Flow, Link, Socket, relay},
    shared::{Admission, Shared},
};

pub struct Server {
    shared: Arc<Shared>,
    key: watch::Receiver<Key>,
    guard: Guard,
    lobby: Lobby,
    roster: Roster,
}

impl Server {
    pub fn new(shared: Arc<Shared>, key: watch::Receiver<Key>, guard: Guard) -> Arc<Self> {
        Arc::new(Self {
            shared,
            key,
            guard,
            lobby: Lobby::default(),
            roster: Roster::default(),
        })
    }

    pub async fn run(self: Arc<Self>, listener: Listener) {
        let mut key = self.key.clone();
        for arrival in 0.. {
            tokio::select! {
                (stream, peer) = retry_accept(|| listener.accept()) => {
                    tokio::spawn(self.clone().attend(stream, peer, arrival));
                }
                Ok(()) = key.changed() => self.roster.reset_all(),
            }
        }
    }

    async fn attend(self: Arc<Self>, stream: Stream, peer: SocketAddr, arrival: u64) {
        match Box::pin(self.authenticate(stream, arrival)).await {
            Ok((channel, message)) => {
                if let Err(error) = self.serve(channel, message).await {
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
    ) -> io::Result<(Channel, Message)> {
        let given_up = async {
            match timeout(HANDSHAKE_TIMEOUT, self.lobby.evicted(arrival)).await {
                Ok(()) => io::Error::other("too many handshakes are under way"),
                Err(_) => io::Error::other("it did not finish the handshake in time"),
            }
        };
        tokio::pin!(given_up);
        let key = self.key.borrow().clone();
        let records = tokio::select! {
            records = Channel::respond(&mut stream, &key) => records,
            error = &mut given_up => Err(error),
        };
        let records = records.inspect_err(|_| stream.abort())?;
        let channel = Channel::new(stream, records, &self.roster);
        let mut channel = channel.unless_revoked(&key, &self.key.borrow())?;
        let message = tokio::select! {
            message = channel.next_message() => message,
            error = &mut given_up => Err(error),
        };
        let message = message.inspect_err(|_| channel.stream().abort())?;
        Ok((channel, message))
    }

    async fn serve(&self, mut channel: Channel, mut message: Message) -> io::Result<()> {
        loop {
            match message {
                Message::Introduce(_) => {}
                Message::Describe => {
                    let rules = self.guard.rules()?.to_vec();
                    channel.offer(&Offer { rules }).await?;
                }
                Message::Request(Request::Ping) => channel.answer(Ok(())).await?,
                Message::Request(Request::Open(to)) => channel = self.carry(channel, &to).await?,
            }
            message = tokio::select! {
                biased;
                () = self.shared.draining() => return Ok(()),
                message = timeout(IDLE_TIMEOUT, channel.next_message()) => message??,
            };
        }
    }

    /// Answers an open and relays its flow, if there is one. Returns the channel for the next.
    async fn carry(&self, mut channel: Channel, to: &Destination) -> io::Result<Channel> {
        let (socket, admission) = match Box::pin(self.connect(to)).await {
            Ok(connected) => connected,
            Err(refusal) => {
                debug!("no flow to {to}: {refusal}");
                return channel.answer(Err(refusal)).await.map(|()| channel);
            }
        };
        channel.answer(Ok(())).await?;
        let (mut socket, mut flow) = (Socket::new(socket), Flow::new(channel, &self.shared.tally));
        relay(&mut socket, &mut flow).await?;
        tokio::spawn(async move {
            socket.close().await;
            drop(admission);
        });
        Ok(flow.into_link())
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
