//! What the firewall shows of packets that it does not hand over: who sent them, and DNS answers.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::{Mutex, OnceLock, PoisonError};

use smoltcp::wire::{Ipv4Packet, Ipv6Packet, UdpPacket};

/// Between one and two times this many of the latest senders are remembered.
const REMEMBERED: usize = 2048;

type Observer = Box<dyn Fn(IpAddr, &[u8]) + Send + Sync>;

/// Learns from logged packets.
#[derive(Default)]
pub struct Witness {
    /// The latest, and those before.
    senders: Mutex<[HashMap<IpAddr, [u8; 6]>; 2]>,
    observer: OnceLock<Observer>,
}

impl Witness {
    /// That of the last frame which brought a new flow from `ip`.
    pub fn hardware_address(&self, ip: IpAddr) -> Option<[u8; 6]> {
        let senders = self.senders.lock().unwrap_or_else(PoisonError::into_inner);
        senders.iter().find_map(|it| it.get(&ip).copied())
    }

    /// Has `observer` called with each DNS answer and its destination. Only the first one counts.
    pub fn observe_answers(&self, observer: impl Fn(IpAddr, &[u8]) + Send + Sync + 'static) {
        self.observer.set(Box::new(observer)).ok();
    }

    /// `packet` may end after its IP header.
    pub(super) fn note_sender(&self, packet: &[u8], hardware: [u8; 6]) {
        let source = match packet.first().map(|byte| byte >> 4) {
            Some(4) if packet.len() >= 20 => {
                IpAddr::V4(Ipv4Packet::new_unchecked(packet).src_addr())
            }
            Some(6) if packet.len() >= 40 => {
                IpAddr::V6(Ipv6Packet::new_unchecked(packet).src_addr())
            }
            _ => return,
        };
        let [latest, earlier] = &mut *self.senders.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.len() >= REMEMBERED {
            *earlier = std::mem::take(latest);
        }
        latest.insert(source, hardware);
    }

    pub(super) fn note_answer(&self, packet: &[u8]) -> Option<()> {
        let (asker, datagram) =
            match packet.first()? >> 4 {
                4 => Ipv4Packet::new_checked(packet)
                    .map(|it| (IpAddr::V4(it.dst_addr()), it.payload())),
                _ => Ipv6Packet::new_checked(packet)
                    .map(|it| (IpAddr::V6(it.dst_addr()), it.payload())),
            }
            .ok()?;
        self.observer.get()?(asker, UdpPacket::new_checked(datagram).ok()?.payload());
        Some(())
    }
}

impl fmt::Debug for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Witness").finish_non_exhaustive()
    }
}
