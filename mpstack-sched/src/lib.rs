//! Multipath packet schedulers for any transport.
//!
//! A transport keeps its unsent bytes in a [`Backlog`]. A [`Scheduler`] looks at a [`View`] of the
//! connection and writes path tags on those bytes; a path with room pulls what is tagged for it.
//! No payload passes through this crate, and it knows no packet format.
//!
//! ```
//! use std::time::Duration;
//! use mpstack_sched::{Backlog, Instant, Path, PathId, Paths, SchedulerKind, View};
//!
//! let mut paths = Paths::new();
//! for (slot, rtt_ms) in [(0, 10), (1, 100)] {
//!     let mut path = Path::new(PathId::new(slot));
//!     (path.mss, path.cwnd) = (1000, 10_000);
//!     path.srtt = Duration::from_millis(rtt_ms);
//!     path.min_rtt = path.srtt;
//!     paths.push(path);
//! }
//! let mut backlog = Backlog::new();
//! backlog.push(15_000);
//! let mut view = View::new(Instant::ZERO, &paths);
//! view.written = 15_000;
//!
//! // Waiting one round for the near path beats sending on the far one now.
//! SchedulerKind::Sttf.build().schedule(&view, &mut backlog);
//! assert_eq!(backlog.tagged(PathId::new(0)), 15_000);
//! let first = backlog.pull(PathId::new(0), 10_000, view.acked, view.window_end);
//! assert_eq!(first.unwrap().range, 0..10_000);
//! ```

mod auto;
mod backlog;
mod kind;
mod model;
mod path;
mod scheduler;
mod schedulers;
mod time;
mod view;

/// The steps and estimates that the built-in schedulers share, for a scheduler of your own.
pub mod helpers {
    pub use crate::auto::CopyBudget;
    pub use crate::model::{
        Blocking, Follower, MAX_RUNS, Unblocker, Window, can_send_new, keep_tags,
        later_rounds_sooner, nearest, ranked, retag, starved, unwritten,
    };
}

pub use auto::Auto;
pub use backlog::{Backlog, Pulled, Requests};
pub use kind::{SchedulerFactory, SchedulerKind, UnknownScheduler};
pub use path::{MAX_PATHS, Path, PathId, Paths};
pub use scheduler::Scheduler;
pub use schedulers::{
    Blest, Daps, Ecf, Etc, MinRtt, Otias, QAware, Redundant, RoundRobin, Sos, Sttf,
};
pub use time::Instant;
pub use view::{Ack, Flight, Object, View};
