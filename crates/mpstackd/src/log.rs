//! Logging to stderr.

use std::{
    sync::{LazyLock, OnceLock},
    time::Instant,
};

use portable_atomic::{AtomicU64, Ordering};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Registry, fmt, prelude::*, reload};

static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();

pub fn init(level: tracing::Level) {
    let (filter, handle) = reload::Layer::new(LevelFilter::from(level));
    let lines = fmt::layer()
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .init();
    LEVEL.set(handle).ok();
}

pub fn set_level(level: tracing::Level) {
    LEVEL.get().map(|handle| handle.reload(level));
}

/// Replaces control characters, so that a name in `text` cannot inject terminal escapes.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// Lets one event through each second.
pub struct Throttle(AtomicU64);

impl Throttle {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn allows(&self) -> bool {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let second = START.elapsed().as_secs() + 1;
        self.0.swap(second, Ordering::Relaxed) != second
    }
}

/// A warning that peers can cause at will. Repeats within a second go to the debug level.
macro_rules! warn_throttled {
    ($($message:tt)*) => {{
        static THROTTLE: $crate::log::Throttle = $crate::log::Throttle::new();
        if THROTTLE.allows() {
            tracing::warn!($($message)*);
        } else {
            tracing::debug!($($message)*);
        }
    }};
}
pub(crate) use warn_throttled;
