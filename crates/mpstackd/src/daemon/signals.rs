//! The signals that stop the daemon or reload its settings.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{self, CtrlBreak, CtrlC, CtrlClose, CtrlShutdown};

pub struct Signals {
    pub stop: Stop,
    /// SIGHUP.
    #[cfg(unix)]
    pub reload: Signal,
    #[cfg(windows)]
    pub reload: CtrlBreak,
}

impl Signals {
    #[cfg(windows)]
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            stop: Stop(
                windows::ctrl_c()?,
                windows::ctrl_close()?,
                windows::ctrl_shutdown()?,
            ),
            reload: windows::ctrl_break()?,
        })
    }

    #[cfg(unix)]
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
#[cfg(unix)]
pub struct Stop(Signal, Signal, Signal);
#[cfg(windows)]
pub struct Stop(CtrlC, CtrlClose, CtrlShutdown);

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
