//! `--publish`: a port of the server leads to a host on this side.
//!
//! The server only announces visitors: connections to the port. It never chooses their destination.
//! Services trust what comes from their own host or network, so we speak from the visitor's address.

use std::{
    io,
    net::{Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use tokio::{sync::OnceCell, time::sleep};
use tracing::{debug, info, warn};

use super::{
    Exit, Onward, spawn,
    transparent::{Transparent, present},
};
use crate::{
    config::Publish,
    datagrams::{PublishedPort, Way},
    fair::Owner,
    lock,
    log::warn_throttled,
    net,
    os::Interceptor,
    tunnel::{Claim, Publication, Remote, message::Refusal},
};

/// A server's owner may grant the port, or free it, at any time.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// A server that is no longer in use keeps a UDP port until its visitors have been quiet this long.
const QUIET_TIME: Duration = Duration::from_secs(30);

pub struct Publisher {
    pub spec: Publish,
    exit: Arc<Exit>,
    transparent: Arc<Transparent>,
    /// At the server in use. `None` until that has been asked.
    outcome: Mutex<Option<Result<(), &'static str>>>,
    datagrams: OnceCell<Arc<PublishedPort>>,
}

impl Publisher {
    pub fn new(spec: Publish, exit: Arc<Exit>, transparent: Arc<Transparent>) -> Arc<Self> {
        Arc::new(Self {
            spec,
            exit,
            transparent,
            outcome: Mutex::default(),
            datagrams: OnceCell::new(),
        })
    }

    pub fn outcome(&self) -> Option<Result<(), &'static str>> {
        match self.exit.tunnel.servers().borrow().active() {
            Some(_) => *lock(&self.outcome),
            None => Some(Err("no server answers")),
        }
    }

    /// Keeps the port published at whichever server is in use.
    pub async fn serve(self: Arc<Self>) {
        let job = |remote| self.clone().serve_at(remote);
        self.exit.tunnel.for_each_server(job).await;
    }

    async fn serve_at(self: Arc<Self>, remote: Arc<Remote>) {
        let tunnel = &self.exit.tunnel;
        while tunnel
            .servers()
            .wait_for(|all| all.hosting(remote.id).is_some())
            .await
            .is_ok()
        {
            let hold = async {
                let cause = self.hold(&remote).await;
                if tunnel.servers().borrow().hosting(remote.id).is_some() {
                    self.report(Err(cause));
                }
                sleep(RETRY_INTERVAL).await;
            };
            tokio::select! {
                () = hold => {}
                () = tunnel.next_contact(remote.id) => {}
                () = self.superseded(&remote) => {}
            }
        }
    }

    /// Waits until another server is in use, and no visitor's call depends on this one.
    async fn superseded(&self, remote: &Remote) {
        let mut servers = self.exit.tunnel.servers();
        while servers
            .wait_for(|all| all.active().is_some() && !all.is_host(remote.id))
            .await
            .is_ok()
        {
            let quiet = self
                .datagrams
                .get()
                .and_then(|port| port.quiet_for(remote.id));
            match quiet.and_then(|quiet| QUIET_TIME.checked_sub(quiet)) {
                Some(left) => sleep(left).await,
                None => return,
            }
        }
    }

    /// What speaks from the visitors' addresses, unless they masquerade. Keeps those of the host's
    /// `addresses` that it reaches.
    async fn voice(
        &self,
        addresses: &mut Vec<SocketAddr>,
    ) -> Result<Option<Arc<Interceptor>>, &'static str> {
        if self.spec.masquerade {
            return Ok(None);
        }
        let voice = self.transparent.start().await.map_err(|cause| {
            debug!("cannot speak from visitors' addresses: {cause}");
            "showing visitors' addresses takes CAP_NET_ADMIN, nft and a TUN device; with \
             `masquerade` they get this host's, and look local"
        })?;
        let has_resolved = !addresses.is_empty();
        addresses.retain(|to| can_hear(&voice, to));
        match has_resolved && addresses.is_empty() {
            true => Err(
                "its host is ::1 or does not route through this one, so it cannot answer visitors' \
                 addresses; with `masquerade` they get this host's, and look local",
            ),
            false => Ok(Some(voice)),
        }
    }

    /// Returns why the port is not published any more.
    async fn hold(self: &Arc<Self>, remote: &Arc<Remote>) -> &'static str {
        let Publish { port, to, .. } = &self.spec;
        let mut addresses = to.resolve().await.unwrap_or_default();
        let voice = match self.voice(&mut addresses).await {
            Ok(voice) => voice,
            Err(cause) => return cause,
        };
        let lead_datagrams = || async {
            let target = addresses.iter().min_by_key(|it| it.is_ipv6()).ok_or(())?;
            let way = voice.clone().map(|it| it as Arc<dyn Way>);
            Ok(self.exit.datagrams.publish(port.number.get(), *target, way))
        };
        if port.is_udp
            && let Err(()) = self.datagrams.get_or_try_init(lead_datagrams).await
        {
            return "the name of its host does not resolve";
        }
        let mut publication = match Publication::open(remote, *port).await {
            Ok(Ok(publication)) => publication,
            Ok(Err(Refusal::NotAllowed)) if port.is_udp => {
                return "the server does not allow it (see its `ports` and `datagrams`)";
            }
            Ok(Err(Refusal::NotAllowed)) => return "the server does not allow it (see its `ports`)",
            Ok(Err(_)) => return "the server cannot open it: is it in use there?",
            Err(_) => return "no server answers",
        };
        let _open = self.datagrams.get().map(|port| port.open_at(remote.id));
        self.report(Ok(()));
        loop {
            match publication.next().await {
                Ok(claim) => self.admit(claim, voice.clone()),
                Err(cause) => {
                    debug!("the channel of port {port} has ended: {cause}");
                    return "the server has closed it";
                }
            }
        }
    }

    fn admit(self: &Arc<Self>, claim: Claim, voice: Option<Arc<Interceptor>>) {
        let shared = self.exit.shared.clone();
        match shared.admit(Owner::stranger(claim.address().ip())) {
            Some(share) => spawn(share, self.clone().lead_in(claim, voice)),
            // Claiming the visitor and dropping the lease resets it at once.
            None => drop(tokio::spawn(
                async move { claim.take(&shared).await.map(drop) },
            )),
        }
    }

    /// Claims the visitor before connecting, so that a failure resets it at once.
    async fn lead_in(
        self: Arc<Self>,
        claim: Claim,
        voice: Option<Arc<Interceptor>>,
    ) -> io::Result<()> {
        let (to, shared) = (&self.spec.to, &self.exit.shared);
        let complain = |error: &io::Error| warn_throttled!("cannot connect to {to}: {error}");
        let addresses = to.resolve_for(Owner::stranger(claim.address().ip()), &shared.lookups);
        let visitor = claim.address();
        let lease = claim.take(shared).await?;
        let mut addresses = addresses.await.inspect_err(complain)?;
        let device = addresses.first().map(|to| self.exit.devices.at(to.ip()));
        let onward = Onward::Tunnel(lease.used_by(&self.exit.devices, device.unwrap_or_default()));
        let Some(voice) = &voice else {
            let stream = net::connect_tcp(addresses).await.inspect_err(complain)?;
            return onward.relay(stream, Bytes::new()).await;
        };
        addresses.retain(|to| can_hear(voice, to));
        addresses.sort_by_key(|to| to.is_ipv4() != visitor.is_ipv4());
        let connect = |to| voice.connect(present(voice, visitor, to), to);
        let stream = net::connect_by(addresses, connect).await;
        onward.relay_inner(stream.inspect_err(complain)?).await
    }

    fn report(&self, outcome: Result<(), &'static str>) {
        let mut known = lock(&self.outcome);
        if known.replace(outcome) != Some(outcome) {
            let Publish { port, to, .. } = &self.spec;
            match outcome {
                Ok(()) => info!("the server's port {port} leads to {to}"),
                Err(cause) => warn!("port {port} is not published: {cause}"),
            }
        }
    }
}

/// Linux lets nothing from a device reach `::1`.
fn can_hear(voice: &Interceptor, target: &SocketAddr) -> bool {
    target.ip() != Ipv6Addr::LOCALHOST && voice.is_behind(target.ip())
}
