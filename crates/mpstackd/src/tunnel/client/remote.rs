//! One server: gets a request to it, on a ready channel or a new one.

use std::{convert::Infallible, future::pending, io, sync::Arc, time::Duration};

use mpstack::Control;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    dialer::Dialer,
    monitor::{Monitor, PingIntervals},
    pool::{Pool, PoolSize},
    servers::{Health, Servers},
};
use crate::{
    relay::Framing,
    shared::Shared,
    tunnel::{
        Channel, HANDSHAKE_TIMEOUT, OPEN_TIMEOUT,
        channel::ResetOnDrop,
        key::Key,
        message::{Answer, Command},
    },
};

/// When a request that has no answer yet prompts a check of the server.
const CHECK_AFTER: Duration = Duration::from_millis(300);
/// When a request that is not even acknowledged prompts a new channel beside the warm one.
const UNHEARD_AFTER: Duration = Duration::from_secs(2);

pub struct Remote {
    pub pool: Arc<Pool>,
    pub monitor: Monitor,
    index: usize,
    servers: watch::Sender<Servers>,
    pub dialer: Arc<Dialer>,
}

impl Remote {
    pub fn new(
        index: usize,
        servers: watch::Sender<Servers>,
        dialer: Dialer,
        pool_size: PoolSize,
        pings: PingIntervals,
    ) -> Self {
        let dialer = Arc::new(dialer);
        let pool = Pool::new(dialer.clone(), pool_size);
        Self {
            monitor: Monitor::new(index, servers.clone(), dialer.clone(), pool.clone(), pings),
            pool,
            index,
            servers,
            dialer,
        }
    }

    pub async fn maintain(
        self: Arc<Self>,
        shared: Arc<Shared>,
        mut key: watch::Receiver<Key>,
        keeps_watch: bool,
    ) {
        let follow_key = async {
            while key.changed().await.is_ok() {
                self.dialer.roster.reset_all();
                self.monitor.check_now();
            }
        };
        tokio::select! {
            () = shared.draining() => self.pool.close(),
            () = follow_key => {}
            never = self.monitor.run(keeps_watch) => match never {},
            never = self.pool.maintain(self.index, self.servers.subscribe()) => match never {},
        }
    }

    /// Fails as soon as the server is found silent.
    pub(super) async fn request(&self, request: &Command) -> io::Result<(Channel, Answer)> {
        let mut servers = self.servers.subscribe();
        let silent = async {
            let is_silent =
                |all: &Servers| matches!(all.reports[self.index].health, Health::Silent(_));
            servers.wait_for(is_silent).await.ok();
        };
        let outcome = tokio::select! {
            biased;
            outcome = self.ask(request) => outcome,
            () = silent => return Err(io::Error::other("the server is silent")),
            never = self.check_later() => match never {},
        };
        match (&outcome, self.monitor.health()) {
            (Ok(_), Health::Up) | (Err(_), Health::Failing(_)) => {}
            _ => self.monitor.check_now(),
        }
        outcome
    }

    async fn check_later(&self) -> Infallible {
        sleep(CHECK_AFTER).await;
        self.monitor.check_now();
        pending().await
    }

    /// None of the application's bytes leaves before the answer, so trying again is safe.
    async fn ask(&self, request: &Command) -> io::Result<(Channel, Answer)> {
        let mut spare = None;
        if let Some(warm) = self.pool.take() {
            let control = warm.stream().control().clone();
            tokio::select! {
                answered = Self::ask_on(warm, request) => if answered.is_ok() {
                    return answered;
                },
                dialled = self.dial_if_unheard(&control) => spare = Some(dialled),
            }
            // The other pooled channels may have failed in the same way.
            self.pool.verify();
        }
        let fresh = match spare {
            Some(spare) => spare,
            None => self.dialer.dial().await?,
        };
        match Self::ask_on(fresh, request).await {
            // The server has begun to drain. Behind a balancer, another may answer.
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {
                Self::ask_on(self.dialer.dial().await?, request).await
            }
            outcome => outcome,
        }
    }

    async fn ask_on(mut channel: Channel, request: &Command) -> io::Result<(Channel, Answer)> {
        let patience = OPEN_TIMEOUT + HANDSHAKE_TIMEOUT;
        // A request that was given up must not arrive later, and open a connection that nobody wants.
        let mut unanswered = ResetOnDrop(Some(channel.stream().control().clone()));
        let answer = timeout(patience, channel.ask(request)).await??;
        unanswered.0 = None;
        Ok((channel, answer))
    }

    /// A slow answer is the destination's doing. A request that is not even acknowledged went to a
    /// server that has vanished, and another may answer in its place. If none does, the links are
    /// more likely at fault, and the warm channel is still the best hope.
    async fn dial_if_unheard(&self, warm: &Control) -> Channel {
        let is_heard = || {
            let stats = warm.stats();
            stats.is_ok_and(|stats| stats.bytes_acked >= stats.bytes_written)
        };
        loop {
            sleep(UNHEARD_AFTER).await;
            if is_heard() {
                return pending().await;
            }
            match self.dialer.dial().await {
                Ok(spare) if is_heard() => self.pool.recycle(spare),
                Ok(spare) => return spare,
                Err(_) => {}
            }
        }
    }
}
