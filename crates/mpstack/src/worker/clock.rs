//! Time and timers.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use mpstack_core::Instant;
#[cfg(target_os = "linux")]
use mpstack_tun::{Readable, Timer};
use tokio::time::Sleep;

use crate::platform::Platform;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Clock {
    /// The system's, with a kernel timer: tokio's would add a millisecond to every paced segment.
    #[cfg(target_os = "linux")]
    Precise(std::time::Instant),
    /// Tokio's, which tests can pause.
    Runtime(tokio::time::Instant),
}

impl Clock {
    pub(crate) fn of(platform: Platform) -> Self {
        match platform.is_portable {
            #[cfg(target_os = "linux")]
            false => Self::Precise(std::time::Instant::now()),
            _ => Self::of_runtime(),
        }
    }

    pub(crate) fn of_runtime() -> Self {
        Self::Runtime(tokio::time::Instant::now())
    }

    pub(super) fn now(self) -> Instant {
        let elapsed = match self {
            #[cfg(target_os = "linux")]
            Self::Precise(origin) => origin.elapsed(),
            Self::Runtime(origin) => origin.elapsed(),
        };
        Instant::ZERO + elapsed
    }
}

/// Wakes a task at a deadline or before.
pub(super) struct Alarm {
    bell: Bell,
    set_for: Option<Instant>,
}

enum Bell {
    #[cfg(target_os = "linux")]
    Kernel(Readable<Timer>),
    Runtime(Pin<Box<Sleep>>),
}

impl Alarm {
    pub(super) fn new(clock: Clock) -> io::Result<Self> {
        let bell = match clock {
            #[cfg(target_os = "linux")]
            Clock::Precise(_) => Bell::Kernel(Readable::new(Timer::new()?)?),
            Clock::Runtime(origin) => Bell::Runtime(Box::pin(tokio::time::sleep_until(origin))),
        };
        Ok(Self {
            bell,
            set_for: None,
        })
    }

    /// Is ready once `deadline` has come, and sometimes earlier.
    ///
    /// Deadlines move later with almost every packet. Setting a kernel timer is dear, so it is
    /// left to ring early instead.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        deadline: Instant,
    ) -> Poll<io::Result<()>> {
        if self
            .set_for
            .is_none_or(|set_for| deadline < set_for || set_for <= now)
        {
            let delay = deadline.since(now);
            match &mut self.bell {
                #[cfg(target_os = "linux")]
                Bell::Kernel(timer) => {
                    // A ring for the old setting would only make us set the timer twice.
                    let _stale = timer.poll_event(cx)?;
                    timer.start(delay)?;
                }
                Bell::Runtime(sleep) => sleep.set(tokio::time::sleep(delay)),
            }
            self.set_for = Some(deadline);
        }
        match &mut self.bell {
            #[cfg(target_os = "linux")]
            Bell::Kernel(timer) => ready!(timer.poll_event(cx))?,
            Bell::Runtime(sleep) => ready!(sleep.as_mut().poll(cx)),
        }
        self.set_for = None;
        Poll::Ready(Ok(()))
    }
}
