//! The server's end of datagrams: a session for each client that asks, and the NAT that they share.

use std::{convert::Infallible, io, net::IpAddr, num::NonZeroU16, sync::Arc};

use mpstack::{Listener, datagram};
use tokio::sync::watch;
use tracing::warn;

use super::{
    account::{Account, Process},
    accounts::Accounts,
};
use crate::{
    config::ServerSettings,
    datagrams::{Nat, Opened, Subscriber, Terms, keep_sweeping, session_options},
    net::ServerPort,
    shared::Shared,
    tunnel::Channel,
};

/// Flows of all clients together. Each has a socket, and TCP must keep most of the descriptors.
const MAX_SOCKETS: usize = 16_384;

pub struct Gateway {
    shared: Arc<Shared>,
    accounts: Arc<Accounts>,
    nat: Arc<Nat>,
    state: watch::Sender<State>,
}

enum State {
    Off,
    /// The UDP port could not be had.
    InChannels,
    On(datagram::Port),
}

struct KeyTerms {
    account: Arc<Account>,
    accounts: Arc<Accounts>,
}

impl Gateway {
    pub fn new(shared: Arc<Shared>, accounts: Arc<Accounts>) -> Self {
        Self {
            nat: Nat::new(
                sockets(&shared),
                shared.datagrams.clone(),
                shared.lookups.clone(),
            ),
            state: watch::Sender::new(State::Off),
            shared,
            accounts,
        }
    }

    pub fn is_on(&self) -> bool {
        !matches!(*self.state.borrow(), State::Off)
    }

    pub async fn turned_off(&self) {
        let mut state = self.state.subscribe();
        state
            .wait_for(|state| matches!(state, State::Off))
            .await
            .ok();
    }

    /// Opens or closes the UDP port, and follows the limits and the keys' `ports`.
    pub async fn apply(&self, settings: &watch::Receiver<ServerSettings>, listener: &Listener) {
        self.nat.set_capacity(sockets(&self.shared));
        self.nat.sweep();
        let is_wanted = settings.borrow().datagrams;
        if is_wanted == self.is_on() {
            return;
        }
        let without_port = |error| {
            warn!("UDP: {error}; datagrams will travel inside the tunnel's TCP");
            State::InChannels
        };
        self.state.send_replace(match is_wanted {
            true => listener
                .datagram_port()
                .await
                .map_or_else(without_port, State::On),
            false => State::Off,
        });
    }

    pub async fn maintain(&self) -> Infallible {
        keep_sweeping(|| self.nat.sweep()).await
    }

    /// Its flows and ports outlast any one channel.
    pub fn subscriber<'a>(&self, process: &'a Process) -> &'a Arc<Subscriber> {
        process.datagrams.get_or_init(|| {
            let (account, accounts) = (process.account.clone(), self.accounts.clone());
            self.nat
                .subscribe(process.owner, KeyTerms { account, accounts })
        })
    }

    /// Carries a client's datagrams on a channel that was just granted, until that ends or the client
    /// must ask anew. The client knows this host by `aliases`.
    pub async fn serve(
        &self,
        process: &Process,
        channel: Channel,
        aliases: Vec<IpAddr>,
    ) -> io::Result<()> {
        let options = self.shared.stack.options().group((*process.group).clone());
        let duplicates = self.shared.settings().duplicates;
        let options = session_options(&options, channel.cipher(), duplicates);
        let port = match &*self.state.borrow() {
            State::On(port) => Some(port.clone()),
            _ => None,
        };
        let (meter, traffic) = (&self.shared.datagrams, process.account.registry.traffic());
        let opened =
            Opened::accept(channel, port.as_ref(), &options, meter, traffic.clone()).await?;
        tokio::select! {
            error = self.subscriber(process).serve(opened, aliases) => Err(error),
            () = self.shared.until(|settings| settings.duplicates != duplicates) => Ok(()),
            () = self.turned_off() => Ok(()),
        }
    }

    /// Ends the flow, if there is one, that has this outside port.
    pub async fn vacate(&self, port: u16) {
        self.nat.vacate(port).await;
    }
}

fn sockets(shared: &Shared) -> usize {
    (shared.connections.limit() / 4).clamp(64, MAX_SOCKETS)
}

impl Terms for KeyTerms {
    fn permits(&self, ip: IpAddr) -> bool {
        self.account.guard().is_some_and(|guard| guard.permits(ip))
    }

    fn max_flows(&self) -> usize {
        self.account.max_connections()
    }

    fn is_reserved(&self, port: u16) -> bool {
        self.accounts.is_reserved(port)
    }

    fn is_own(&self, port: u16) -> bool {
        let port = NonZeroU16::new(port).map(|number| ServerPort {
            number,
            is_udp: true,
        });
        port.is_some_and(|port| self.account.may_publish(port))
    }
}
