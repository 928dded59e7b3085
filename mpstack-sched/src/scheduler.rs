//! The trait that every scheduler implements.

use std::time::Duration;

use crate::{Ack, Backlog, Flight, Instant, Path, PathId, View};

/// Decides which path carries which bytes of one connection.
///
/// A scheduler only writes tags. The transport enforces every window, and resends the data of
/// dead paths by itself, so a scheduler cannot break the protocol.
///
/// ```
/// use mpstack_sched::{Backlog, Scheduler, SchedulerFactory, View};
///
/// /// Sends on the path that loses least.
/// struct Cleanest;
///
/// impl Scheduler for Cleanest {
///     fn name(&self) -> &str {
///         "cleanest"
///     }
///
///     fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
///         backlog.untag_all();
///         if let Some(path) = view.paths.iter().min_by(|a, b| a.loss_rate.total_cmp(&b.loss_rate)) {
///             backlog.tag(path.id, path.sendable());
///         }
///     }
/// }
///
/// let factory = SchedulerFactory::new(|| Box::new(Cleanest));
/// assert_eq!(factory.build().name(), "cleanest");
/// ```
pub trait Scheduler: Send {
    /// The name shown in statistics.
    fn name(&self) -> &str;

    /// Tags unsent bytes for paths. Tagging nothing means waiting.
    ///
    /// The transport calls this before sending whenever anything has changed: a write, a batch
    /// of ACKs, the window, a path, or the time given to [`Backlog::wake_at`]. It calls again
    /// whenever a path with room runs out of tags, if something was pulled since the last call.
    /// It also calls with nothing unsent, while data is unacknowledged.
    ///
    /// Pacing can delay a pull, so tags often remain from the last call. A run shorter than the
    /// MSS leaves as a short segment: tag whole segments, in runs as long as the algorithm allows.
    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog);

    /// Whether it uses [`Path::local_queue`]. A host measures its
    /// queues only for such schedulers.
    fn reads_local_queue(&self) -> bool {
        false
    }

    /// Whether it assigns data to a path that cannot send it yet. Otherwise it chooses among the
    /// paths that can, and loses one while TCP Small Queues throttle it, as they do in the lab's
    /// model of Linux.
    fn queues_ahead(&self) -> bool {
        false
    }

    /// How long `path` may leave data unacknowledged before the transport resends it elsewhere
    /// and stops offering the path. `None` leaves that to the path's retransmission timeout.
    fn silence_limit(&self, _path: &Path) -> Option<Duration> {
        None
    }

    /// New data, a duplicate or a reinjection has left.
    fn on_sent(&mut self, _flight: &Flight) {}

    /// A path has retransmitted data of its own, which it had lost or feared lost.
    fn on_resent(&mut self, _flight: &Flight) {}

    /// A path has delivered new data.
    fn on_ack(&mut self, _ack: &Ack) {}

    /// A path has lost data. Called once per congestion event.
    fn on_loss(&mut self, _path: PathId, _now: Instant) {}

    /// A path is gone, and a new one may take its slot.
    fn on_path_removed(&mut self, _path: PathId) {}
}
