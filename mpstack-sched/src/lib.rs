//! Multipath packet schedulers for any transport.
