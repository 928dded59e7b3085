//! The control socket is a Unix socket, which no web page or user of the proxies can reach. Its abstract
//! name needs no folder and belongs to the network namespace. The name is random, so that nobody can take
//! it first.

use std::{
    collections::BTreeSet,
    fs, io,
    os::{linux::net::SocketAddrExt, unix::net as unix},
};

use nix::unistd::geteuid;
use tokio::net::UnixListener;
pub use tokio::net::{UnixStream as Stream, unix::WriteHalf};

const PREFIX: &str = "mpstackd-";

pub struct Listener(UnixListener);

impl Listener {
    pub fn open() -> io::Result<Self> {
        let name = format!("{PREFIX}{:016x}", getrandom::u64()?);
        let listener = unix::UnixListener::bind_addr(&unix::SocketAddr::from_abstract_name(name)?)?;
        listener.set_nonblocking(true)?;
        UnixListener::from_std(listener).map(Self)
    }

    /// With the asker's user ID.
    pub async fn accept(&self) -> io::Result<(Stream, u32)> {
        let (socket, _) = self.0.accept().await?;
        let user = socket.peer_cred()?.uid();
        Ok((socket, user))
    }
}

/// Root and the daemon's own user are.
pub fn is_trusted(user: u32) -> bool {
    [0, geteuid().as_raw()].contains(&user)
}

/// Those of this network namespace's daemons.
pub fn names() -> io::Result<BTreeSet<String>> {
    let table = fs::read("/proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let names = table
        .split_whitespace()
        .filter_map(|word| word.strip_prefix('@'));
    Ok(names
        .filter(|name| name.starts_with(PREFIX))
        .map(Into::into)
        .collect())
}

pub fn connect(name: &str) -> io::Result<unix::UnixStream> {
    unix::UnixStream::connect_addr(&unix::SocketAddr::from_abstract_name(name)?)
}
