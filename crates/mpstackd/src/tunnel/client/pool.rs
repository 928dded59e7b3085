//! The channels to one server that wait for a flow.

use std::{
    convert::Infallible,
    mem,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep, timeout},
};

use super::{
    dialer::Dialer,
    servers::{ServerId, Servers},
};
use crate::{
    config::ClientSettings,
    lock,
    relay::Framing,
    tunnel::{Channel, HANDSHAKE_TIMEOUT, PING_INTERVAL},
};

/// Channels kept beyond the wanted number after a burst of flows, and for how long.
const MAX_SURPLUS: usize = 64;
const SURPLUS_LIFE: Duration = Duration::from_secs(20);
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// Few enough that their handshakes do not crowd a slow link.
const MAX_DIALS: usize = 16;

pub struct Pool {
    dialer: Arc<Dialer>,
    settings: watch::Receiver<ClientSettings>,
    /// Each with the time when it last answered. The best for a new flow is last: the most recently
    /// used, whose windows are open, and then the oldest, whose subflows have all joined. `None`
    /// once the pool is closed.
    waiting: Mutex<Option<Vec<(Idle, Instant)>>>,
    taken: Notify,
}

struct Idle {
    channel: Channel,
    /// When its last flow ended, if it has carried one.
    used: Option<Instant>,
}

impl Pool {
    pub fn new(dialer: Arc<Dialer>, settings: watch::Receiver<ClientSettings>) -> Arc<Self> {
        Arc::new(Self {
            dialer,
            settings,
            waiting: Mutex::new(Some(Vec::new())),
            taken: Notify::new(),
        })
    }

    pub fn len(&self) -> usize {
        self.waiting().as_ref().map_or(0, Vec::len)
    }

    pub fn take(&self) -> Option<Channel> {
        self.taken.notify_one();
        let mut waiting = self.waiting();
        let waiting = waiting.as_mut()?;
        std::iter::from_fn(|| waiting.pop())
            .map(|(idle, _)| idle.channel)
            .find(is_fit)
    }

    /// Takes back a channel that has just answered.
    pub fn put_back(&self, channel: Channel) {
        self.put(Idle {
            channel,
            used: None,
        });
    }

    /// Takes back a channel whose flow ended cleanly. It is reused only once the server has answered
    /// a ping, because the old flow's last bytes may still wait there for a slow reader.
    pub fn recycle(self: &Arc<Self>, channel: Channel) {
        if self.capacity() > 0 && self.waiting().is_some() {
            let used = Some(Instant::now());
            tokio::spawn(self.clone().ping(Idle { channel, used }));
        }
    }

    /// Keeps only the channels that answer a ping.
    pub fn verify(self: &Arc<Self>) {
        let waiting = self.waiting().as_mut().map(mem::take);
        for (idle, _) in waiting.into_iter().flatten() {
            tokio::spawn(self.clone().ping(idle));
        }
    }

    /// Resets every channel, and takes no more.
    pub fn close(&self) {
        for (idle, _) in self.waiting().take().into_iter().flatten() {
            idle.channel.stream().abort();
        }
    }

    /// Keeps the pool alive, and full while its server is the one in use.
    pub async fn maintain(
        self: &Arc<Self>,
        id: ServerId,
        mut servers: watch::Receiver<Servers>,
    ) -> Infallible {
        let mut reviews = interval(REVIEW_INTERVAL);
        reviews.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            // Only a review fills it beyond the idle size. Most flows soon bring their channel back, and
            // a server that has just returned must first hear all its clients.
            let mut goal = self.settings.borrow().warm;
            tokio::select! {
                _ = reviews.tick() => {
                    let wanted = self.wanted(id, &servers.borrow());
                    self.review(wanted).await;
                    goal = wanted;
                }
                _ = servers.changed() => {}
                () = self.taken.notified() => {}
            }
            let missing = || {
                let wanted = self.wanted(id, &servers.borrow());
                goal.min(wanted).saturating_sub(self.len())
            };
            while let count @ 1.. = missing() {
                let dials = (0..count.min(MAX_DIALS)).map(|_| self.clone().dial());
                if !JoinSet::from_iter(dials).join_all().await.contains(&true) {
                    sleep(REVIEW_INTERVAL).await;
                    break;
                }
            }
        }
    }

    fn wanted(&self, id: ServerId, servers: &Servers) -> usize {
        match servers.serving(id) {
            None => 0,
            Some(_) if servers.is_busy(id) => self.settings.borrow().warm_busy,
            Some(_) => self.settings.borrow().warm,
        }
    }

    fn capacity(&self) -> usize {
        match self.settings.borrow().warm_busy {
            0 => 0,
            busy => busy + MAX_SURPLUS,
        }
    }

    /// Drops unfit and surplus channels, and pings some that are due: never all at once, so that a
    /// new flow still finds one.
    async fn review(self: &Arc<Self>, wanted: usize) {
        let mut pings = JoinSet::new();
        if let Some(waiting) = &mut *self.waiting() {
            waiting.retain(|(idle, _)| is_fit(&idle.channel));
            let surplus = waiting.len().saturating_sub(wanted);
            waiting
                .extract_if(..surplus, |(_, heard)| heard.elapsed() > SURPLUS_LIFE)
                .for_each(drop);
            let batch = waiting.len().div_ceil(4);
            let due = waiting.extract_if(.., |(_, heard)| heard.elapsed() > PING_INTERVAL);
            pings.extend(due.take(batch).map(|(idle, _)| self.clone().ping(idle)));
        }
        // Waiting for them keeps the pool from replacing channels that are about to return.
        let answered = async { while pings.join_next().await.is_some() {} };
        timeout(REVIEW_INTERVAL, answered).await.ok();
        pings.detach_all();
    }

    async fn dial(self: Arc<Self>) -> bool {
        let used = None;
        match self.dialer.dial().await {
            Ok(channel) => self.ping(Idle { channel, used }).await,
            Err(_) => false,
        }
    }

    /// Pools the channel if it answers. One that does not is closed in order, not reset, since it
    /// may yet deliver the end of its last flow.
    async fn ping(self: Arc<Self>, mut idle: Idle) -> bool {
        let answer = timeout(HANDSHAKE_TIMEOUT, idle.channel.ping()).await;
        matches!(answer, Ok(Ok(()))) && self.put(idle)
    }

    fn put(&self, idle: Idle) -> bool {
        let mut waiting = self.waiting();
        let has_room = |waiting: &&mut Vec<_>| waiting.len() < self.capacity();
        match waiting.as_mut().filter(has_room) {
            Some(waiting) if is_fit(&idle.channel) => {
                let at = waiting.partition_point(|(other, _)| other.used < idle.used);
                waiting.insert(at, (idle, Instant::now()));
                true
            }
            _ => false,
        }
    }

    fn waiting(&self) -> MutexGuard<'_, Option<Vec<(Idle, Instant)>>> {
        lock(&self.waiting)
    }
}

/// A channel that fell back to plain TCP stays on one link for good.
fn is_fit(channel: &Channel) -> bool {
    !channel.is_broken() && !channel.stream().control().could_bond()
}
