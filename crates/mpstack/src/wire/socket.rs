//! A port of the UDP carrier, registered with the runtime.

use std::io;
use std::net::IpAddr;
use std::task::{Context, Poll, ready};

use mpstack_tun::udp::{BoundSocket, Buffers, Report};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::platform::Platform;

pub(super) enum Socket {
    /// Unlike tokio's socket, it wakes nobody when a datagram has left, and it hears of ICMP errors.
    #[cfg(target_os = "linux")]
    Linux {
        port: mpstack_tun::Readable<BoundSocket>,
        errors: mpstack_tun::udp::ErrorWatch,
        /// Its error queue has not been read to the end.
        has_errors: bool,
    },
    Portable {
        port: BoundSocket,
        registration: UdpSocket,
    },
}

impl Socket {
    pub(super) fn new(port: BoundSocket, platform: Platform) -> io::Result<Self> {
        Ok(match platform.is_portable {
            #[cfg(target_os = "linux")]
            false => Self::Linux {
                errors: mpstack_tun::udp::ErrorWatch::new(&port)?,
                port: mpstack_tun::Readable::new(port)?,
                has_errors: false,
            },
            _ => Self::Portable {
                registration: UdpSocket::from_std(port.try_clone_socket()?)?,
                port,
            },
        })
    }

    pub(super) fn port(&self) -> &BoundSocket {
        match self {
            #[cfg(target_os = "linux")]
            Self::Linux { port, .. } => port,
            Self::Portable { port, .. } => port,
        }
    }

    pub(super) fn port_mut(&mut self) -> &mut BoundSocket {
        match self {
            #[cfg(target_os = "linux")]
            Self::Linux { port, .. } => port,
            Self::Portable { port, .. } => port,
        }
    }

    pub(super) fn serves(&self, private: IpAddr) -> bool {
        self.port().private_address() == private
    }

    /// Calls `read` unless it is known that it would block.
    pub(super) fn poll_read<R>(
        &mut self,
        cx: &mut Context<'_>,
        mut read: impl FnMut(&mut BoundSocket) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Linux { port, .. } => port.poll_read(cx, read),
            Self::Portable { port, registration } => loop {
                ready!(registration.poll_recv_ready(cx))?;
                match registration.try_io(Interest::READABLE, || read(port)) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    result => return Poll::Ready(result),
                }
            },
        }
    }

    /// Returns whether more may be waiting.
    #[cfg(target_os = "linux")]
    pub(super) fn receive_errors(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut Buffers,
        mut deliver: impl FnMut(Report<'_>),
    ) -> bool {
        let Self::Linux {
            port,
            errors,
            has_errors,
        } = self
        else {
            return false;
        };
        while errors.poll_event(cx).is_ready() {
            *has_errors = true;
        }
        let mut limit = crate::batch_limit::BatchLimit::for_receiving();
        while *has_errors && limit.remains() {
            *has_errors = port.receive_error(buffers, &mut deliver).is_ok();
            limit.spend(0);
        }
        *has_errors
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn receive_errors(
        &mut self,
        _: &mut Context<'_>,
        _: &mut Buffers,
        _: impl FnMut(Report<'_>),
    ) -> bool {
        false
    }
}
