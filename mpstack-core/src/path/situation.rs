//! What path management may see of a connection and its endpoint.

use std::net::SocketAddr;

use super::addresses::Addresses;
use crate::ConnectionConfig;
use crate::subflow::Subflows;

pub(crate) struct Situation<'a> {
    pub config: &'a ConnectionConfig,
    pub addresses: &'a Addresses,
    pub subflows: &'a Subflows,
    /// The peer's end of the first subflow.
    pub remote: SocketAddr,
}
