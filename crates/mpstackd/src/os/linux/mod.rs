pub mod control;
pub mod cpu;
pub mod icmp_errors;
pub mod udp;

use std::{
    fs::{self, Permissions},
    io,
    net::IpAddr,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::Path,
};

use mpstack::{Carrier, Stack};
pub use mpstack::{
    Interceptor,
    host::{
        UplinkRoute, diagnose, diagnose_lans, exempt, lift_blocks, neighbours,
        unacknowledged_bytes, unlock_buffer_sizes,
    },
};
use nix::unistd::{User, geteuid};
use rustix::net::sockopt;
use socket2::Socket;

pub const DEFAULT_CONFIG: &str = "/etc/mpstackd/mpstackd.toml";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/mpstackd";
pub const DEFAULT_CARRIER: Carrier = Carrier::Tun;

pub fn routes_to(stack: &Stack, to: IpAddr) -> Vec<UplinkRoute> {
    stack.routes_to(to)
}

/// Of a connected socket.
pub fn path_mtu(socket: &Socket, is_ipv4: bool) -> io::Result<u32> {
    Ok(match is_ipv4 {
        true => sockopt::ip_mtu(socket)?,
        false => sockopt::ipv6_mtu(socket)?,
    })
}

pub fn is_in_ram(folder: &Path) -> bool {
    /// tmpfs and ramfs, from statfs(2).
    const KINDS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    rustix::fs::statfs(folder).is_ok_and(|it| KINDS.contains(&(it.f_type as u32)))
}

/// Gives a file that root has made to that user, if there is one, or else to its folder's owner.
pub fn hand_over(file: &Path, user: Option<&str>) -> io::Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    let owner = match user.and_then(|name| User::from_name(name).ok()?) {
        Some(user) => user.uid.as_raw(),
        None => file.parent().unwrap_or(file).metadata()?.uid(),
    };
    match chown(file, Some(owner), None) {
        // In a user namespace, the folder's owner may have no ID.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        done => done,
    }
}

/// The service is not root, so root's umask must not hide its folder or config from it.
pub fn let_all_read(path: &Path) -> io::Result<()> {
    let mode = if path.is_dir() { 0o755 } else { 0o644 };
    fs::set_permissions(path, Permissions::from_mode(mode))
}
