//! The task that keeps a site up to date, and closes it when nobody uses the stack any more.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Backend, Site, View, Watch};
use crate::worker::Workers;
use crate::{UplinkStatus, lock, shut_down, status};

/// Batches changes to the firewall: reading a large one is slow, and some change all the time.
const REVIEW_DELAY: Duration = Duration::from_millis(500);
/// After a chore that failed, or while a port waits to be released.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const PASSAGE_REVIEW_INTERVAL: Duration = Duration::from_secs(1);
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// How long dropped streams may go on closing after the last handle of their stack is gone.
const LINGER: Duration = Duration::from_secs(30);

/// Work for the supervisor. `Drop` cannot wait for the host, so it sends one of these.
#[derive(Clone, Copy)]
pub(crate) enum Chore {
    Refresh,
    CheckFirewall,
    ReviewFirewall,
    ReviewPassages,
    ReleasePorts,
    #[cfg(target_os = "linux")]
    StopIntercepting,
}

#[derive(Clone)]
pub(crate) struct SharedSite {
    site: Arc<Mutex<Site>>,
    view: Arc<Mutex<View>>,
    pub workers: Workers,
}

impl Site {
    pub(crate) fn supervise(mut self) -> (SharedSite, mpsc::UnboundedSender<Chore>) {
        let watches = std::mem::take(&mut self.watches);
        // Only sockets of its own can be replaced.
        let has_passages = self.selection.is_some() && self.sockets.is_none();
        let (view, workers) = (self.view.clone(), self.workers.clone());
        let shared = SharedSite {
            site: Arc::new(Mutex::new(self)),
            view,
            workers,
        };
        let (sender, chores) = mpsc::unbounded_channel();
        tokio::spawn(shared.clone().supervise(watches, chores, has_passages));
        (shared, sender)
    }

    /// Returns whether a port still waits to be released, so that the supervisor must come back.
    fn perform(&mut self, chore: Chore) -> io::Result<bool> {
        let is_due = match chore {
            Chore::Refresh => self.backend != Backend::Memory,
            Chore::ReviewPassages => self.review_passages(),
            _ => false,
        };
        if self.changes.perform(chore)? || is_due {
            self.refresh()?;
        }
        self.release_ports()
    }
}

impl SharedSite {
    pub(crate) fn view(&self) -> MutexGuard<'_, View> {
        lock(&self.view)
    }

    pub(crate) fn uplinks(&self) -> Vec<UplinkStatus> {
        // Held throughout, so that no byte is missed or counted twice while an uplink is renumbered.
        let view = self.view();
        status::report(&view.uplinks, &self.workers.address_stats())
    }

    /// Runs `change` where it may block.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Site) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let site = self.site.clone();
        let run = move || {
            let mut site = lock(&site);
            if site.closed {
                Err(shut_down())
            } else {
                change(&mut site)
            }
        };
        tokio::task::spawn_blocking(run).await?
    }

    pub(crate) async fn shutdown(&self, grace: Duration) -> io::Result<()> {
        self.workers.stop_accepting();
        let drained = async {
            while self.workers.open_connections() > 0 {
                sleep(DRAIN_CHECK_INTERVAL).await;
            }
        };
        tokio::time::timeout(grace, drained).await.ok();
        let site = self.site.clone();
        tokio::task::spawn_blocking(move || lock(&site).close()).await?
    }

    async fn supervise(
        self,
        watches: [Watch; 3],
        mut chores: mpsc::UnboundedReceiver<Chore>,
        has_passages: bool,
    ) {
        let [mut routing, mut firewall, mut rules] = watches;
        let mut review_at = None;
        let mut retry_at = None;
        let mut passages = tokio::time::interval(PASSAGE_REVIEW_INTERVAL);
        passages.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let chore = tokio::select! {
                chore = chores.recv() => match chore {
                    Some(chore) => chore,
                    None => break,
                },
                () = routing.changed() => Chore::Refresh,
                () = firewall.changed() => Chore::CheckFirewall,
                () = rules.changed(), if review_at.is_none() => {
                    review_at = Some(Instant::now() + REVIEW_DELAY);
                    continue;
                }
                () = sleep_until(review_at.unwrap_or_else(Instant::now)), if review_at.is_some() => {
                    review_at = None;
                    Chore::ReviewFirewall
                }
                _ = passages.tick(), if has_passages => Chore::ReviewPassages,
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                    retry_at = None;
                    Chore::Refresh
                }
            };
            let again = match self.run(move |site| site.perform(chore)).await {
                Ok(ports_remain) => ports_remain,
                Err(error) if error.kind() == shut_down().kind() => return,
                Err(error) => {
                    tracing::warn!("{error}; trying again");
                    true
                }
            };
            retry_at = retry_at.or(again.then(|| Instant::now() + RETRY_INTERVAL));
        }
        if let Err(error) = self.shutdown(LINGER).await {
            tracing::error!("{error}");
        }
    }
}
