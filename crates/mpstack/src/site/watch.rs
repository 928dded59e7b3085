//! Learning that the host may have changed.

use std::future::pending;
use std::io;
use std::time::Duration;

#[cfg(target_os = "linux")]
use mpstack_tun::{Monitor, Readable};
use tokio::time::{Interval, MissedTickBehavior, interval};

use crate::platform::Platform;

/// Subflows notice a failed link sooner than this, so it delays only the use of a new link.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) enum Watch {
    #[default]
    Nothing,
    #[cfg(target_os = "linux")]
    Monitor(Readable<Monitor>),
    Clock(Interval),
}

impl Watch {
    /// For the routing, the firewall's tables and its rules.
    pub(super) fn all(platform: Platform) -> io::Result<[Self; 3]> {
        match platform.is_portable {
            #[cfg(target_os = "linux")]
            false => {
                let watch = |monitor: io::Result<_>| Readable::new(monitor?).map(Self::Monitor);
                // These take privilege, and without that there is no firewall table to look after.
                let [tables, rules] = [Monitor::firewall(), Monitor::firewall_rules()]
                    .map(|monitor| watch(monitor).unwrap_or_default());
                Ok([watch(Monitor::routing())?, tables, rules])
            }
            _ => {
                let mut clock = interval(POLL_INTERVAL);
                clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
                Ok([Self::Clock(clock), Self::Nothing, Self::Nothing])
            }
        }
    }

    /// Cancel-safe.
    pub(super) async fn changed(&mut self) {
        match self {
            Self::Nothing => pending().await,
            #[cfg(target_os = "linux")]
            Self::Monitor(monitor) => {
                /// One change of a link comes as a burst of events.
                const SETTLING_TIME: Duration = Duration::from_millis(5);
                while !monitor.drain() {
                    match std::future::poll_fn(|cx| monitor.poll_event(cx)).await {
                        Ok(()) => tokio::time::sleep(SETTLING_TIME).await,
                        Err(_) => pending().await,
                    }
                }
            }
            Self::Clock(clock) => _ = clock.tick().await,
        }
    }
}
