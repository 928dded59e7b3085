//! Errors that say what failed and what to do about it.

use std::fmt::Display;
use std::io;

pub(crate) const PRIVILEGE_FIX: &str = "run as root or with CAP_NET_ADMIN as an ambient capability, \
    or use the UDP carrier (--carrier udp), which needs no privilege";

pub(crate) trait Context<T> {
    /// Prefixes the error with the step that failed, and says how to gain a missing privilege.
    fn doing(self, step: impl Display) -> io::Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn doing(self, step: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let message = match error.kind() {
                io::ErrorKind::PermissionDenied => {
                    format!("cannot {step}: {error}; {PRIVILEGE_FIX}")
                }
                _ => format!("cannot {step}: {error}"),
            };
            io::Error::new(error.kind(), message)
        })
    }
}

/// Explains why `address` could not be bound.
pub(crate) fn bind_failed(address: std::net::SocketAddr, error: io::Error) -> io::Error {
    let fix = match error.kind() {
        io::ErrorKind::AddrInUse => {
            "; stop the program that has the port (`ss -lntup` names it) or choose another"
        }
        io::ErrorKind::AddrNotAvailable => {
            "; use one of this host's addresses (`ip address` lists them) or 0.0.0.0"
        }
        io::ErrorKind::PermissionDenied => {
            "; ports below 1024 need root or CAP_NET_BIND_SERVICE, so choose a higher one"
        }
        _ => "",
    };
    io::Error::new(
        error.kind(),
        format!("cannot listen on {address}: {error}{fix}"),
    )
}
