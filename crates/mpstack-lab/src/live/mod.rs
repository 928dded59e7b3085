//! Real packets in private network namespaces.

mod compare;
pub mod http;
mod table;
pub mod testbed;

pub use compare::{CompareArgs, compare, demo};
