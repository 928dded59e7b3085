//! Whether the state folder outlasts a reboot.

use std::path::Path;

/// A warning, if it is in RAM, as `/var` is on OpenWrt.
pub fn volatility(folder: &Path) -> Option<String> {
    let name = folder.display();
    is_in_ram(folder).then(|| {
        format!("{name} is in RAM, so a reboot resets the count of capped links; give --state-dir a folder that lasts")
    })
}

#[cfg(target_os = "linux")]
fn is_in_ram(folder: &Path) -> bool {
    /// tmpfs and ramfs, from statfs(2).
    const KINDS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    rustix::fs::statfs(folder).is_ok_and(|it| KINDS.contains(&(it.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_in_ram(_: &Path) -> bool {
    false
}
