//! The loads that the benchmarks measure.

pub mod scheduling;
