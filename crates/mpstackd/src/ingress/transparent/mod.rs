//! `--transparent` and `--transparent-host`: the flows that the host's firewall has let out.
//!
//! The [rules](policy) pick in the kernel which flows come here. What becomes of each is decided in
//! [`connections`] and [`datagrams`].

mod connections;
mod datagrams;
mod lookups;
mod named;
mod policy;
mod visitors;

use std::{io, sync::Arc, time::Duration};

use mpstack::{Ends, InterceptRules, Interceptor, Verdict, host::Finding};
use tokio::{
    sync::{Mutex, OnceCell},
    time::timeout,
};
use tracing::error;

use super::Exit;
use crate::tunnel::{Health, Servers};
pub use visitors::present;

/// How long the start waits to learn what the server refuses.
const FIRST_OFFER: Duration = Duration::from_secs(3);

/// Once started it runs for as long as the daemon, so that its flows outlast a reload and a drain.
pub struct Transparent {
    exit: Arc<Exit>,
    interceptor: OnceCell<Arc<Interceptor>>,
    /// Those in force.
    rules: Mutex<InterceptRules>,
}

/// The firewall's verdict, with the bypasses that it knows nothing of.
fn verdict(exit: &Exit, interceptor: &Interceptor, flow: Ends) -> Verdict {
    match interceptor.verdict(flow) {
        Verdict::Take | Verdict::Refuse if exit.bypass.covers_flow(flow.inner.ip(), flow.outer) => {
            Verdict::Bypass
        }
        verdict => verdict,
    }
}

impl Transparent {
    /// It touches the host only once it is [started](Self::start).
    pub fn new(exit: Arc<Exit>) -> Arc<Self> {
        Arc::new(Self {
            exit,
            interceptor: OnceCell::new(),
            rules: Mutex::default(),
        })
    }

    /// Puts the settings into force, now and whenever they or the servers change.
    pub async fn start(self: &Arc<Self>) -> io::Result<Arc<Interceptor>> {
        let intercept = || async {
            let rules = policy::rules(&self.exit);
            let interceptor = Arc::new(self.exit.shared.stack.intercept(rules.clone()).await?);
            *self.rules.lock().await = rules;
            let (exit, flows) = (&self.exit, &interceptor);
            let (witness, bypass) = (Arc::downgrade(flows), exit.bypass.clone());
            (exit.devices).set_witness(move |ip| witness.upgrade()?.hardware_address(ip));
            flows.observe_answers(move |asker, answer| bypass.observe(asker, answer));
            tokio::spawn(connections::serve(exit.clone(), flows.clone()));
            tokio::spawn(datagrams::serve(exit.clone(), flows.clone()));
            tokio::spawn(self.clone().follow_changes(flows.clone()));
            io::Result::Ok(interceptor)
        };
        let interceptor = self.interceptor.get_or_try_init(intercept).await?;
        self.update(interceptor).await?;
        Ok(interceptor.clone())
    }

    /// Also waits a little for the first server's offer, and for its datagrams.
    pub async fn start_and_settle(self: &Arc<Self>) -> io::Result<()> {
        let (interceptor, mut servers) = (self.start().await?, self.exit.tunnel.servers());
        let is_known = |all: &Servers| all.active().is_none_or(|it| it.health == Health::Up);
        timeout(FIRST_OFFER, servers.wait_for(is_known)).await.ok();
        let is_up = (servers.borrow().active()).is_some_and(|it| it.health == Health::Up);
        if is_up && self.exit.settings.borrow().datagrams {
            self.exit.datagrams.has_route().await;
        }
        self.update(&interceptor).await
    }

    /// Says whether `--when-down block` is to outlast the daemon.
    pub fn keep_block(&self, keeps: bool) {
        self.interceptor.get().inspect(|it| it.keep_block(keeps));
    }

    /// A rule of the host's firewall that stops a LAN's flows.
    pub fn obstacle(&self) -> Option<Finding> {
        self.interceptor.get()?.obstacle()
    }

    async fn update(&self, interceptor: &Interceptor) -> io::Result<()> {
        let mut in_force = self.rules.lock().await;
        let rules = policy::rules(&self.exit);
        if rules != *in_force {
            interceptor.set_rules(rules.clone()).await?;
            *in_force = rules;
        }
        Ok(())
    }

    async fn follow_changes(self: Arc<Self>, interceptor: Arc<Interceptor>) {
        let (mut servers, mut settings) = (self.exit.tunnel.servers(), self.exit.settings.clone());
        let mut links = self.exit.shared.links.watch();
        loop {
            match self.update(&interceptor).await {
                Err(_) if self.exit.shared.is_draining() => {}
                Err(cause) => error!("cannot change what --transparent takes: {cause}"),
                Ok(()) => {}
            }
            tokio::select! {
                Ok(()) = servers.changed() => {}
                Ok(()) = settings.changed() => {}
                Ok(()) = links.changed() => {}
                else => return,
            }
        }
    }
}

fn send_inward(flows: &mpstack::Flows, datagram: mpstack::Captured<'_>) {
    if let Err(error) = flows.answer(datagram) {
        let mpstack::Captured { inner, outer, .. } = datagram;
        tracing::debug!("cannot pass on a datagram from {outer} to {inner}: {error}");
    }
}
