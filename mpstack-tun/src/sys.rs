//! The system calls that the standard library lacks. All of the project's `unsafe` is in this file.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::Duration;

use libc::{c_char, c_int, c_short, c_uint};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

nix::ioctl_readwrite_bad!(tun_set_interface, libc::TUNSETIFF, libc::ifreq);
nix::ioctl_write_int_bad!(tun_set_offloads, libc::TUNSETOFFLOAD);

/// Creates the TUN device `name`, or adds a queue to it.
pub(crate) fn attach_tun(name: &str, flags: c_int) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    // SAFETY: `ifreq` is plain data for which all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(name.bytes())
    {
        *to = from as c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | flags) as c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    unsafe { tun_set_interface(file.as_raw_fd(), &raw mut request) }?;
    Ok(file)
}

/// Tells the kernel which unfinished packets we can read.
pub(crate) fn set_tun_offloads(file: &File, offloads: c_uint) -> io::Result<()> {
    // SAFETY: TUNSETOFFLOAD takes its argument by value and touches no memory of ours.
    unsafe { tun_set_offloads(file.as_raw_fd(), offloads.cast_signed()) }?;
    Ok(())
}

pub(crate) fn into_file(device: tun_tap::Iface) -> File {
    // SAFETY: `into_raw_fd` gives up the descriptor, so the file becomes its only owner.
    unsafe { File::from_raw_fd(device.into_raw_fd()) }
}

pub(crate) fn set_nonblocking(file: &File) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

/// Sizes both buffers of a socket. Without privilege the system's maximum caps them.
pub(crate) fn set_buffer_sizes(socket: &impl AsFd, bytes: usize) -> io::Result<()> {
    setsockopt(socket, sockopt::RcvBufForce, &bytes)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &bytes))?;
    setsockopt(socket, sockopt::SndBufForce, &bytes)
        .or_else(|_| setsockopt(socket, sockopt::SndBuf, &bytes))?;
    Ok(())
}

/// The bytes written to a kernel TCP socket that its peer has not acknowledged. A FIN counts as one.
pub fn unacknowledged_bytes(socket: impl AsFd) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: on a socket TIOCOUTQ is SIOCOUTQ, which writes one `int` that outlives the call.
    Errno::result(unsafe {
        libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes)
    })?;
    Ok(bytes.try_into().unwrap_or(0))
}

/// Lets the kernel tune a socket's buffers again after their size was set. Needs Linux 5.14.
pub fn unlock_buffer_sizes(socket: impl AsFd) -> io::Result<()> {
    let (socket, locks): (_, c_int) = (socket.as_fd().as_raw_fd(), 0);
    let (value, length) = ((&raw const locks).cast(), size_of::<c_int>() as _);
    // SAFETY: `value` points to `length` readable bytes for the whole call.
    Errno::result(unsafe {
        libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_BUF_LOCK, value, length)
    })?;
    Ok(())
}

/// Registers a descriptor with the current tokio runtime.
pub(crate) fn register(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and keeps its number for as long as it is owned, and no
    // caller swaps it for another while it is registered.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// A one-shot timer that is accurate to microseconds, where tokio's own are a millisecond late.
///
/// As a [`Readable`](crate::Readable) it gives one event each time that it expires.
#[derive(Debug)]
pub struct Timer(TimerFd);

impl Timer {
    /// Creates a timer that is not running.
    pub fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        Ok(Self(TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?))
    }

    /// Makes it expire after `delay`, in place of any earlier setting.
    pub fn start(&self, delay: Duration) -> io::Result<()> {
        // Zero would stop the timer.
        let delay = delay.clamp(
            Duration::from_nanos(1),
            Duration::from_secs(i32::MAX as u64),
        );
        let expiration = Expiration::OneShot(TimeSpec::from_duration(delay));
        Ok(self.0.set(expiration, TimerSetTimeFlags::empty())?)
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
