//! How many packets wait to leave by an uplink.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use netlink_packet_core::{Emitable, NLM_F_ECHO};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::tc::{TcHandle, TcHeader, TcMessage};

use super::{Netlink, attribute, word};
use crate::Lane;

const TCA_STATS_QUEUE: u16 = 3;

/// Reads the backlog of an uplink's qdisc and driver. Needs no privilege.
#[derive(Debug)]
pub struct QueueProbe {
    netlink: Netlink,
    link: u32,
    mtu: u32,
    /// Each transmit queue's count of bytes that the driver holds (byte queue limits).
    driver_queues: Vec<File>,
}

impl QueueProbe {
    /// Prepares to measure the uplink of `lane`.
    pub fn new(lane: &Lane) -> io::Result<Self> {
        Ok(Self {
            netlink: Netlink::open()?,
            link: lane.link,
            mtu: u32::from(lane.mtu).max(1),
            driver_queues: driver_queues(lane).unwrap_or_default(),
        })
    }

    /// The packets queued now. A burst that is still to be segmented counts as all its segments.
    pub fn packets(&mut self) -> io::Result<u32> {
        let mut request = TcMessage::default();
        request.header.index = self.link as i32;
        request.header.parent = TcHandle::ROOT;
        let (mut packets, mut bytes) = (0, 0);
        let read = |reply: &[u8]| (packets, bytes) = parse_backlog(reply).unwrap_or_default();
        self.netlink
            .request(Message::GetQueueDiscipline(request), NLM_F_ECHO, read)?;
        let in_driver = self.driver_queues.iter().filter_map(read_number);
        let in_driver = in_driver.fold(0, u32::saturating_add);
        Ok(packets
            .max(bytes / self.mtu)
            .saturating_add(in_driver.div_ceil(self.mtu)))
    }
}

pub(super) fn parse_backlog(reply: &[u8]) -> Option<(u32, u32)> {
    let attributes = reply.get(TcHeader::default().buffer_len()..)?;
    let queue = attribute(attribute(attributes, libc::TCA_STATS2)?, TCA_STATS_QUEUE)?;
    Some((word(queue, 0)?, word(queue, 1)?))
}

fn driver_queues(lane: &Lane) -> Option<Vec<File>> {
    let link = Path::new("/sys/class/net").join(&lane.name);
    // Sysfs shows the namespace in which it was mounted, which need not be ours.
    if read_number(&File::open(link.join("ifindex")).ok()?)? != lane.link {
        return None;
    }
    let queues = fs::read_dir(link.join("queues")).ok()?.flatten();
    Some(
        queues
            .flat_map(|q| File::open(q.path().join("byte_queue_limits/inflight")))
            .collect(),
    )
}

fn read_number(file: &File) -> Option<u32> {
    let mut text = [0; 16];
    let length = file.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..length]).ok()?.trim().parse().ok()
}
