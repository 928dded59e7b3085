//! The tunnel's near end: keeps channels ready and opens flows on them.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use mpstack::Control;
use tokio::{
    net::TcpStream,
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use super::{
    Channel, HANDSHAKE_TIMEOUT, OPEN_TIMEOUT,
    key::Key,
    message::{Answer, Refusal, Request},
    pool::{Idle, Pool},
};
use crate::{
    admin::TunnelStatus,
    daemon::Shared,
    net::{self, Destination},
    relay::{Flow, Link, relay},
};

const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
const UNHEARD_AFTER: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(4);

pub struct Client {
    shared: Arc<Shared>,
    server: Destination,
    key: Key,
    state: Mutex<State>,
    taken: Notify,
}

struct State {
    pool: Pool,
    /// How the latest attempt to reach the server went.
    health: Option<Result<(), String>>,
}

impl Client {
    pub fn new(shared: Arc<Shared>, server: Destination, key: Key, warm: usize) -> Arc<Self> {
        let state = Mutex::new(State {
            pool: Pool::new(warm),
            health: None,
        });
        Arc::new(Self {
            shared,
            server,
            key,
            state,
            taken: Notify::new(),
        })
    }

    /// A flow to `to`, which the server has connected.
    pub async fn open(self: &Arc<Self>, to: &Destination) -> Result<Flow<Channel>, Refusal> {
        let (channel, answer) = Box::pin(self.request(&Request::Open(to.clone())))
            .await
            .map_err(|error| {
                debug!("no flow to {to}: {error}");
                Refusal::Failed
            })?;
        if let Err(refusal) = answer {
            debug!("no flow to {to}: {refusal}");
            self.state().pool.put(Idle {
                channel,
                used: None,
            });
            return Err(refusal);
        }
        Ok(Flow::new(channel, &self.shared.tally))
    }

    pub async fn relay(self: &Arc<Self>, socket: TcpStream, flow: Flow<Channel>) -> io::Result<()> {
        self.recycle(relay(socket, flow).await?);
        Ok(())
    }

    /// Takes back a channel whose flow ended cleanly. It is reused only once the server has answered
    /// a ping, because the old flow's last bytes may still wait there for a slow reader.
    pub fn recycle(self: &Arc<Self>, channel: Channel) {
        if self.state().pool.wants_any() {
            tokio::spawn(self.clone().ping(Idle {
                channel,
                used: Some(Instant::now()),
            }));
        }
    }

    /// Keeps the pool full and alive until the daemon drains.
    pub async fn maintain(self: Arc<Self>) {
        tokio::select! {
            () = self.refill() => {}
            () = self.review() => {}
            () = self.shared.draining() => self.state().pool.close(),
        }
    }

    pub fn status(&self) -> TunnelStatus {
        let state = self.state();
        let (name, error) = match &state.health {
            None => ("connecting", None),
            Some(Ok(())) => ("up", None),
            Some(Err(error)) => ("down", Some(error.clone())),
        };
        TunnelStatus {
            server: self.server.to_string(),
            state: name.into(),
            error,
            warm: state.pool.len(),
        }
    }

    async fn request(&self, request: &Request) -> io::Result<(Channel, Answer)> {
        let patience = OPEN_TIMEOUT + HANDSHAKE_TIMEOUT;
        let warm = self.state().pool.take();
        self.taken.notify_one();
        let mut spare = None;
        if let Some(mut channel) = warm {
            let control = channel.stream().control().clone();
            tokio::select! {
                answer = timeout(patience, channel.ask(request)) => {
                    if let Ok(Ok(answer)) = answer {
                        return Ok((channel, answer));
                    }
                }
                dialled = self.dial_if_unheard(&control) => spare = Some(dialled),
            }
            // None of the application's bytes has left, so trying again is safe.
            self.lose(&channel);
        }
        let mut channel = match spare {
            Some(dialled) => dialled?,
            None => self.dial().await?,
        };
        let answer = timeout(patience, channel.ask(request)).await??;
        Ok((channel, answer))
    }

    /// A slow answer is the destination's doing. A request that is not even acknowledged went to a
    /// server that has vanished, and another may answer in its place.
    async fn dial_if_unheard(&self, warm: &Control) -> io::Result<Channel> {
        sleep(UNHEARD_AFTER).await;
        if warm
            .stats()
            .is_ok_and(|stats| stats.bytes_acked >= stats.bytes_written)
        {
            std::future::pending::<()>().await;
        }
        self.dial().await
    }

    /// One dead channel most likely means that the server restarted, and has forgotten them all.
    fn lose(&self, channel: &Channel) {
        channel.stream().abort();
        self.state().pool.discard();
        self.taken.notify_one();
    }

    async fn dial(&self) -> io::Result<Channel> {
        let dial = async {
            let stream = net::connect_multipath(&self.shared.stack, &self.server).await?;
            Channel::initiate(stream, &self.key).await
        };
        let silence = "no answer; is its port open, and --carrier the same at both ends?";
        let dialled = timeout(HANDSHAKE_TIMEOUT, dial)
            .await
            .unwrap_or_else(|_| Err(io::Error::other(silence)));

        let health = Some(dialled.as_ref().map(drop).map_err(ToString::to_string));
        if std::mem::replace(&mut self.state().health, health.clone()) != health {
            match &dialled {
                Ok(_) => info!("the tunnel to {} is up", self.server),
                Err(error) => warn!("the tunnel to {} is down: {error}", self.server),
            }
        }
        dialled
    }

    /// Pools the channel if it answers. One that does not is closed in order, not reset, since it
    /// may yet deliver the end of its last flow.
    async fn ping(self: Arc<Self>, mut idle: Idle) -> bool {
        let answer = timeout(HANDSHAKE_TIMEOUT, idle.channel.ask(&Request::Ping)).await;
        let alive = matches!(answer, Ok(Ok(Ok(()))));
        if alive {
            self.state().pool.put(idle);
        }
        alive
    }

    async fn refill(self: &Arc<Self>) {
        let mut retry = None;
        loop {
            let missing = self.state().pool.missing();
            if missing == 0 {
                self.taken.notified().await;
                continue;
            }
            // While the server is down, one attempt at a time is enough to see it return.
            let mut attempts = JoinSet::new();
            for _ in 0..if retry.is_some() { 1 } else { missing } {
                let client = self.clone();
                attempts.spawn(async move {
                    let Ok(channel) = client.dial().await else {
                        return false;
                    };
                    client
                        .ping(Idle {
                            channel,
                            used: None,
                        })
                        .await
                });
            }
            let reached = attempts.join_all().await.contains(&true);
            retry = (!reached)
                .then(|| retry.map_or(FIRST_RETRY, |last: Duration| LAST_RETRY.min(last * 2)));
            if let Some(delay) = retry {
                sleep(delay).await;
            }
        }
    }

    async fn review(self: &Arc<Self>) {
        loop {
            sleep(REVIEW_INTERVAL).await;
            let due = self.state().pool.review();
            let pings: JoinSet<_> = due
                .into_iter()
                .map(|idle| self.clone().ping(idle))
                .collect();
            if pings.join_all().await.contains(&false) {
                self.state().pool.discard();
            }
            self.taken.notify_one();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
