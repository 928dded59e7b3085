//! The kernel as a peer: its TCP and MPTCP sockets and its MPTCP counters.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use super::Namespace;

/// No read, write or connect on a testbed's socket blocks for longer.
const IO_TIMEOUT: Duration = Duration::from_secs(30);

/// Which of the kernel's protocols a socket speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Plain TCP.
    Tcp,
    /// Linux's Multipath TCP.
    Mptcp,
}

impl Namespace {
    /// Opens an unbound stream socket of the same family as `like`, with Nagle's algorithm off.
    pub fn socket(&self, transport: Transport, like: IpAddr) -> Result<Socket> {
        let domain = Domain::for_address(SocketAddr::new(like, 0));
        let open = |protocol| self.call(move || Socket::new(domain, Type::STREAM, Some(protocol)));
        let socket = match transport {
            Transport::Tcp => open(Protocol::TCP)??,
            Transport::Mptcp => open(Protocol::MPTCP)?
                .context("this kernel has no MPTCP (it needs Linux 5.6 and CONFIG_MPTCP)")?,
        };
        socket.set_tcp_nodelay(true)?;
        Ok(socket)
    }

    /// Listens on `address`.
    pub fn listen(&self, transport: Transport, address: SocketAddr) -> Result<TcpListener> {
        let socket = self.socket(transport, address.ip())?;
        socket.set_reuse_address(true)?;
        socket
            .bind(&address.into())
            .with_context(|| format!("cannot listen on {address}"))?;
        socket.listen(4096)?;
        Ok(socket.into())
    }

    /// Connects to `remote`. The stream's reads and writes time out after 30 s.
    pub fn connect(&self, transport: Transport, remote: SocketAddr) -> Result<TcpStream> {
        connect_socket(self.socket(transport, remote.ip())?, remote)
    }

    /// Connects with plain TCP through one interface, whatever the routes prefer.
    pub fn connect_through(&self, interface: &str, remote: SocketAddr) -> Result<TcpStream> {
        let socket = self.socket(Transport::Tcp, remote.ip())?;
        socket.bind_device(Some(interface.as_bytes()))?;
        connect_socket(socket, remote)
    }

    /// Opens a UDP socket on `address`, with a receive buffer that no burst of the lab's overflows
    /// if the machine's `rmem_max` allows it.
    pub fn bind_udp(&self, address: SocketAddr) -> Result<UdpSocket> {
        let socket = self.call(move || UdpSocket::bind(address))?;
        let socket = socket.with_context(|| format!("cannot bind UDP to {address}"))?;
        SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
        Ok(socket)
    }

    /// The kernel's `MPTcpExt` counters for this namespace.
    pub fn mptcp_counters(&self) -> Result<MptcpCounters> {
        MptcpCounters::parse(&self.read_proc_net("netstat")?)
    }
}

/// Connects a socket from [`Namespace::socket`]. Reads and writes time out after 30 s.
pub fn connect_socket(socket: Socket, remote: SocketAddr) -> Result<TcpStream> {
    socket
        .connect_timeout(&remote.into(), IO_TIMEOUT)
        .with_context(|| format!("cannot connect to {remote}"))?;
    socket.set_read_timeout(Some(IO_TIMEOUT))?;
    socket.set_write_timeout(Some(IO_TIMEOUT))?;
    Ok(socket.into())
}

/// A snapshot of the `MPTcpExt` line of `/proc/net/netstat`.
#[derive(Clone, Debug)]
pub struct MptcpCounters(BTreeMap<String, u64>);

impl MptcpCounters {
    fn parse(netstat: &str) -> Result<Self> {
        let mut rows = netstat
            .lines()
            .filter_map(|line| line.strip_prefix("MPTcpExt:"))
            .map(str::split_whitespace);
        let (names, values) = (rows.next().zip(rows.next())).context("this kernel has no MPTCP")?;
        let counters = names
            .zip(values)
            .map(|(name, value)| Ok((name.to_owned(), value.parse()?)));
        counters.collect::<Result<_>>().map(Self)
    }

    /// One counter, such as `MPJoinAckRx`. A name that this kernel lacks is an error.
    pub fn get(&self, name: &str) -> Result<u64> {
        let value = self.0.get(name).copied();
        value.with_context(|| format!("this kernel has no counter {name}"))
    }

    /// The counters above zero that mean a peer broke the protocol or caused a fallback.
    pub fn errors(&self) -> Vec<(&str, u64)> {
        const ERRORS: [&str; 7] = [
            "Fallback",
            "HMacFailure",
            "DSS",
            "DataCsumErr",
            "InfiniteMap",
            "MPFail",
            "MismatchPort",
        ];
        self.nonzero()
            .filter(|(name, _)| ERRORS.iter().any(|part| name.contains(part)))
            .collect()
    }

    /// Every counter above zero.
    pub fn nonzero(&self) -> impl Iterator<Item = (&str, u64)> {
        (self.0.iter())
            .map(|(name, &value)| (name.as_str(), value))
            .filter(|&(_, value)| value > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_told_from_ordinary_counters() {
        let netstat = "TcpExt: A\nTcpExt: 1\n\
            MPTcpExt: MPJoinAckRx NoDSSInWindow MPCapableFallbackACK DataCsumErr\n\
            MPTcpExt: 2 3 1 0\n";
        let counters = MptcpCounters::parse(netstat).unwrap();
        assert_eq!(counters.get("MPJoinAckRx").unwrap(), 2);
        assert!(counters.get("MPJoinAck").is_err());
        assert_eq!(
            counters.errors(),
            [("MPCapableFallbackACK", 1), ("NoDSSInWindow", 3)]
        );
    }
}
