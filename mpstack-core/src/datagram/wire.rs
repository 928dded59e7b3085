//! The packet header and the frames, as `docs/datagram-wire.md` gives them.

use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use bytes::{Buf, BufMut};
use mpstack_sched::Instant;

use super::Rejection;

/// The largest datagram: any that UDP can carry, and room for an application's header.
pub const MAX_DATAGRAM: usize = 65_535 + 256;

/// The UDP carrier has version 1 after the same two letters.
const MAGIC: [u8; 3] = *b"MP\x03";
const BACKUP: u8 = 0x80;
const METERED: u8 = 0x40;
pub(super) const SLOTS: usize = 8;
pub(super) const HEADER_LEN: usize = 14;
pub(super) const TAG_LEN: usize = 16;
/// The header, the timestamp and the tag.
pub(super) const OVERHEAD: usize = HEADER_LEN + 4 + TAG_LEN;
pub(super) const MAX_ACK_RANGES: usize = 16;
/// The most that a data frame adds to its bytes.
pub(super) const MAX_DATA_HEADER: usize = 24;

const PADDING: u8 = 0;
const PING: u8 = 1;
const ACK: u8 = 2;
const CHALLENGE: u8 = 3;
const RESPONSE: u8 = 4;
const DATA: u8 = 8;
const DATA_ORDERED: u8 = 1;
const DATA_PART: u8 = 2;
const DATA_TIMED: u8 = 4;

const ACK_DELAY_MICROS: u64 = 16;
const DUE_MICROS: u32 = 64;
/// Patience is the square of its byte times this, so that it is fine at 50 ms and reaches 2.6 s.
const PATIENCE_UNIT: Duration = Duration::from_micros(40);
const MAX_U24: u64 = (1 << 24) - 1;

/// Whether a UDP payload claims to be of this protocol.
pub fn is_packet(payload: &[u8]) -> bool {
    payload.starts_with(&MAGIC)
}

/// The sender's clock in microseconds, wrapping.
pub(super) fn timestamp(time: Instant) -> u32 {
    (time.as_nanos() / 1000) as u32
}

/// A time by the receiver's clock. It wraps, so it means the nearest such time, within 2.1 s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Due(u16);

impl Due {
    pub fn at(timestamp: u32) -> Self {
        Self((timestamp / DUE_MICROS) as u16)
    }

    /// The time, if it is later than `now`.
    pub fn after(self, now: Instant) -> Option<Instant> {
        let ticks = self.0.wrapping_sub(Self::at(timestamp(now)).0) as i16;
        let (ticks, tick) = (u64::try_from(ticks).ok()?, u64::from(DUE_MICROS) * 1000);
        (ticks > 0).then(|| Instant::from_nanos((now.as_nanos() / tick + ticks) * tick))
    }
}

/// Why a link is to be spared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Cost {
    pub backup: bool,
    pub metered: bool,
}

impl Cost {
    pub fn is_free(self) -> bool {
        self == Self::default()
    }
}

/// It travels in the clear, and is authenticated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub slot: u8,
    pub cost: Cost,
    pub session: u32,
    pub number: u64,
}

impl Header {
    pub fn parse(packet: &[u8]) -> Result<Self, Rejection> {
        if packet.len() < OVERHEAD {
            return Err(Rejection::Truncated);
        }
        let mut rest = packet.strip_prefix(&MAGIC).ok_or(Rejection::Forged)?;
        let flags = rest.get_u8();
        let header = Self {
            slot: flags & !(BACKUP | METERED),
            cost: Cost {
                backup: flags & BACKUP != 0,
                metered: flags & METERED != 0,
            },
            session: rest.get_u32(),
            number: rest.get_uint(6),
        };
        (usize::from(header.slot) < SLOTS)
            .then_some(header)
            .ok_or(Rejection::Forged)
    }

    /// Begins a packet.
    pub fn write(self, now: Instant, packet: &mut Vec<u8>) {
        packet.clear();
        packet.put_slice(&MAGIC);
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        packet
            .put_u8(self.slot | flag(self.cost.backup, BACKUP) | flag(self.cost.metered, METERED));
        packet.put_u32(self.session);
        packet.put_uint(self.number, 6);
        packet.put_u32(timestamp(now));
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(
    clippy::large_enum_variant,
    reason = "frames live on the stack, one at a time"
)]
pub(super) enum Frame<'a> {
    Ping,
    Ack(Ack),
    Challenge(u64),
    Response { token: u64, address_id: u8 },
    Data(Label, &'a [u8]),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Ack {
    /// Since the highest packet that asked for an acknowledgement arrived.
    pub delay: Duration,
    /// Descending, and at least one.
    pub ranges: ArrayVec<Range<u64>, MAX_ACK_RANGES>,
}

/// Where the bytes of a data frame belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub flow: u32,
    /// The datagram's, counted over the whole session.
    pub number: u64,
    /// How many numbers earlier the datagram is that it must follow, or 0.
    pub follows: u16,
    /// How long the receiver should wait for that one.
    pub patience: Duration,
    /// The receiver hands it over no sooner.
    pub due: Option<Due>,
    pub offset: u32,
    /// The length of the whole datagram.
    pub total: u32,
}

impl Label {
    pub fn predecessor(&self) -> Option<u64> {
        (self.number.checked_sub(self.follows.into())).filter(|_| self.follows > 0)
    }
}

impl Frame<'_> {
    pub fn write(&self, packet: &mut Vec<u8>) {
        match self {
            Self::Ping => packet.put_u8(PING),
            Self::Ack(ack) => ack.write(packet),
            Self::Challenge(token) => {
                packet.put_u8(CHALLENGE);
                packet.put_u64(*token);
            }
            Self::Response { token, address_id } => {
                packet.put_u8(RESPONSE);
                packet.put_u64(*token);
                packet.put_u8(*address_id);
            }
            Self::Data(label, bytes) => {
                let (is_ordered, is_part) = (label.follows > 0, bytes.len() < label.total as usize);
                let flags = u8::from(is_ordered) * DATA_ORDERED
                    + u8::from(is_part) * DATA_PART
                    + u8::from(label.due.is_some()) * DATA_TIMED;
                packet.put_u8(DATA | flags);
                packet.put_u32(label.flow);
                packet.put_uint(label.number, 6);
                if is_ordered {
                    let patience = label.patience.div_duration_f64(PATIENCE_UNIT).sqrt();
                    packet.put_u16(label.follows);
                    packet.put_u8(patience.ceil() as u8);
                }
                if let Some(Due(ticks)) = label.due {
                    packet.put_u16(ticks);
                }
                if is_part {
                    packet.put_uint(label.offset.into(), 3);
                    packet.put_uint(label.total.into(), 3);
                }
                packet.put_u16(bytes.len() as u16);
                packet.put_slice(bytes);
            }
        }
    }
}

impl Ack {
    /// The most that it takes in a packet.
    pub fn len(&self) -> usize {
        7 + 6 * self.ranges.len()
    }

    /// Leaves out what lies further down than 24 bits can say.
    fn write(&self, packet: &mut Vec<u8>) {
        let delay = self.delay.as_micros() as u64 / ACK_DELAY_MICROS;
        let mut position = self.ranges[0].end;
        packet.put_u8(ACK);
        packet.put_u16(delay.try_into().unwrap_or(u16::MAX));
        packet.put_uint(position, 6);
        let count_at = packet.len();
        packet.put_u8(0);
        for (index, range) in self.ranges.iter().enumerate() {
            match position - range.end {
                _ if index == 0 => {}
                gap @ ..=MAX_U24 => packet.put_uint(gap, 3),
                _ => break,
            }
            let length = (range.end - range.start).min(MAX_U24);
            packet.put_uint(length, 3);
            position = range.end - length;
            packet[count_at] += 1;
        }
    }

    fn parse(bytes: &mut &[u8]) -> Option<Self> {
        let delay = Duration::from_micros(field(bytes, 2)? * ACK_DELAY_MICROS);
        let (mut position, mut ranges) = (field(bytes, 6)?, ArrayVec::new());
        for index in 0..field(bytes, 1)? {
            let gap = if index == 0 { 0 } else { field(bytes, 3)? };
            let end = position.checked_sub(gap)?;
            position = end.checked_sub(field(bytes, 3)?)?;
            ranges.try_push(position..end).ok()?;
        }
        (!ranges.is_empty()).then_some(Self { delay, ranges })
    }
}

/// Inlined, so that the length is a constant and no copy is called for.
#[inline(always)]
fn field(bytes: &mut &[u8], length: usize) -> Option<u64> {
    let field = bytes.split_off(..length)?.iter();
    Some(field.fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// The frames of a decrypted payload. One that is cut short or impossible ends them with an error.
#[derive(Clone)]
pub(super) struct FrameReader<'a>(&'a [u8]);

impl<'a> FrameReader<'a> {
    /// Also returns the packet's timestamp.
    pub fn of(mut payload: &'a [u8]) -> Result<(u32, Self), Rejection> {
        let timestamp = payload.try_get_u32().map_err(|_| Rejection::Truncated)?;
        Ok((timestamp, Self(payload)))
    }

    fn parse(&mut self, kind: u8) -> Option<Frame<'a>> {
        let bytes = &mut self.0;
        Some(match kind {
            PING => Frame::Ping,
            ACK => Frame::Ack(Ack::parse(bytes)?),
            CHALLENGE => Frame::Challenge(field(bytes, 8)?),
            RESPONSE => Frame::Response {
                token: field(bytes, 8)?,
                address_id: field(bytes, 1)? as u8,
            },
            _ if kind & !(DATA_ORDERED | DATA_PART | DATA_TIMED) == DATA => {
                self.parse_data(kind)?
            }
            _ => return None,
        })
    }

    fn parse_data(&mut self, flags: u8) -> Option<Frame<'a>> {
        let bytes = &mut self.0;
        let (flow, number) = (field(bytes, 4)? as u32, field(bytes, 6)?);
        let (follows, patience) = match flags & DATA_ORDERED {
            0 => (0, 0),
            _ => (field(bytes, 2)? as u16, field(bytes, 1)?),
        };
        let due = match flags & DATA_TIMED {
            0 => None,
            _ => Some(Due(field(bytes, 2)? as u16)),
        };
        let part = match flags & DATA_PART {
            0 => None,
            _ => Some((field(bytes, 3)?, field(bytes, 3)?)),
        };
        let length = field(bytes, 2)?;
        let (offset, total) = part.unwrap_or((0, length));
        let label = Label {
            flow,
            number,
            follows,
            patience: PATIENCE_UNIT * (patience * patience) as u32,
            due,
            offset: offset as u32,
            total: total as u32,
        };
        let data = bytes.split_off(..length as usize)?;
        (offset + length <= total && total <= MAX_DATAGRAM as u64)
            .then_some(Frame::Data(label, data))
    }
}

impl<'a> Iterator for FrameReader<'a> {
    type Item = Result<Frame<'a>, Rejection>;

    fn next(&mut self) -> Option<Self::Item> {
        let kind = *self.0.split_off_first().filter(|&&kind| kind != PADDING)?;
        let frame = self.parse(kind);
        if frame.is_none() {
            self.0 = &[];
        }
        Some(frame.ok_or(Rejection::Truncated))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These bytes are version 3 of the format, which other releases must be able to read.
    #[test]
    fn a_packet_has_the_documented_bytes() {
        let header = Header {
            slot: 1,
            cost: Cost {
                backup: true,
                metered: false,
            },
            session: 0x0a0b_0c0d,
            number: 7,
        };
        let label = Label {
            flow: 9,
            number: 300,
            follows: 2,
            patience: Duration::from_millis(100),
            due: Some(Due::at(6400)),
            offset: 5,
            total: 65_536,
        };
        let frames = [
            Frame::Ping,
            Frame::Ack(Ack {
                delay: Duration::from_micros(160),
                ranges: [8..10, 1..5].into_iter().collect(),
            }),
            Frame::Challenge(3),
            Frame::Response {
                token: 4,
                address_id: 2,
            },
            Frame::Data(label, b"hi"),
        ];
        let mut packet = Vec::new();
        header.write(Instant::from_nanos(1000), &mut packet);
        frames.iter().for_each(|frame| frame.write(&mut packet));
        let expected: [&[u8]; 6] = [
            b"MP\x03\x81\x0a\x0b\x0c\x0d\0\0\0\0\0\x07\0\0\0\x01",
            b"\x01",
            b"\x02\0\x0a\0\0\0\0\0\x0a\x02\0\0\x02\0\0\x03\0\0\x04",
            b"\x03\0\0\0\0\0\0\0\x03",
            b"\x04\0\0\0\0\0\0\0\x04\x02",
            b"\x0f\0\0\0\x09\0\0\0\0\x01\x2c\0\x02\x32\0\x64\0\0\x05\x01\0\0\0\x02hi",
        ];
        assert_eq!(packet, expected.concat());
        assert_eq!(expected[5].len(), MAX_DATA_HEADER + 2);

        assert_eq!(Header::parse(&packet), Ok(header));
        let parse = |end: usize| {
            let (_, frames) = FrameReader::of(&packet[HEADER_LEN..end])?;
            frames.collect::<Result<Vec<_>, _>>()
        };
        assert_eq!(parse(packet.len()).unwrap(), frames);
        assert_eq!(parse(packet.len() - 1), Err(Rejection::Truncated));
    }
}
