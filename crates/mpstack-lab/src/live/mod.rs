//! Real packets in private network namespaces.

mod bench;
mod compare;
pub mod http;
pub mod testbed;

pub use bench::{BenchArgs, BenchHelper, bench};
pub use compare::{CompareArgs, compare, demo};
