//! Multipath TCP streams and listeners for tokio, in user space.
