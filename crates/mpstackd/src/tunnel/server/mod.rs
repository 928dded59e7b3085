//! The tunnel's far end: does what each channel's client asks.

mod account;
mod accounts;
mod door;
mod lobby;
mod published;
mod visitors;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use mpstack::{Listener, Options, Stream};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tracing::{debug, info};

use super::{
    Channel, IDLE_TIMEOUT, OPEN_TIMEOUT,
    greeting::Offer,
    measure,
    message::{Message, Refusal, Request},
};
use crate::{
    config::Settings,
    datagrams::Gateway,
    log::warn_throttled,
    net::{self, Destination, Port, retry_accept},
    relay::{Flow, Link, Socket, relay},
    shared::Shared,
};
pub use account::{Account, Grant};
use account::{Member, Seat};
pub use accounts::Accounts;
use door::{Door, Entered};
use published::Visitor;
use visitors::Visitors;

/// The visitors of one port that may wait to be announced. More are reset.
const MAX_UNANNOUNCED: usize = 1024;

pub struct Server {
    shared: Arc<Shared>,
    settings: watch::Receiver<Settings>,
    /// Where it listens, and so where ports are published.
    ip: IpAddr,
    door: Door,
    visitors: Visitors,
    gateway: Option<Gateway>,
}

impl Server {
    pub async fn run(
        shared: Arc<Shared>,
        settings: watch::Receiver<Settings>,
        accounts: Arc<Accounts>,
        listener: Listener,
        gateway: Option<Gateway>,
    ) {
        let server = Arc::new(Self {
            shared,
            settings,
            ip: listener.local_addr().ip(),
            door: Door::new(accounts),
            visitors: Visitors::default(),
            gateway,
        });
        for arrival in 0.. {
            let (stream, peer) = retry_accept(|| listener.accept()).await;
            tokio::spawn(server.clone().attend(stream, peer, arrival));
        }
    }

    async fn attend(self: Arc<Self>, stream: Stream, peer: SocketAddr, arrival: u64) {
        match Box::pin(self.door.authenticate(stream, arrival)).await {
            Ok(entered) => {
                if let Err(error) = self.serve(entered, peer).await {
                    debug!("tunnel connection from {peer} ended: {error}");
                }
            }
            Err(error) => {
                self.shared.tally.handshakes_failed.add(1);
                warn_throttled!("turned away {peer}: {error}");
            }
        }
    }

    async fn serve(&self, entered: Entered, peer: SocketAddr) -> io::Result<()> {
        let Entered {
            account,
            mut channel,
            first: mut message,
        } = entered;
        let group = account.group(match &message {
            Message::Introduce(introduction) => Member::Process(introduction.client),
            _ => Member::Address(peer.ip()),
        });
        channel.stream().control().set_group(&group)?;
        loop {
            match message {
                Message::Introduce(introduction) => {
                    if introduction.wants_no_copies {
                        let scheduler = self.settings.borrow().scheduler_with(Some(0));
                        channel.stream().control().set_scheduler(scheduler)?;
                    }
                }
                Message::Measure { is_download } => {
                    let seat = account.admit(&self.shared).ok_or(Refusal::Busy);
                    channel
                        .answer(seat.as_ref().map(drop).map_err(|busy| *busy))
                        .await?;
                    if seat.is_ok() {
                        Box::pin(measure::serve(channel, is_download)).await;
                        return Ok(());
                    }
                }
                Message::Describe => {
                    let guard = account.guard().ok_or(io::ErrorKind::PermissionDenied)?;
                    let rules = guard.rules()?.to_vec();
                    let takes_datagrams = self.gateway.is_some();
                    channel
                        .offer(&Offer {
                            rules,
                            takes_datagrams,
                        })
                        .await?;
                }
                Message::Request(Request::Ping) => channel.answer(Ok(())).await?,
                Message::Request(Request::Open(to)) => {
                    let opened = Box::pin(self.connect(&account, &to)).await;
                    let opened = opened.inspect_err(|cause| debug!("no flow to {to}: {cause}"));
                    channel = self.carry(channel, opened).await?;
                }
                Message::Publish(port) => {
                    if Box::pin(self.publish(&account, &mut channel, port)).await? {
                        return Ok(());
                    }
                }
                Message::Datagrams => match &self.gateway {
                    Some(gateway) => {
                        let options = self.shared.stack.options().group((*group).clone());
                        return Box::pin(self.carry_datagrams(gateway, account, channel, &options))
                            .await;
                    }
                    None => channel.answer(Err(Refusal::NotAllowed)).await?,
                },
                Message::Claim(ticket) => {
                    let claimed = self.visitors.claim(&account, ticket);
                    channel = self
                        .carry(channel, claimed.ok_or(Refusal::TimedOut))
                        .await?;
                }
            }
            message = tokio::select! {
                biased;
                () = self.shared.draining() => return Ok(()),
                message = timeout(IDLE_TIMEOUT, channel.next_message()) => message??,
            };
        }
    }

    /// Answers, and relays the flow if there is one. Returns the channel for the next.
    async fn carry(
        &self,
        mut channel: Channel,
        opened: Result<(Visitor, Seat), Refusal>,
    ) -> io::Result<Channel> {
        channel
            .answer(opened.as_ref().map(drop).map_err(|refusal| *refusal))
            .await?;
        let Ok((outside, seat)) = opened else {
            return Ok(channel);
        };
        let mut flow = Flow::new(channel, &self.shared.tally);
        match outside {
            Visitor::Udp(mut datagrams) => relay(&mut datagrams, &mut flow).await?,
            Visitor::Tcp(mut socket) => {
                relay(&mut socket, &mut flow).await?;
                tokio::spawn(async move {
                    socket.close().await;
                    drop(seat);
                });
            }
        }
        Ok(flow.into_link())
    }

    async fn carry_datagrams(
        &self,
        gateway: &Gateway,
        account: Arc<Account>,
        mut channel: Channel,
        options: &Options,
    ) -> io::Result<()> {
        channel.answer(Ok(())).await?;
        let screen = move |ip| account.guard().is_some_and(|guard| guard.permits(ip));
        tokio::select! {
            ended = gateway.serve(channel, options, Arc::new(screen)) => ended,
            () = self.shared.draining() => Ok(()),
        }
    }

    async fn connect(
        &self,
        account: &Account,
        to: &Destination,
    ) -> Result<(Visitor, Seat), Refusal> {
        let seat = account.admit(&self.shared).ok_or(Refusal::Busy)?;
        let connect = async {
            let mut addresses = to.resolve().await.map_err(|_| Refusal::UnknownName)?;
            let guard = account.guard().ok_or(Refusal::NotAllowed)?;
            guard.screen(&mut addresses)?;
            if addresses.is_empty() {
                self.shared.tally.destinations_refused.add(1);
                warn_throttled!("refused {to}: it is private or our own, and no --allow covers it");
                return Err(Refusal::NotAllowed);
            }
            let stream = net::connect_tcp(addresses).await?;
            Ok((Visitor::Tcp(Socket::new(stream)), seat))
        };
        timeout(OPEN_TIMEOUT, connect)
            .await
            .unwrap_or(Err(Refusal::TimedOut))
    }

    /// Announces the port's visitors for as long as both last. Returns `false` if it was refused.
    async fn publish(
        &self,
        account: &Arc<Account>,
        channel: &mut Channel,
        port: Port,
    ) -> io::Result<bool> {
        let name = account.name();
        if !account.may_publish(port) {
            warn_throttled!("refused to publish {port} for {name:?}: its `ports` do not cover it");
            return channel
                .answer(Err(Refusal::NotAllowed))
                .await
                .map(|()| false);
        }
        let tenancy = match account.published.open(self.ip, port).await {
            Ok(tenancy) => tenancy,
            Err(error) => {
                warn_throttled!("cannot publish {port} for {name:?}: {error}");
                return channel.answer(Err(Refusal::Busy)).await.map(|()| false);
            }
        };
        info!("published {port} for {name:?}");
        let (tickets, mut unannounced) = mpsc::channel(MAX_UNANNOUNCED);
        let arrive = |visitor| {
            if let (Ok(place), Some(seat)) = (tickets.try_reserve(), account.admit(&self.shared))
                && let Some(ticket) = self.visitors.admit(account, visitor, seat)
            {
                place.send(ticket);
            }
        };
        let announce = async {
            channel.answer(Ok(())).await?;
            loop {
                tokio::select! {
                    Some(ticket) = unannounced.recv() => channel.announce(ticket).await?,
                    () = channel.broken() => return Ok(true),
                }
            }
        };
        tokio::select! {
            ended = announce => ended,
            () = tenancy.serve(arrive) => Ok(true),
            () = account.loses(port) => Ok(true),
            () = self.shared.draining() => Ok(true),
        }
    }
}
