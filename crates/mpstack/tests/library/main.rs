//! The library through its public API: on in-memory links, and on real hosts in namespaces.

mod datagrams;
mod flows;
mod frames;
mod host;
mod interception;
mod lifecycle;
mod portable;
mod ports;
mod streams;
mod support;
mod uplinks;
mod workers;
