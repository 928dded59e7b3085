//! Makes channels to one server.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use mpstack::{Group, Stack, Stream};
use tokio::{
    sync::watch,
    time::{error::Elapsed, timeout},
};

use crate::{
    net::{self, Destination, Resolver},
    tunnel::{
        Channel, HANDSHAKE_TIMEOUT, greeting::Introduction, handshake::Version, key::Key,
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
    pub group: Group,
    /// The server is known to speak only version 1.
    is_old: AtomicBool,
}

impl Dialer {
    pub fn new(
        stack: Stack,
        server: Destination,
        key: watch::Receiver<Key>,
        introduction: Introduction,
        group: Group,
    ) -> Self {
        Self {
            resolver: Resolver::new(stack.clone(), server),
            stack,
            roster: Roster::default(),
            key,
            introduction,
            group,
            is_old: false.into(),
        }
    }

    /// In the version that the server is known to speak.
    pub async fn dial(&self) -> io::Result<Channel> {
        match self.is_old.load(Relaxed) {
            true => self.dial_in(Version::Unnamed, None).await,
            false => self.dial_afresh().await,
        }
    }

    /// In the newest version that the server takes.
    pub async fn dial_afresh(&self) -> io::Result<Channel> {
        match self.dial_in(Version::Named, None).await {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.dial_in(Version::Unnamed, None).await
            }
            dialled => dialled,
        }
    }

    pub fn set_old(&self, is_old: bool) {
        self.is_old.store(is_old, Relaxed);
    }

    /// Over one link alone.
    pub async fn dial_through(&self, uplink: &str) -> io::Result<Channel> {
        self.dial_in(Version::Named, Some(uplink)).await
    }

    async fn dial_in(&self, version: Version, uplink: Option<&str>) -> io::Result<Channel> {
        let addresses = self.resolver.addresses().await?;
        let options = self
            .stack
            .options()
            .peer_speaks_mptcp(true)
            .group(self.group.clone());
        let key = self.key.borrow().clone();
        let dial = async {
            let stream = match uplink {
                None => net::connect_multipath(&self.stack, addresses, options).await?,
                Some(uplink) => {
                    net::race(addresses, |to| {
                        self.stack.connect_through(uplink, to, options.clone())
                    })
                    .await?
                }
            };
            Channel::initiate(stream, &key, version).await
        };
        let mut channel = timeout(HANDSHAKE_TIMEOUT, dial).await.map_err(silence)??;
        // Enrol before comparing keys: a later change of key then resets this channel too.
        channel.enrol(&self.roster);
        if key != *self.key.borrow() {
            return Err(io::Error::other("the key changed during the handshake"));
        }
        if !channel.is_old() {
            channel.introduce(&self.introduction).await?;
        }
        Ok(channel)
    }
}

/// Whether a tunnel server at the other end of `stream` accepts the key.
pub async fn try_server(stream: Stream, key: &Key) -> io::Result<()> {
    // Every server takes version 1, and counts a channel without a request as a failed handshake.
    let exchange = async {
        Channel::initiate(stream, key, Version::Unnamed)
            .await?
            .ping()
            .await
    };
    timeout(HANDSHAKE_TIMEOUT, exchange)
        .await
        .map_err(silence)?
}

fn silence(_: Elapsed) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, SILENCE)
}
