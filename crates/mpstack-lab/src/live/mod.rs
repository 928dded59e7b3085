//! Real packets in private network namespaces.

mod bench;
mod compare;
mod helper;
pub mod http;
pub mod testbed;
pub mod udp;

pub use bench::{BenchArgs, bench};
pub use compare::{CompareArgs, compare, demo, run_household};
pub use helper::BenchHelper;
