//! The signals that stop the daemon or reload its settings.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    pub stop: Stop,
    /// SIGHUP.
    pub reload: Signal,
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        let stop = Stop(
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::user_defined1())?,
        );
        Ok(Self {
            stop,
            reload: signal(SignalKind::hangup())?,
        })
    }
}

/// SIGTERM, SIGINT or SIGUSR1.
pub struct Stop(Signal, Signal, Signal);

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    ForGood,
    /// A successor follows, so `--when-down block` stays in force.
    Restart,
}

impl Stop {
    pub async fn recv(&mut self) -> Ending {
        tokio::select! {
            _ = self.0.recv() => Ending::ForGood,
            _ = self.1.recv() => Ending::ForGood,
            _ = self.2.recv() => Ending::Restart,
        }
    }
}
