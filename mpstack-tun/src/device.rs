//! The TUN device, with or without offloads.
//!
//! With offloads each packet follows a virtio-net header (virtio 1.2, section 5.1.6), may hold up
//! to 64 kB of segments, and leaves its checksum to whoever needs one.

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use smoltcp::wire::UDP_HEADER_LEN;

use crate::error::Context;
use crate::privilege::has_net_admin;
use crate::{UdpBurst, sys};

const VIRTIO_HEADER: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
const CHECKSUM_VALID: u8 = 2;
const SEGMENT_TCP_IPV4: u8 = 1;
const SEGMENT_TCP_IPV6: u8 = 4;
const SEGMENT_UDP: u8 = 5;
const TCP_CHECKSUM_OFFSET: usize = 16;
const UDP_CHECKSUM_OFFSET: usize = 6;

/// Slices gathered by one write. The payload of a burst with more is copied together first.
const MAX_SLICES: usize = 80;

/// No capability that the daemon holds makes up for the node's mode, or for a cgroup's device list.
fn is_node_forbidden() -> bool {
    let opened = File::options().read(true).write(true).open("/dev/net/tun");
    opened.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// One queue of a TUN device. Reads and writes never block.
#[derive(Debug)]
pub struct Queue {
    file: File,
    offloads: bool,
    /// Linux does from 6.2.
    cuts_udp: bool,
}

/// A packet that [`Queue::receive`] read.
#[derive(Debug)]
pub struct Received {
    /// Where the IP packet lies in the buffer.
    pub packet: std::ops::Range<usize>,
    /// The kernel has checked the TCP checksum, or never computed it for a packet of its own.
    pub checksum_trusted: bool,
}

/// TCP segments that share one header, for the kernel or the network card to cut apart.
#[derive(Debug)]
pub struct Burst<'a, P> {
    /// The IP and TCP headers, with the pseudo-header's sum in place of the TCP checksum.
    pub header: &'a [u8],
    /// Where the TCP header starts.
    pub tcp_offset: usize,
    /// The payload of each segment but the last, or `None` if there is only one.
    pub segment_size: Option<usize>,
    /// An iterator over the pieces of the payload.
    pub payload: P,
}

impl Queue {
    /// The size of buffer that holds any packet.
    pub const BUFFER_SIZE: usize = VIRTIO_HEADER + 40 + u16::MAX as usize;

    /// Creates the device `name`, which lasts until its last queue is closed.
    pub(crate) fn open_all(name: &str, offloads: bool, count: usize) -> io::Result<Vec<Self>> {
        let open = |offloads| {
            (0..count)
                .map(|_| Self::open(name, offloads, count > 1))
                .collect()
        };
        let mut queues: io::Result<Vec<Self>> = open(offloads);
        if offloads && let Err(refusal) = &queues {
            let refusal = refusal.to_string();
            queues = open(false);
            if queues.is_ok() {
                tracing::warn!("TUN offloads were refused ({refusal}); running slower without");
            }
        }
        match queues {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(io::Error::new(
                error.kind(),
                "/dev/net/tun does not exist; run `modprobe tun`, pass the device to the \
                 container, or use the UDP carrier (--carrier udp)",
            )),
            Err(error) if has_net_admin() && is_node_forbidden() => Err(io::Error::other(format!(
                "this user may not open /dev/net/tun: {error}; run `chmod 666 /dev/net/tun`, which \
                 is its usual mode, or allow the device in the container or service"
            ))),
            queues => queues.doing("create a TUN device"),
        }
    }

    fn open(name: &str, offloads: bool, multi_queue: bool) -> io::Result<Self> {
        let flags = if offloads { libc::IFF_VNET_HDR } else { 0 }
            | if multi_queue {
                libc::IFF_MULTI_QUEUE
            } else {
                0
            };
        let file = match flags {
            0 => sys::into_file(tun_tap::Iface::without_packet_info(
                name,
                tun_tap::Mode::Tun,
            )?),
            _ => sys::attach_tun(name, flags)?,
        };
        if offloads {
            sys::set_tun_offloads(
                &file,
                libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6,
            )?;
        }
        sys::set_nonblocking(&file)?;
        Ok(Self {
            file,
            offloads,
            cuts_udp: offloads,
        })
    }

    /// Whether packets leave through [`send_burst`](Self::send_burst) or through
    /// [`send_packet`](Self::send_packet).
    pub fn offloads(&self) -> bool {
        self.offloads
    }

    /// Reads one packet into `buffer`, which should hold [`BUFFER_SIZE`](Self::BUFFER_SIZE) bytes.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Received> {
        let start = if self.offloads { VIRTIO_HEADER } else { 0 };
        loop {
            let end = (&self.file).read(buffer)?.clamp(start, buffer.len());
            // The kernel sends multicast of its own on every interface, such as MLD reports.
            if !is_ipv6_multicast(&buffer[start..end]) {
                let flags = if self.offloads { buffer[0] } else { 0 };
                let checksum_trusted = flags & (NEEDS_CHECKSUM | CHECKSUM_VALID) != 0;
                return Ok(Received {
                    packet: start..end,
                    checksum_trusted,
                });
            }
        }
    }

    /// Writes one finished IP packet.
    pub fn send_packet(&self, packet: &[u8]) -> io::Result<()> {
        if !self.offloads {
            return (&self.file).write(packet).map(drop);
        }
        let slices = [&[0; VIRTIO_HEADER], packet].map(IoSlice::new);
        (&self.file).write_vectored(&slices).map(drop)
    }

    /// Writes and empties the burst, in one system call where the kernel allows.
    pub fn send_udp_burst(&mut self, burst: &mut UdpBurst) -> io::Result<()> {
        let whole = burst.header().filter(|_| self.cuts_udp).map(|header| {
            let payloads = burst.packets().iter().map(|it| &it[header.len()..]);
            let (start, size) = (
                header.len() - UDP_HEADER_LEN,
                burst.packets()[0].len() - header.len(),
            );
            let virtio = virtio_header(
                SEGMENT_UDP,
                [header.len(), size, start, UDP_CHECKSUM_OFFSET],
            );
            let slices = [&virtio[..], &header].into_iter().chain(payloads);
            (&self.file).write_vectored(&Vec::from_iter(slices.map(IoSlice::new)))
        });
        let result = match whole {
            Some(Ok(_)) => Ok(()),
            Some(Err(error)) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
            refused => {
                self.cuts_udp &= refused.is_none();
                (burst.packets().iter()).try_for_each(|packet| self.send_packet(packet))
            }
        };
        burst.clear();
        result
    }

    /// Writes a burst to a device with offloads, in one system call and without copying it.
    pub fn send_burst<'a>(
        &self,
        mut burst: Burst<'a, impl Iterator<Item = &'a [u8]>>,
    ) -> io::Result<()> {
        let virtio = burst.virtio_header();
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        slices[0] = IoSlice::new(&virtio);
        slices[1] = IoSlice::new(burst.header);
        let mut used = 2;
        for piece in burst.payload.by_ref().take(MAX_SLICES - 3) {
            slices[used] = IoSlice::new(piece);
            used += 1;
        }
        let rest: Vec<u8> = burst.payload.flatten().copied().collect();
        slices[used] = IoSlice::new(&rest);
        (&self.file).write_vectored(&slices[..=used]).map(drop)
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl<P> Burst<'_, P> {
    fn virtio_header(&self) -> [u8; VIRTIO_HEADER] {
        let kind = match self.segment_size {
            None => 0,
            Some(_) if is_ipv6(self.header) => SEGMENT_TCP_IPV6,
            Some(_) => SEGMENT_TCP_IPV4,
        };
        let size = self.segment_size.unwrap_or(0);
        virtio_header(
            kind,
            [
                self.header.len(),
                size,
                self.tcp_offset,
                TCP_CHECKSUM_OFFSET,
            ],
        )
    }
}

/// `fields` are the headers' length, the segments' size, where the checksum starts, and its offset there.
fn virtio_header(kind: u8, fields: [usize; 4]) -> [u8; VIRTIO_HEADER] {
    let mut header = [NEEDS_CHECKSUM, kind, 0, 0, 0, 0, 0, 0, 0, 0];
    for (to, field) in header[2..].chunks_exact_mut(2).zip(fields) {
        to.copy_from_slice(&(field as u16).to_ne_bytes());
    }
    header
}

fn is_ipv6(packet: &[u8]) -> bool {
    packet.first().is_some_and(|byte| byte >> 4 == 6)
}

fn is_ipv6_multicast(packet: &[u8]) -> bool {
    is_ipv6(packet) && packet.get(24) == Some(&0xff)
}
