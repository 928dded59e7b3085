//! Whether the state folder outlasts a reboot.

use std::path::Path;

/// A warning, if it is in RAM, as `/var` is on OpenWrt.
pub fn volatility(folder: &Path) -> Option<String> {
    let name = folder.display();
    crate::os::is_in_ram(folder).then(|| {
        format!("{name} is in RAM, so a reboot resets the count of capped links; give --state-dir a folder that lasts")
    })
}
