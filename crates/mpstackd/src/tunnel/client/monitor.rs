//! Finds out within three seconds that a server has gone, and sees it return.
//!
//! A control channel carries the pings. A late answer alone proves nothing, since
//! it may wait in a link's queue: the server is silent only if no other channel hears from it
//! either. That verdict ends no flow and closes no channel, so a wrong one is soon undone.

use std::{
    convert::Infallible,
    future::pending,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{info, warn};

use super::{
    control_channel::{ControlChannel, LinkGauges},
    dialer::{Dialer, SILENCE},
    pool::Pool,
    servers::{Health, Report, ServerId, Servers},
};
use crate::{
    config::{ClientSettings, Service, Uplink},
    lock,
    relay::Framing,
    tunnel::PING_INTERVAL,
};

const TICK: Duration = Duration::from_secs(1);
/// After a tick in which flows moved this much, a ping costs little and keeps the gauges fresh.
const BUSY_BYTES: u64 = 100_000;
/// The silence allowed on top of three round trips of the slowest link: time for a ping to time out
/// on a dead link and cross another.
const PATIENCE: Duration = Duration::from_millis(1400);
/// More for the first contact, which also resolves a name and may try a dead link first.
const FIRST_PATIENCE: Duration = Duration::from_millis(2400);
/// How often, during a check, the other channels are looked at for signs of the server.
const LISTEN_INTERVAL: Duration = Duration::from_millis(200);
/// When a new channel is tried beside a control channel that does not answer.
const REDIAL_AFTER: Duration = Duration::from_millis(600);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(4);

/// How often the client pings. `is_busy` says whether flows are being opened.
fn ping_interval(settings: &ClientSettings, is_busy: bool) -> Duration {
    // Pings take the fastest link that is no backup, at 27 MB a day if there is one every second.
    let may_carry_pings = |it: &Uplink| it.spec.is_metered() && !it.spec.is_backup();
    match is_busy {
        true if settings.uplinks.iter().any(may_carry_pings) => 15 * TICK,
        true => TICK,
        false if settings.spares_a_link() => PING_INTERVAL,
        // Under the 30 s after which some NATs forget a UDP flow.
        false => 25 * TICK,
    }
}

/// Otherwise the monitor holds no channel, and checks a server that is up only when asked to.
fn keeps_watch(settings: &ClientSettings) -> bool {
    let is_published = |service: &Service| matches!(service, Service::Publish(_));
    settings.warm > 0
        || settings
            .uplinks
            .iter()
            .any(|uplink| uplink.spec.is_metered())
        || settings.is_transparent()
        || settings.needs_datagrams()
        || settings.services.iter().any(is_published)
}

pub struct Monitor {
    id: ServerId,
    servers: watch::Sender<Servers>,
    dialer: Arc<Dialer>,
    pool: Arc<Pool>,
    settings: watch::Receiver<ClientSettings>,
    check_wanted: Notify,
    links: Mutex<Vec<LinkGauges>>,
}

impl Monitor {
    pub fn new(
        id: ServerId,
        servers: watch::Sender<Servers>,
        dialer: Arc<Dialer>,
        pool: Arc<Pool>,
        settings: watch::Receiver<ClientSettings>,
    ) -> Self {
        Self {
            id,
            servers,
            dialer,
            pool,
            settings,
            check_wanted: Notify::new(),
            links: Mutex::default(),
        }
    }

    /// Asks for a check now.
    pub fn check_now(&self) {
        self.check_wanted.notify_one();
    }

    /// As of the last check.
    pub fn links(&self) -> Vec<LinkGauges> {
        lock(&self.links).clone()
    }

    pub fn health(&self) -> Health {
        self.servers.borrow().health(self.id)
    }

    pub async fn run(&self) -> Infallible {
        self.rest(None).await;
        let (mut control_channel, mut up_at) = (None, Instant::now());
        loop {
            let checked = tokio::select! {
                biased;
                checked = self.check(control_channel.take(), up_at) => checked,
                never = self.report_silence() => match never {},
            };
            match checked {
                Ok(checked) => {
                    self.report_up(&checked);
                    control_channel = keeps_watch(&self.settings.borrow()).then_some(checked);
                    self.rest(control_channel.as_ref()).await;
                    up_at = Instant::now();
                }
                Err(error) => {
                    self.report(Health::Failing(error.to_string()));
                    let pause = retry_pause(up_at, Duration::from_millis(250));
                    timeout(pause, self.check_wanted.notified()).await.ok();
                }
            }
        }
    }

    /// Waits until the next check is due.
    async fn rest(&self, control_channel: Option<&ControlChannel>) {
        let mut settings = self.settings.clone();
        let Some(control_channel) = control_channel else {
            return tokio::select! {
                () = self.check_wanted.notified() => {}
                Ok(_) = settings.wait_for(keeps_watch) => {}
            };
        };
        settings.mark_unchanged();
        let due = async {
            let traffic = self.dialer.registry.traffic();
            let moved = || traffic.sent.get() + traffic.received.get();
            for ticks in 1.. {
                let before = moved();
                sleep(TICK).await;
                let is_busy = self.servers.borrow().is_busy(self.id);
                let interval = ping_interval(&self.settings.borrow(), is_busy);
                if ticks * TICK >= interval || moved() - before > BUSY_BYTES {
                    break;
                }
            }
        };
        tokio::select! {
            () = due => {}
            () = self.check_wanted.notified() => {}
            Ok(()) = settings.changed() => {}
            () = control_channel.metered_link_joined() => {}
            () = control_channel.channel.broken() => {}
        }
    }

    /// Returns the old control channel or a new one, whichever answers first. While there is only silence
    /// it goes on trying.
    async fn check(
        &self,
        mut old: Option<ControlChannel>,
        up_at: Instant,
    ) -> io::Result<ControlChannel> {
        old.take_if(|old| old.channel.stream().control().could_bond());
        let mut has_old = old.is_some();
        let mut dial_at = Instant::now() + REDIAL_AFTER;
        let mut dials = JoinSet::new();
        let ping = async {
            let mut control_channel = old.take()?;
            control_channel.ping().await.ok().map(|()| control_channel)
        };
        tokio::pin!(ping);
        if !has_old {
            dial_at = Instant::now();
        }
        loop {
            tokio::select! {
                answered = &mut ping, if has_old => match answered {
                    Some(control_channel) => return Ok(control_channel),
                    None => (has_old, dial_at) = (false, Instant::now()),
                },
                () = sleep_until(dial_at) => {
                    dials.spawn(ControlChannel::dial(self.dialer.clone()));
                    dial_at = Instant::now() + retry_pause(up_at, Duration::from_secs(1));
                }
                Some(Ok(dialled)) = dials.join_next() => match dialled {
                    Ok(control_channel) => {
                        // The server may have restarted, and forgotten every channel.
                        self.pool.verify();
                        self.update(|report| report.contacts += 1);
                        return Ok(control_channel);
                    }
                    Err(error) if has_old || error.kind() == io::ErrorKind::TimedOut => {}
                    Err(error) => return Err(error),
                },
            }
        }
    }

    /// Runs beside a check, and reports the server silent once no channel has heard from it in time.
    async fn report_silence(&self) -> Infallible {
        let mut heard_at = Instant::now();
        loop {
            sleep(LISTEN_INTERVAL).await;
            if self.dialer.registry.has_heard() {
                heard_at = Instant::now();
            } else if heard_at.elapsed() >= self.patience() {
                let cause = match self.dialer.resolver.has_addresses() {
                    true => SILENCE,
                    false => "its name does not resolve: no name server answers",
                };
                self.report(Health::Silent(cause.into()));
                return pending().await;
            }
        }
    }

    /// How long a server that is alive may take to answer.
    pub fn patience(&self) -> Duration {
        let uplinks = self.dialer.stack.uplinks();
        let slowest = uplinks.iter().filter_map(|uplink| uplink.rtt).max();
        let is_first = self.health() == Health::Unknown;
        3 * slowest.unwrap_or_default() + if is_first { FIRST_PATIENCE } else { PATIENCE }
    }

    fn report_up(&self, control_channel: &ControlChannel) {
        *lock(&self.links) = control_channel.links();
        let peer = control_channel.channel.stream().peer_addr();
        let addresses = self.dialer.resolver.with_twin(peer);
        self.update(|report| {
            report.offer = Some(control_channel.offer.clone());
            report.addresses = addresses.iter().map(|address| address.ip()).collect();
        });
        self.report(Health::Up);
    }

    fn report(&self, health: Health) {
        self.update(|report| {
            match health.cause() {
                _ if report.health == health => {}
                None => info!("the tunnel to {} is up", report.server),
                Some(cause) => warn!("the tunnel to {} is down: {cause}", report.server),
            }
            report.health = health;
        });
    }

    fn update(&self, change: impl FnOnce(&mut Report)) {
        self.servers.send_if_modified(|servers| {
            servers.get_mut(self.id).is_some_and(|report| {
                let before = report.clone();
                change(report);
                *report != before
            })
        });
    }
}

/// An eighth of the outage so far, so that a restart is seen at once and a long outage costs little.
fn retry_pause(up_at: Instant, least: Duration) -> Duration {
    (up_at.elapsed() / 8).clamp(least, MAX_RETRY_PAUSE)
}
