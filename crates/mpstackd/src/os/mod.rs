//! What differs between Linux and the systems that run only a client on the UDP carrier.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod portable;

#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(not(target_os = "linux"))]
pub use portable::*;

/// The part of a core that a process may use in each period.
#[derive(Clone, Copy)]
pub struct CpuQuota {
    pub share: f64,
    pub period: std::time::Duration,
}
