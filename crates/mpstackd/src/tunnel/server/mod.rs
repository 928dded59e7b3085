//! The tunnel's far end: does what each channel's client asks.

mod account;
mod accounts;
mod authenticator;
mod doors;
mod gateway;
mod published;
mod visitors;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use mpstack::Stream;
use tokio::{sync::watch, time::timeout};
use tracing::{debug, info};

use super::{
    Channel, IDLE_TIMEOUT, OPEN_TIMEOUT, measure,
    message::{Command, Refusal},
    offer::Offer,
};
use crate::{
    config::ServerSettings,
    fair::{Device, Quota, Share},
    log::warn_throttled,
    net::{self, Destination, ServerPort, retry_accept},
    relay::{Flow, Framing, Socket, relay},
    shared::Shared,
};
pub use account::Account;
use account::Process;
pub use accounts::Accounts;
use authenticator::{Authenticated, Authenticator, MAX_PENDING};
pub use doors::Doors;
use gateway::Gateway;
use published::{PortListener, Tenancy};
use visitors::Visitors;

/// Making an offer reads the host's addresses and routes, which is too much for every ping.
const OFFER_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Channels that carry no flow: enough for 4,000 idle clients, or 600 busy ones.
const MAX_IDLE: usize = 32_768;
/// The connections that a server holds beside those that it relays.
pub const SPARE_CHANNELS: usize = MAX_IDLE + MAX_PENDING;
/// Among a client's idle channels, those that hold its datagrams and ports have a share of their own.
const STANDING: Device = Device(1);

pub struct Server {
    shared: Arc<Shared>,
    /// Where it listens, and so where ports are published.
    ip: IpAddr,
    /// Behind a load balancer: the addresses that reach this server alone.
    unshared: Vec<SocketAddr>,
    authenticator: Authenticator,
    idle: Quota,
    visitors: Visitors,
    gateway: Gateway,
}

impl Server {
    /// Returns what accepts its channels.
    pub async fn start(
        shared: Arc<Shared>,
        accounts: Arc<Accounts>,
        doors: Doors,
        mut settings: watch::Receiver<ServerSettings>,
    ) -> impl Future<Output = ()> {
        let server = Arc::new(Self {
            ip: doors.local_addr().ip(),
            unshared: doors.unshared.clone(),
            authenticator: Authenticator::new(accounts.clone()),
            idle: Quota::new(MAX_IDLE),
            visitors: Visitors::default(),
            gateway: Gateway::new(shared.clone(), accounts),
            shared,
        });
        server.gateway.apply(&settings, doors.own()).await;
        async move {
            let accept = async {
                loop {
                    let (stream, peer) = retry_accept(|| doors.accept()).await;
                    tokio::spawn(server.clone().attend(stream, peer));
                }
            };
            let follow_settings = async {
                while settings.changed().await.is_ok() {
                    server.gateway.apply(&settings, doors.own()).await;
                }
            };
            tokio::join!(accept, follow_settings, server.gateway.maintain());
        }
    }

    async fn attend(self: Arc<Self>, stream: Stream, peer: SocketAddr) {
        match Box::pin(self.authenticator.authenticate(stream)).await {
            Ok(authenticated) => {
                if let Err(error) = self.serve(authenticated).await {
                    debug!("tunnel connection from {peer} ended: {error}");
                }
            }
            Err(error) => {
                self.shared.tally.handshakes_failed.add(1);
                warn_throttled!("turned away {peer}: {error}");
            }
        }
    }

    async fn serve(&self, authenticated: Authenticated) -> io::Result<()> {
        let Authenticated {
            account,
            client,
            mut channel,
        } = authenticated;
        let process = account.process(client, &self.shared);
        let _enrolment = process.registry.enrol(channel.stream().control());
        channel.stream().control().set_group(&process.group)?;
        let mut offered: Option<(Offer, Instant)> = None;
        let mut is_new = true;
        loop {
            let place = self.idle.displace(process.owner);
            let command = tokio::select! {
                biased;
                // A channel that was dialled for a flow gets that flow.
                () = self.shared.draining(), if !is_new => return Ok(()),
                command = place.hold(timeout(IDLE_TIMEOUT, channel.next_message())) => command???,
            };
            drop(place);
            is_new = false;
            match command {
                Command::Ping => channel.answer(Ok(())).await?,
                Command::Open(device, to) => {
                    channel.stream().control().set_tenant(device.tenant())?;
                    let opened = Box::pin(self.connect(&process, device, &to)).await;
                    let opened = opened.inspect_err(|cause| debug!("no flow to {to}: {cause}"));
                    channel = self.carry(channel, opened).await?;
                }
                Command::Claim(visitor_id) => {
                    channel
                        .stream()
                        .control()
                        .set_tenant(Device::default().tenant())?;
                    let claimed = self.visitors.claim(&account, visitor_id);
                    channel = self
                        .carry(channel, claimed.ok_or(Refusal::TimedOut))
                        .await?;
                }
                Command::Describe => {
                    let offer = self.offer(&account, &channel)?;
                    channel.offer(&offer).await?;
                    offered = Some((offer, Instant::now()));
                }
                Command::Gauge { metered } => {
                    channel.stream().control().set_reserves(&metered)?;
                    let mut has_new_offer = false;
                    if let Some((offer, checked_at)) = &mut offered
                        && checked_at.elapsed() > OFFER_CHECK_INTERVAL
                    {
                        (has_new_offer, *checked_at) =
                            (*offer != self.offer(&account, &channel)?, Instant::now());
                    }
                    channel.send_gauges(has_new_offer).await?;
                }
                Command::Measure { is_download } => {
                    match process.admit(process.owner, &self.shared) {
                        Some(_share) => {
                            channel.answer(Ok(())).await?;
                            Box::pin(measure::serve(channel, is_download)).await;
                            return Ok(());
                        }
                        None => channel.answer(Err(Refusal::Busy)).await?,
                    }
                }
                Command::Publish(port) => match Box::pin(self.open_port(&account, port)).await {
                    Ok(opened) => {
                        let publish = Box::pin(self.publish(&process, channel, port, opened));
                        return self.stand(&process, publish).await;
                    }
                    Err(refusal) => channel.answer(Err(refusal)).await?,
                },
                Command::Datagrams(addresses) if self.gateway.is_on() => {
                    channel.answer(Ok(())).await?;
                    let aliases = addresses.iter().map(SocketAddr::ip).collect();
                    let serve = Box::pin(self.gateway.serve(&process, channel, aliases));
                    return self.stand(&process, serve).await;
                }
                Command::Datagrams(_) => channel.answer(Err(Refusal::NotAllowed)).await?,
            }
        }
    }

    /// Runs what a channel does for good, until the daemon drains.
    async fn stand(
        &self,
        process: &Process,
        job: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let place = self.idle.displace(process.owner.device(STANDING));
        tokio::select! {
            ended = place.hold(job) => ended?,
            () = self.shared.draining() => Ok(()),
        }
    }

    fn offer(&self, account: &Account, channel: &Channel) -> io::Result<Offer> {
        let guard = account.guard().ok_or(io::ErrorKind::PermissionDenied)?;
        let is_ipv4 = channel.stream().peer_addr().is_ipv4();
        Ok(Offer {
            unshared: (self.unshared.iter().copied()).min_by_key(|it| it.is_ipv4() != is_ipv4),
            rules: guard.rules()?.to_vec(),
            address: channel.stream().local_addr().ip(),
            takes_datagrams: self.gateway.is_on(),
        })
    }

    /// Answers, and relays the flow if there is one. Returns the channel for the next.
    async fn carry(
        &self,
        mut channel: Channel,
        opened: Result<(Socket, Share), Refusal>,
    ) -> io::Result<Channel> {
        channel
            .answer(opened.as_ref().map(drop).map_err(|refusal| *refusal))
            .await?;
        let Ok((mut outside, share)) = opened else {
            return Ok(channel);
        };
        let mut flow = Flow::new(channel, &self.shared.tally);
        share.hold(relay(&mut outside, &mut flow)).await??;
        tokio::spawn(async move { share.hold(outside.close()).await });
        Ok(flow.into_framing())
    }

    async fn connect(
        &self,
        process: &Process,
        device: Device,
        to: &Destination,
    ) -> Result<(Socket, Share), Refusal> {
        let owner = process.owner.device(device);
        let share = process.admit(owner, &self.shared).ok_or(Refusal::Busy)?;
        let connect = async {
            let resolved = to.resolve_for(owner, &self.shared.lookups).await;
            let mut addresses = resolved.map_err(|_| Refusal::UnknownName)?;
            let guard = process.account.guard().ok_or(Refusal::NotAllowed)?;
            guard.screen(&mut addresses)?;
            if addresses.is_empty() {
                self.shared.tally.destinations_refused.add(1);
                warn_throttled!("refused {to}: it is private or our own, and no --allow covers it");
                return Err(Refusal::NotAllowed);
            }
            Ok(Socket::new(net::connect_tcp(addresses).await?))
        };
        let outcome = share.hold(timeout(OPEN_TIMEOUT, connect)).await;
        let socket = outcome
            .map_err(|_| Refusal::Busy)?
            .map_err(|_| Refusal::TimedOut)??;
        Ok((socket, share))
    }

    async fn open_port(
        &self,
        account: &Account,
        port: ServerPort,
    ) -> Result<(Tenancy, PortListener), Refusal> {
        let name = account.name();
        if !account.may_publish(port) {
            warn_throttled!("refused to publish {port} for {name:?}: its `ports` do not cover it");
            return Err(Refusal::NotAllowed);
        }
        if port.is_udp {
            if !self.gateway.is_on() {
                warn_throttled!("refused to publish {port} for {name:?}: `datagrams` is off");
                return Err(Refusal::NotAllowed);
            }
            self.gateway.vacate(port.number.get()).await;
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
        process: &Process,
        mut channel: Channel,
        port: ServerPort,
        (mut tenancy, listener): (Tenancy, PortListener),
    ) -> io::Result<()> {
        let serve = async move {
            match listener {
                PortListener::Tcp(listener) => {
                    self.visitors
                        .announce(&self.shared, process, channel, listener)
                        .await
                }
                PortListener::Udp(socket) => {
                    channel.answer(Ok(())).await?;
                    tokio::select! {
                        error = self.gateway.subscriber(process).publish(socket) => Err(error),
                        () = channel.broken() => Ok(()),
                        () = self.gateway.turned_off() => Ok(()),
                    }
                }
            }
        };
        tokio::select! {
            ended = serve => ended,
            () = tenancy.superseded() => Ok(()),
            () = process.account.loses(port) => Ok(()),
        }
    }
}
