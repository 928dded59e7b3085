//! The system calls that no library here wraps. All of the project's `unsafe` is in this file.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::Duration;

use libc::{c_char, c_int, c_short, c_uint, c_ulong};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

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
    check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(file)
}

/// Tells the kernel which unfinished packets we can read.
pub(crate) fn set_tun_offloads(file: &File, offloads: c_uint) -> io::Result<()> {
    // SAFETY: TUNSETOFFLOAD takes its argument by value and touches no memory of ours.
    check(unsafe {
        libc::ioctl(
            file.as_raw_fd(),
            libc::TUNSETOFFLOAD,
            c_ulong::from(offloads),
        )
    })?;
    Ok(())
}

pub(crate) fn into_file(device: tun_tap::Iface) -> File {
    // SAFETY: `into_raw_fd` gives up the descriptor, so the file becomes its only owner.
    unsafe { File::from_raw_fd(device.into_raw_fd()) }
}

pub(crate) fn set_nonblocking(file: &File) -> io::Result<()> {
    // SAFETY: F_SETFL takes its argument by value.
    check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) })?;
    Ok(())
}

/// Sizes both buffers of a socket past the system's maximum, which takes privilege.
pub(crate) fn force_buffer_sizes(socket: &impl AsRawFd, bytes: c_int) -> io::Result<()> {
    for option in [libc::SO_RCVBUFFORCE, libc::SO_SNDBUFFORCE] {
        let (value, length) = (
            (&raw const bytes).cast(),
            size_of::<c_int>() as libc::socklen_t,
        );
        // SAFETY: `value` points to `length` readable bytes for the whole call.
        check(unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, value, length)
        })?;
    }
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
pub struct Timer(OwnedFd);

impl Timer {
    /// Creates a timer that is not running.
    pub fn new() -> io::Result<Self> {
        let flags = libc::TFD_NONBLOCK | libc::TFD_CLOEXEC;
        // SAFETY: the call takes no pointer.
        let fd = check(unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, flags) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Makes it expire after `delay`, in place of any earlier setting.
    pub fn start(&self, delay: Duration) -> io::Result<()> {
        // Zero would stop the timer.
        let delay = delay.clamp(
            Duration::from_nanos(1),
            Duration::from_secs(i32::MAX as u64),
        );
        // SAFETY: `itimerspec` is plain data for which all zeroes is a valid value.
        let mut setting: libc::itimerspec = unsafe { std::mem::zeroed() };
        setting.it_value.tv_sec = delay.as_secs() as _;
        setting.it_value.tv_nsec = delay.subsec_nanos() as _;
        // SAFETY: `setting` outlives the call, and the old value may be null.
        check(unsafe {
            libc::timerfd_settime(
                self.0.as_raw_fd(),
                0,
                &raw const setting,
                std::ptr::null_mut(),
            )
        })?;
        Ok(())
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
