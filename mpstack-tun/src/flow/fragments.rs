//! Putting captured IP packets back together.
//!
//! Conntrack has reassembled each datagram already, and the kernel cuts it up again on the way
//! out. So its pieces come at once and in order, and only those of other CPUs come between them.

use std::collections::VecDeque;

use super::piece::{Key, Piece};
use super::{Captured, packet};

const MAX_UNFINISHED: usize = 32;

/// Turns packets into datagrams.
#[derive(Debug, Default)]
pub struct Reassembly(VecDeque<(Key, Vec<u8>)>);

impl Reassembly {
    /// Calls `deliver` if `packet` completes a UDP datagram or an echo request. With `is_trusted`
    /// its checksum was checked already, or never computed.
    pub fn read(&mut self, packet: &[u8], is_trusted: bool, deliver: impl FnOnce(Captured<'_>)) {
        let Some(piece) = Piece::of(packet) else {
            return;
        };
        let key = piece.key;
        let finish = |whole: &[u8]| {
            if let Some(datagram) = packet::read(key, whole, is_trusted) {
                deliver(Captured {
                    hop_limit: piece.hop_limit,
                    dont_fragment: piece.is_whole() && !piece.may_fragment,
                    ..datagram
                });
            }
        };
        if piece.is_whole() {
            return finish(piece.bytes);
        }
        let earlier = self.0.iter().position(|(other, _)| *other == key);
        let (_, mut whole) = earlier
            .and_then(|index| self.0.remove(index))
            .unwrap_or((key, Vec::new()));
        if piece.offset != whole.len() {
            return;
        }
        whole.extend_from_slice(piece.bytes);
        if piece.is_last {
            return finish(&whole);
        }
        self.0.truncate(MAX_UNFINISHED - 1);
        self.0.push_front((key, whole));
    }
}
