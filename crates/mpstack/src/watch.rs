//! Waiting for an uplink to change.

use std::fmt;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::UplinkStatus;
use crate::site::SharedSite;

/// The host announces its changes, but what the connections learn of a link must be polled.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Reports each uplink once, and then whenever its state, cause, role or addresses change. Made by
/// [`Stack::watch_uplinks`](crate::Stack::watch_uplinks). It does not keep the stack running.
pub struct UplinkWatch {
    site: SharedSite,
    host_changes: watch::Receiver<()>,
    reported: Vec<UplinkStatus>,
    next_poll: Instant,
}

impl UplinkWatch {
    pub(crate) fn new(site: SharedSite) -> Self {
        let host_changes = site.view().changes.subscribe();
        Self {
            site,
            host_changes,
            reported: Vec::new(),
            next_poll: Instant::now(),
        }
    }

    /// Returns the next uplink that differs from its last report. Cancel-safe.
    pub async fn changed(&mut self) -> UplinkStatus {
        loop {
            // The site outlives us, so only the timeout can fail.
            _ = timeout_at(self.next_poll, self.host_changes.changed()).await;
            let uplinks = self.site.uplinks();
            self.reported
                .retain(|old| uplinks.iter().any(|new| !old.differs_from(new)));
            let is_news = |new: &UplinkStatus| self.reported.iter().all(|old| old.name != new.name);
            if let Some(uplink) = uplinks.into_iter().find(is_news) {
                self.reported.push(uplink.clone());
                self.next_poll = Instant::now();
                return uplink;
            }
            self.next_poll = Instant::now() + POLL_INTERVAL;
        }
    }
}

impl fmt::Debug for UplinkWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UplinkWatch").finish_non_exhaustive()
    }
}
