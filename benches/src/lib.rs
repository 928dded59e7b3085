//! The loads that the benchmarks measure.

pub mod protocol;
pub mod scheduling;
