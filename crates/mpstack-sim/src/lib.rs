//! Link models and a virtual-clock network that runs the mpstack core.

mod link;

pub use link::{Link, LinkConfig, LinkStats, Trace, TraceError};
