//! Real packets in private network namespaces.

pub mod http;
pub mod testbed;
