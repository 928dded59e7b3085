//! The largest values that several parts of a scenario accept. They turn a slip of the keyboard into
//! an error, where it would otherwise start a run without end.

/// Any time or duration: one day.
pub(super) const MAX_SECONDS: f64 = 86_400.0;
/// Timed objects, over all runs.
pub(super) const MAX_OBJECTS: u64 = 1_000_000;
/// The bytes that one run moves.
pub(super) const MAX_TOTAL_BYTES: f64 = 1e11;
/// Concurrent flows of one kind.
pub(super) const MAX_FLOWS: u64 = 1000;
