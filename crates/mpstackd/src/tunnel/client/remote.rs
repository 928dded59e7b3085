//! One server: gets a request to it, on a ready channel or a new one.

use std::{convert::Infallible, future::pending, io, sync::Arc, time::Duration};

use mpstack::Control;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    dialer::Dialer,
    monitor::Monitor,
    pool::Pool,
    servers::{Health, ServerId, Servers},
};
use crate::{
    config::ClientSettings,
    fair::{Gate, Owner},
    relay::Framing,
    tunnel::{
        Channel, HANDSHAKE_TIMEOUT, OPEN_TIMEOUT,
        channel::ResetOnDrop,
        message::{Answer, Command, Refusal},
    },
};

/// When a request that has no answer yet prompts a check of the server.
const CHECK_AFTER: Duration = Duration::from_millis(300);
/// When a request that is not even acknowledged prompts a new channel beside the warm one.
const UNHEARD_AFTER: Duration = Duration::from_secs(2);

/// Handshakes under way for new flows. One device gets half.
const MAX_DIALS: usize = 512;

pub struct Remote {
    pub id: ServerId,
    pub(super) pool: Arc<Pool>,
    pub(super) monitor: Monitor,
    pub(super) dialer: Arc<Dialer>,
    servers: watch::Sender<Servers>,
    dials: Gate,
}

impl Remote {
    pub(super) fn new(
        id: ServerId,
        servers: watch::Sender<Servers>,
        dialer: Dialer,
        settings: watch::Receiver<ClientSettings>,
    ) -> Self {
        let dialer = Arc::new(dialer);
        let pool = Pool::new(dialer.clone(), settings.clone());
        Self {
            id,
            monitor: Monitor::new(id, servers.clone(), dialer.clone(), pool.clone(), settings),
            pool,
            dialer,
            servers,
            dials: Gate::new(MAX_DIALS),
        }
    }

    /// Keeps channels ready and checks on the server. Open flows outlast that.
    pub(super) async fn maintain(self: Arc<Self>) {
        struct Close<'a>(&'a Pool);
        impl Drop for Close<'_> {
            fn drop(&mut self) {
                self.0.close();
            }
        }

        let _close = Close(&self.pool);
        tokio::join!(
            self.monitor.run(),
            self.pool.maintain(self.id, self.servers.subscribe())
        );
    }

    /// Whether it completes a new handshake in good time.
    pub(super) async fn answers(&self) -> bool {
        let dialled = timeout(self.monitor.patience(), self.dialer.dial()).await;
        matches!(dialled, Ok(Ok(_)))
    }

    /// The channel, if the server grants it to the request.
    pub(super) async fn obtain(
        &self,
        owner: Owner,
        request: &Command,
    ) -> io::Result<Result<Channel, Refusal>> {
        Ok(match self.request(owner, request).await? {
            (channel, Ok(())) => Ok(channel),
            (channel, Err(refusal)) => {
                self.pool.put_back(channel);
                Err(refusal)
            }
        })
    }

    /// Fails as soon as the server is found silent.
    async fn request(&self, owner: Owner, request: &Command) -> io::Result<(Channel, Answer)> {
        let mut servers = self.servers.subscribe();
        let silent = async {
            let is_silent = |all: &Servers| matches!(all.health(self.id), Health::Silent(_));
            servers.wait_for(is_silent).await.ok();
        };
        let outcome = tokio::select! {
            biased;
            outcome = self.ask(owner, request) => outcome,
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
    async fn ask(&self, owner: Owner, request: &Command) -> io::Result<(Channel, Answer)> {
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
            None => {
                let _permit = self.dials.enter(owner).await;
                self.dialer.dial().await?
            }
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
