//! The daemon as its users meet it: commands, the tunnel and its ways in, monitoring and restarts.

mod buffers;
mod caps;
mod clients;
mod commands;
mod compatibility;
mod datagrams;
mod delivery;
mod differential;
mod http_proxy;
mod lifecycle;
mod load_balancer;
mod monitoring;
mod names;
mod pool;
mod rig;
mod security;
mod servers;
mod socks;
mod transparent;
mod uplinks;
mod ways;
mod ways_in;
