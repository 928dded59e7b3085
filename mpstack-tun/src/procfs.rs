//! Reading and writing the sysctls of an interface.

use std::{fs, io};

use crate::addresses::Family;
use crate::error::Context;

pub(crate) fn path(family: Family, link: &str, name: &str) -> String {
    let family = if family == Family::V4 { "ipv4" } else { "ipv6" };
    format!("/proc/sys/net/{family}/conf/{link}/{name}")
}

pub(crate) fn read(path: &str) -> Option<u32> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub(crate) fn write(path: &str, value: u32) -> io::Result<()> {
    if read(path) == Some(value) {
        return Ok(());
    }
    match fs::write(path, value.to_string()) {
        Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
            let message = format!(
                "cannot set {path}: /proc/sys is read-only here; make it writable (in Docker, \
                 --security-opt systempaths=unconfined) or use the UDP carrier (--carrier udp)"
            );
            Err(io::Error::new(error.kind(), message))
        }
        result => result.doing(format_args!("set {path}")),
    }
}
