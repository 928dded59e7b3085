//! Benchmarks of the schedulers and the core.
