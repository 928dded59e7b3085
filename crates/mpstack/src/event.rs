//! What a connection reports to the application.

use mpstack_core::{ObjectReport, PathEvent};

/// Something that happened on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The peer has all of an object that was [declared](crate::Control::declare_object), or of a
    /// frame.
    ObjectDelivered(ObjectReport),
    /// A [`Frame`](crate::Frame) could not arrive in time, and none of it was sent.
    FrameDropped(ObjectReport),
    /// A subflow joined, went silent, recovered or closed.
    Path(PathEvent),
    /// The connection goes on as plain TCP, on one path.
    FellBack,
    /// The reader had stopped reading, and so many [events](crate::Events) were discarded.
    Missed(u64),
}
