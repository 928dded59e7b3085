//! Logs a line when a link dies, with the cause, and one when it returns.

use std::{collections::HashMap, sync::Arc, time::Duration};

use mpstack::{UplinkState, UplinkWatch};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use crate::admin::{PathStatus, Source};

/// A link also looks silent when the server is down, which the monitor takes this long to find out.
const SILENCE_SETTLES: Duration = Duration::from_secs(3);
/// Each review visits every connection.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct LinkLog {
    logged: Option<String>,
    silent_since: Option<Instant>,
}

pub async fn log_changes(mut uplinks: UplinkWatch, source: Arc<Source>) {
    // The stack has logged those that were up at the start.
    let logged = |path: &PathStatus| LinkLog {
        logged: Some(describe(path)),
        silent_since: None,
    };
    let working = source.paths().into_iter().filter(PathStatus::works);
    let mut links: HashMap<_, _> = working
        .map(|path| (path.name.clone(), logged(&path)))
        .collect();
    loop {
        let paths = source.paths();
        links.retain(|name, _| {
            let remains = paths.iter().any(|path| path.name == *name);
            if !remains {
                warn!(
                    "link {name} is gone: it lost its address or default route, or is not wanted"
                );
            }
            remains
        });
        for path in &paths {
            links.entry(path.name.clone()).or_default().follow(path);
        }
        timeout(REVIEW_INTERVAL, uplinks.changed()).await.ok();
    }
}

impl LinkLog {
    fn follow(&mut self, path: &PathStatus) {
        if path.state != UplinkState::Silent.name() {
            self.silent_since = None;
        } else if self.silent_since.get_or_insert_with(Instant::now).elapsed() < SILENCE_SETTLES {
            return;
        }
        // The monitor and the caps log these states themselves, in more detail.
        if [PathStatus::NO_SERVER, PathStatus::CAPPED].contains(&&*path.state) {
            return;
        }
        let line = describe(path);
        if self.logged.as_ref() != Some(&line) {
            match path.works() {
                true => info!("{line}"),
                false => warn!("{line}"),
            }
            self.logged = Some(line);
        }
    }
}

fn describe(path: &PathStatus) -> String {
    let detail = path.reason.clone().unwrap_or_else(|| {
        let addresses: Vec<_> = path.addresses.iter().map(ToString::to_string).collect();
        addresses.join(", ")
    });
    let fix = path.fix.as_ref().map(|fix| format!("; fix: {fix}"));
    format!(
        "link {} is {}: {detail}{}",
        path.name,
        path.state,
        fix.unwrap_or_default()
    )
}
