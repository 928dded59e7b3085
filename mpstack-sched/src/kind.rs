//! Choosing a scheduler by name, and making one for each connection.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::Scheduler;

/// Declares the built-in schedulers once: the variant, which is also the type, and the name.
macro_rules! kinds {
    ($($(#[$attribute:meta])* $kind:ident = $name:literal,)*) => {
        /// A built-in scheduler with its default settings.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum SchedulerKind {
            $($(#[$attribute])* $kind,)*
        }

        impl SchedulerKind {
            /// Every built-in scheduler.
            pub const ALL: &'static [Self] = &[$(Self::$kind),*];

            /// The name used on command lines and in files.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }

            /// A new scheduler of this kind, for one connection.
            pub fn build(self) -> Box<dyn Scheduler> {
                match self {
                    $(Self::$kind => Box::<crate::$kind>::default(),)*
                }
            }
        }
    };
}

kinds! {
    /// [`Auto`](crate::Auto): all paths finish together.
    #[default]
    Auto = "auto",
    /// [`MinRtt`](crate::MinRtt): the nearest path with room.
    MinRtt = "minrtt",
    /// [`RoundRobin`](crate::RoundRobin): one segment a turn.
    RoundRobin = "roundrobin",
    /// [`Redundant`](crate::Redundant): everything on every path.
    Redundant = "redundant",
    /// [`Daps`](crate::Daps): a fixed schedule for in-order arrival.
    Daps = "daps",
    /// [`Otias`](crate::Otias): the earliest arrival, decided once.
    Otias = "otias",
    /// [`Blest`](crate::Blest): no slow path that would block the window.
    Blest = "blest",
    /// [`Sttf`](crate::Sttf): the shortest transfer time for each segment.
    Sttf = "sttf",
    /// [`Ecf`](crate::Ecf): no slow path that would finish last.
    Ecf = "ecf",
    /// [`Etc`](crate::Etc): shares from a simulated transfer.
    Etc = "etc",
    /// [`Sos`](crate::Sos): the lowest delay bound for each object.
    Sos = "sos",
    /// [`QAware`](crate::QAware): the shortest wait in the local queues.
    QAware = "qaware",
}

impl fmt::Display for SchedulerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for SchedulerKind {
    type Err = UnknownScheduler;

    /// Ignores case and surrounding space.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL
            .iter()
            .find(|kind| kind.name().eq_ignore_ascii_case(name.trim()));
        known
            .copied()
            .ok_or_else(|| UnknownScheduler(name.to_owned()))
    }
}

/// A name that no built-in scheduler has. Its message lists those that exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownScheduler(String);

impl fmt::Display for UnknownScheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = SchedulerKind::ALL.iter().map(|kind| kind.name()).collect();
        write!(
            f,
            "unknown scheduler {:?}; choose one of {}",
            self.0,
            names.join(", ")
        )
    }
}

impl std::error::Error for UnknownScheduler {}

/// Makes one scheduler for each connection: a built-in one, one with other settings, or your own.
#[derive(Clone)]
pub struct SchedulerFactory(Arc<dyn Fn() -> Box<dyn Scheduler> + Send + Sync>);

impl SchedulerFactory {
    /// A factory that calls `build` for each connection.
    pub fn new(build: impl Fn() -> Box<dyn Scheduler> + Send + Sync + 'static) -> Self {
        Self(Arc::new(build))
    }

    /// A new scheduler.
    pub fn build(&self) -> Box<dyn Scheduler> {
        (self.0)()
    }
}

impl From<SchedulerKind> for SchedulerFactory {
    fn from(kind: SchedulerKind) -> Self {
        Self::new(move || kind.build())
    }
}

impl Default for SchedulerFactory {
    fn default() -> Self {
        SchedulerKind::default().into()
    }
}

impl fmt::Debug for SchedulerFactory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SchedulerFactory")
            .field(&self.build().name())
            .finish()
    }
}
