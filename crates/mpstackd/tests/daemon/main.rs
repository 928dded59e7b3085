//! The daemon as its users meet it: commands, the tunnel and its ways in, monitoring and restarts.

mod buffers;
mod caps;
mod clients;
mod commands;
mod datagrams;
mod delivery;
mod differential;
mod fairness;
mod http_proxy;
mod lifecycle;
mod load_balancer;
mod monitoring;
mod names;
mod nat;
mod pool;
mod reload;
mod rig;
mod security;
mod servers;
mod socks;
mod transparent;
mod udp;
mod uplinks;
mod versions;
mod ways;
mod ways_in;
