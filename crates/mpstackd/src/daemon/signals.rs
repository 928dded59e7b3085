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
        );
        Ok(Self {
            stop,
            reload: signal(SignalKind::hangup())?,
        })
    }
}

/// SIGTERM or SIGINT.
pub struct Stop(Signal, Signal);

impl Stop {
    pub async fn recv(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
