//! Questions about the host and its kernel sockets that need no stack. They block briefly.
//!
//! ```
//! use mpstack::{Carrier, host};
//!
//! for finding in host::diagnose(Carrier::Tun, &[]) {
//!     if let Some(fix) = &finding.fix {
//!         println!("{}: {}; {fix}", finding.subject, finding.detail);
//!     }
//! }
//! ```

use std::io;
use std::net::IpAddr;

pub use mpstack_tun::{Finding, Interface, Severity};
use mpstack_tun::{PathSpec, Snapshot};
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use mpstack_tun::{UplinkRoute, diagnose_lans, exempt, lift_blocks, neighbours};
#[cfg(target_os = "linux")]
pub use mpstack_tun::{unacknowledged_bytes, unlock_buffer_sizes};

use crate::platform::Platform;

/// Checks whether a stack with this carrier and these paths could run here, and says how to fix
/// what stands in the way. Without privilege it checks what it can.
#[cfg(target_os = "linux")]
pub fn diagnose(carrier: crate::Carrier, paths: &[PathSpec]) -> Vec<Finding> {
    use mpstack_tun::{diagnose_tun, diagnose_udp, diagnose_uplinks};

    use crate::Carrier;

    match carrier {
        Carrier::Tun => [diagnose_tun(), diagnose_uplinks(paths)].concat(),
        Carrier::Udp => diagnose_udp(paths),
    }
}

/// Those of `paths` that match no interface now.
pub fn absent_paths(paths: &[PathSpec]) -> io::Result<Vec<PathSpec>> {
    let host = Snapshot::take()?;
    Ok(paths
        .iter()
        .filter(|path| !host.has_match(path))
        .cloned()
        .collect())
}

/// Fails, naming the interfaces that there are, if one that `paths` name does not exist.
pub fn require_paths(paths: &[PathSpec]) -> io::Result<()> {
    crate::site::require_interfaces(Platform::NATIVE, paths)
}

/// The host's addresses, other than loopback and link-local ones.
pub fn addresses() -> io::Result<Vec<IpAddr>> {
    Ok(Snapshot::take()?.addresses().collect())
}

/// The host's interfaces, other than loopback and the devices of stacks.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    Ok(Snapshot::take()?.interfaces())
}
