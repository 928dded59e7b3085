//! Middleboxes of the kinds in RFC 8684 section 6.

use mpstack_sim::{Middlebox, Segment, Side, Wire};

const OPTION_SACK: u8 = 5;

/// Removes MPTCP's options from the segments that `applies` picks.
pub fn strip(mut applies: impl FnMut(&Segment, Side) -> bool) -> impl Middlebox {
    move |mut segment: Segment, wire: &mut Wire| {
        if applies(&segment, wire.towards()) {
            segment.strip_mptcp();
        }
        wire.forward(segment);
    }
}

/// Keeps the two ends from agreeing on a TCP option, such as SACK or timestamps.
pub fn strip_from_syns(kind: u8) -> impl Middlebox {
    move |mut segment: Segment, wire: &mut Wire| {
        if segment.has(Segment::SYN) {
            segment.options.retain(|option| option[0] != kind);
        }
        wire.forward(segment);
    }
}

/// Drops the segments that `applies` picks.
pub fn drop_if(mut applies: impl FnMut(&Segment, Side) -> bool) -> impl Middlebox {
    move |segment: Segment, wire: &mut Wire| {
        if !applies(&segment, wire.towards()) {
            wire.forward(segment);
        }
    }
}

/// Cuts data into pieces of `size`. Segmentation offload copies the options to each piece; other
/// boxes leave MPTCP's on the first only.
pub fn split(size: usize, copy_options: bool) -> impl Middlebox {
    move |mut segment: Segment, wire: &mut Wire| {
        while segment.payload.len() > size {
            let rest = segment.payload.split_off(size);
            let mut piece = segment.clone();
            piece.flags &= !Segment::FIN;
            wire.forward(piece);
            segment.payload = rest;
            segment.seq = segment.seq.wrapping_add(size as u32);
            if !copy_options {
                segment.strip_mptcp();
            }
        }
        wire.forward(segment);
    }
}

/// Joins pairs of consecutive data segments. The second one's options are lost.
#[derive(Default)]
pub struct Merge {
    held: Option<Segment>,
}

impl Middlebox for Merge {
    fn handle(&mut self, segment: Segment, wire: &mut Wire) {
        let is_data = !segment.payload.is_empty() && !segment.has(Segment::FIN);
        let continues = |held: &mut Segment| {
            let next = held.seq.wrapping_add(held.payload.len() as u32);
            is_data
                && held.source == segment.source
                && held.destination == segment.destination
                && next == segment.seq
        };
        if let Some(mut held) = self.held.take_if(continues) {
            held.payload.extend(segment.payload);
            return wire.forward(held);
        }
        self.flush(wire);
        match is_data {
            true => self.held = Some(segment),
            false => wire.forward(segment),
        }
    }

    fn flush(&mut self, wire: &mut Wire) {
        if let Some(held) = self.held.take() {
            wire.forward(held);
        }
    }
}

/// Adds `shift` to both sides' sequence numbers, as firewalls that randomise them do.
pub fn renumber(shift: u32) -> impl Middlebox {
    move |mut segment: Segment, wire: &mut Wire| {
        segment.seq = segment.seq.wrapping_add(shift);
        if segment.has(Segment::ACK) {
            segment.ack = segment.ack.wrapping_sub(shift);
        }
        for option in segment
            .options
            .iter_mut()
            .filter(|option| option[0] == OPTION_SACK)
        {
            for edge in option[2..].as_chunks_mut().0 {
                *edge = u32::from_be_bytes(*edge).wrapping_sub(shift).to_be_bytes();
            }
        }
        wire.forward(segment);
    }
}

/// Changes a byte in data segments, always upwards: in a 16-bit sum, opposite changes would cancel.
pub fn rewrite_payload() -> impl Middlebox {
    |mut segment: Segment, wire: &mut Wire| {
        if let Some(byte) = segment.payload.last_mut() {
            *byte |= 0x7f;
        }
        wire.forward(segment);
    }
}

/// Answers every SYN with a reset, as some firewalls and captive portals do.
pub fn reset_syns() -> impl Middlebox {
    |segment: Segment, wire: &mut Wire| {
        if !segment.has(Segment::SYN) {
            return wire.forward(segment);
        }
        let flags = Segment::RST | Segment::ACK;
        let mut reset = Segment::new(segment.destination, segment.source, flags);
        reset.ack = segment.seq.wrapping_add(1);
        wire.reply(reset);
    }
}
