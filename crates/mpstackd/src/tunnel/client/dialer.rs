//! Makes channels to one server.

use std::{
    io,
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use mpstack::{Options, Stack};
use tokio::{sync::watch, time::timeout};

use crate::{
    net::{self, Destination, Resolver},
    tunnel::{
        Channel, HANDSHAKE_TIMEOUT,
        greeting::Introduction,
        key::Key,
        message::{Answer, Request},
        roster::Roster,
    },
};

pub const SILENCE: &str =
    "no answer over any link; is it running, its port open, and --carrier the same at both ends?";

pub struct Dialer {
    pub stack: Stack,
    pub resolver: Resolver,
    pub roster: Roster,
    key: watch::Receiver<Key>,
    introduction: Introduction,
    /// The server is known to take an introduction. One that does not closes the channel.
    takes_introduction: AtomicBool,
}

impl Dialer {
    pub fn new(
        stack: Stack,
        server: Destination,
        key: watch::Receiver<Key>,
        introduction: Introduction,
    ) -> Self {
        Self {
            resolver: Resolver::new(stack.clone(), server),
            stack,
            roster: Roster::default(),
            key,
            introduction,
            takes_introduction: false.into(),
        }
    }

    pub async fn dial(&self) -> io::Result<Channel> {
        let addresses = self.resolver.addresses().await?;
        let key = self.key.borrow().clone();
        let channel = handshake(&self.stack, addresses, &key, &self.roster).await?;
        channel.unless_revoked(&key, &self.key.borrow())
    }

    /// Introduces us first, if that is still to do on this channel.
    pub async fn ask(&self, channel: &mut Channel, request: &Request) -> io::Result<Answer> {
        if channel.is_introduced() || !self.takes_introduction.load(Relaxed) {
            return channel.ask(request).await;
        }
        channel.introduce(&self.introduction).await?;
        // Behind a balancer, this channel may lead to an older server than the one that was asked.
        let answer = channel.ask(request).await;
        answer.inspect_err(|_| self.set_takes_introduction(false))
    }

    pub fn set_takes_introduction(&self, takes: bool) {
        self.takes_introduction.store(takes, Relaxed);
    }
}

/// Whether a tunnel server at this address accepts the key.
pub async fn try_server(stack: &Stack, server: SocketAddr, key: &Key) -> io::Result<()> {
    let mut channel = handshake(stack, vec![server], key, &Roster::default()).await?;
    // A server counts a channel that closes before its first request as a failed handshake.
    let answer = timeout(HANDSHAKE_TIMEOUT, channel.ask(&Request::Ping)).await;
    answer?.map(drop)
}

async fn handshake(
    stack: &Stack,
    addresses: Vec<SocketAddr>,
    key: &Key,
    roster: &Roster,
) -> io::Result<Channel> {
    let options: Options = stack.options().peer_speaks_mptcp(true);
    let dial = async {
        let stream = net::connect_multipath(stack, addresses, options).await?;
        Channel::initiate(stream, key, roster).await
    };
    let silence = |_| io::Error::new(io::ErrorKind::TimedOut, SILENCE);
    timeout(HANDSHAKE_TIMEOUT, dial).await.map_err(silence)?
}
