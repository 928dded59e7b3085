//! The daemon as its users meet it: commands, the tunnel and its ways in, monitoring and restarts.

mod commands;
mod http_proxy;
mod lifecycle;
mod load_balancer;
mod monitoring;
mod rig;
mod security;
mod socks;
mod uplinks;
mod ways_in;
