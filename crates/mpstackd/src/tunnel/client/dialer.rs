//! Makes channels to one server.

use std::io;

use mpstack::{Group, Stack, Stream};
use tokio::{
    sync::watch,
    time::{error::Elapsed, timeout},
};

use crate::{
    net::{self, Destination, Resolver},
    shared::Shared,
    tunnel::{Channel, HANDSHAKE_TIMEOUT, key::Key, message::ClientId, registry::Registry},
};

pub const SILENCE: &str =
    "no answer over any link; is it running, its port open, and does it take this --carrier?";

pub struct Dialer {
    pub stack: Stack,
    pub resolver: Resolver,
    pub registry: Registry,
    key: watch::Sender<Key>,
    client: ClientId,
    pub group: Group,
    udp_fallback: bool,
}

impl Dialer {
    pub fn new(
        shared: &Shared,
        server: Destination,
        key: Key,
        client: ClientId,
        group: Group,
    ) -> Self {
        Self {
            resolver: Resolver::new(shared.stack.clone(), server),
            stack: shared.stack.clone(),
            udp_fallback: shared.settings().carrier.may_fall_back(),
            registry: Registry::default(),
            key: watch::Sender::new(key),
            client,
            group,
        }
    }

    /// Returns whether it is another key, whose predecessor's channels are then reset.
    pub fn set_key(&self, key: Key) -> bool {
        let is_new = self.key.send_replace(key) != *self.key.borrow();
        if is_new {
            self.registry.reset_all();
        }
        is_new
    }

    pub async fn dial(&self) -> io::Result<Channel> {
        self.dial_through(None).await
    }

    /// Over one link alone, or with `None` over all.
    pub async fn dial_through(&self, uplink: Option<&str>) -> io::Result<Channel> {
        let addresses = self.resolver.addresses().await?;
        let options = self
            .stack
            .options()
            .peer_speaks_mptcp(true)
            .udp_fallback(self.udp_fallback)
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
            Channel::initiate(stream, &key, self.client).await
        };
        let mut channel = timeout(HANDSHAKE_TIMEOUT, dial).await.map_err(silence)??;
        // Enrol before comparing keys: a later change of key then resets this channel too.
        channel.enrol(&self.registry);
        if key != *self.key.borrow() {
            return Err(io::Error::other("the key changed during the handshake"));
        }
        Ok(channel)
    }
}

/// Whether a tunnel server at the other end of `stream` accepts the key.
pub async fn try_server(stream: Stream, key: &Key) -> io::Result<()> {
    let exchange = async {
        Channel::initiate(stream, key, new_client_id()?)
            .await?
            .ping()
            .await
    };
    timeout(HANDSHAKE_TIMEOUT, exchange)
        .await
        .map_err(silence)?
}

pub fn new_client_id() -> io::Result<ClientId> {
    let mut client = ClientId::default();
    getrandom::fill(&mut client)?;
    Ok(client)
}

fn silence(_: Elapsed) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, SILENCE)
}
