//! The tunnel's far end: does what each channel's client asks.

mod account;
mod accounts;
mod authenticator;
mod lobby;
mod published;
mod visitors;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use mpstack::{Group, Listener, Stream};
use tokio::time::timeout;
use tracing::{debug, info};

use super::{
    Channel, IDLE_TIMEOUT, OPEN_TIMEOUT,
    greeting::Offer,
    measure,
    message::{Command, Refusal, Request},
};
use crate::{
    datagrams::{Gateway, Opened, forward},
    log::warn_throttled,
    net::{self, Destination, Port, retry_accept},
    relay::{Flow, Framing, Socket, relay},
    shared::Shared,
};
pub use account::{Account, Grant};
use account::{Member, Seat};
pub use accounts::Accounts;
use authenticator::{Authenticated, Authenticator};
use published::{PortListener, Tenancy};
use visitors::Visitors;

/// Making an offer reads the host's addresses and routes, which is too much for every ping.
const OFFER_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Server {
    shared: Arc<Shared>,
    /// Where it listens, and so where ports are published.
    ip: IpAddr,
    authenticator: Authenticator,
    visitors: Visitors,
    gateway: Option<Gateway>,
}

/// The account and the congestion group that a channel belongs to.
struct Holder {
    account: Arc<Account>,
    group: Arc<Group>,
}

impl Server {
    pub async fn run(
        shared: Arc<Shared>,
        accounts: Arc<Accounts>,
        listener: Listener,
        gateway: Option<Gateway>,
    ) {
        let server = Arc::new(Self {
            shared,
            ip: listener.local_addr().ip(),
            authenticator: Authenticator::new(accounts),
            visitors: Visitors::default(),
            gateway,
        });
        for arrival in 0.. {
            let (stream, peer) = retry_accept(|| listener.accept()).await;
            tokio::spawn(server.clone().attend(stream, peer, arrival));
        }
    }

    async fn attend(self: Arc<Self>, stream: Stream, peer: SocketAddr, arrival: u64) {
        match Box::pin(self.authenticator.authenticate(stream, arrival)).await {
            Ok(authenticated) => {
                if let Err(error) = self.serve(authenticated, peer).await {
                    debug!("tunnel connection from {peer} ended: {error}");
                }
            }
            Err(error) => {
                self.shared.tally.handshakes_failed.add(1);
                warn_throttled!("turned away {peer}: {error}");
            }
        }
    }

    async fn serve(&self, authenticated: Authenticated, peer: SocketAddr) -> io::Result<()> {
        let Authenticated {
            account,
            mut channel,
            first: mut message,
        } = authenticated;
        let group = account.group(match &message {
            Command::Introduce(introduction) => Member::Process(introduction.client),
            _ => Member::Address(peer.ip()),
        });
        channel.stream().control().set_group(&group)?;
        let holder = Holder { account, group };
        let account = &holder.account;
        let mut offered: Option<(Offer, Instant)> = None;
        loop {
            match message {
                Command::Introduce(_) => {}
                Command::Gauge { metered } => {
                    channel.stream().control().set_metered(&metered)?;
                    let mut has_new_offer = false;
                    if let Some((offer, checked_at)) = &mut offered
                        && checked_at.elapsed() > OFFER_CHECK_INTERVAL
                    {
                        (has_new_offer, *checked_at) =
                            (*offer != self.offer(account)?, Instant::now());
                    }
                    channel.send_gauges(has_new_offer).await?;
                }
                Command::Measure { is_download } => {
                    let seat = account.admit(&self.shared).ok_or(Refusal::Busy);
                    channel
                        .answer(seat.as_ref().map(drop).map_err(|busy| *busy))
                        .await?;
                    if seat.is_ok() {
                        Box::pin(measure::serve(channel, is_download)).await;
                        return Ok(());
                    }
                }
                Command::Describe => {
                    let offer = self.offer(account)?;
                    channel.offer(&offer).await?;
                    offered = Some((offer, Instant::now()));
                }
                Command::Request(Request::Ping) => channel.answer(Ok(())).await?,
                Command::Request(Request::Open(to)) => {
                    let opened = Box::pin(self.connect(account, &to)).await;
                    let opened = opened.inspect_err(|cause| debug!("no flow to {to}: {cause}"));
                    channel = self.carry(channel, opened).await?;
                }
                Command::Publish(port) => match Box::pin(self.open_port(account, port)).await {
                    Ok(opened) => {
                        return Box::pin(self.publish(&holder, channel, port, opened)).await;
                    }
                    Err(refusal) => channel.answer(Err(refusal)).await?,
                },
                Command::Datagrams => match &self.gateway {
                    Some(gateway) => {
                        return Box::pin(self.carry_datagrams(gateway, &holder, channel)).await;
                    }
                    None => channel.answer(Err(Refusal::NotAllowed)).await?,
                },
                Command::Claim(visitor_id) => {
                    let claimed = self.visitors.claim(account, visitor_id);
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

    fn offer(&self, account: &Account) -> io::Result<Offer> {
        let guard = account.guard().ok_or(io::ErrorKind::PermissionDenied)?;
        Ok(Offer {
            rules: guard.rules()?.to_vec(),
            takes_datagrams: self.gateway.is_some(),
        })
    }

    /// Answers, and relays the flow if there is one. Returns the channel for the next.
    async fn carry(
        &self,
        mut channel: Channel,
        opened: Result<(Socket, Seat), Refusal>,
    ) -> io::Result<Channel> {
        channel
            .answer(opened.as_ref().map(drop).map_err(|refusal| *refusal))
            .await?;
        let Ok((mut outside, seat)) = opened else {
            return Ok(channel);
        };
        let mut flow = Flow::new(channel, &self.shared.tally);
        relay(&mut outside, &mut flow).await?;
        tokio::spawn(async move {
            outside.close().await;
            drop(seat);
        });
        Ok(flow.into_framing())
    }

    /// Grants the channel to datagrams.
    async fn open_conduit(
        &self,
        gateway: &Gateway,
        holder: &Holder,
        mut channel: Channel,
    ) -> io::Result<Opened<Channel>> {
        channel.answer(Ok(())).await?;
        let options = self.shared.stack.options().group((*holder.group).clone());
        let settings = (&options, channel.cipher());
        gateway
            .accept(channel, settings, holder.account.roster.traffic().clone())
            .await
    }

    async fn carry_datagrams(
        &self,
        gateway: &Gateway,
        holder: &Holder,
        channel: Channel,
    ) -> io::Result<()> {
        let (opened, account) = (
            self.open_conduit(gateway, holder, channel).await?,
            holder.account.clone(),
        );
        let screen = move |ip| account.guard().is_some_and(|guard| guard.permits(ip));
        tokio::select! {
            error = gateway.serve(opened, Arc::new(screen)) => Err(error),
            () = self.shared.draining() => Ok(()),
        }
    }

    async fn connect(
        &self,
        account: &Account,
        to: &Destination,
    ) -> Result<(Socket, Seat), Refusal> {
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
            Ok((Socket::new(stream), seat))
        };
        timeout(OPEN_TIMEOUT, connect)
            .await
            .unwrap_or(Err(Refusal::TimedOut))
    }

    async fn open_port(
        &self,
        account: &Account,
        port: Port,
    ) -> Result<(Tenancy, PortListener), Refusal> {
        let name = account.name();
        if !account.may_publish(port) {
            warn_throttled!("refused to publish {port} for {name:?}: its `ports` do not cover it");
            return Err(Refusal::NotAllowed);
        }
        if port.is_udp && self.gateway.is_none() {
            warn_throttled!("refused to publish {port} for {name:?}: `datagrams` is off");
            return Err(Refusal::NotAllowed);
        }
        let opened = account
            .published
            .open(self.ip, port)
            .await
            .map_err(|error| {
                warn_throttled!("cannot publish {port} for {name:?}: {error}");
                Refusal::Busy
            })?;
        info!("published {port} for {name:?}");
        Ok(opened)
    }

    /// Serves the port for as long as it is this channel's.
    async fn publish(
        &self,
        holder: &Holder,
        channel: Channel,
        port: Port,
        (mut tenancy, listener): (Tenancy, PortListener),
    ) -> io::Result<()> {
        let serve = async move {
            match (listener, &self.gateway) {
                (PortListener::Tcp(listener), _) => {
                    self.visitors
                        .announce(&self.shared, &holder.account, channel, listener)
                        .await
                }
                (PortListener::Udp(socket), Some(gateway)) => {
                    let opened = self.open_conduit(gateway, holder, channel).await?;
                    Err(forward::publish(opened, socket, self.shared.datagrams.clone()).await)
                }
                (PortListener::Udp(_), None) => Ok(()),
            }
        };
        tokio::select! {
            ended = serve => ended,
            () = tenancy.superseded() => Ok(()),
            () = holder.account.loses(port) => Ok(()),
            () = self.shared.draining() => Ok(()),
        }
    }
}
