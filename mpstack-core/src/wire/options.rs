//! The option space of a TCP header.

use arrayvec::ArrayVec;

use super::mptcp::{self, Capable, Dss, Join, Malformed, MptcpOption};

const MAX_LEN: usize = 40;
const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const MSS: u8 = 2;
const WINDOW_SCALE: u8 = 3;
const SACK_PERMITTED: u8 = 4;
const SACK: u8 = 5;
const TIMESTAMP: u8 = 8;

/// RFC 7323 3.2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timestamp {
    pub value: u32,
    pub echo: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Options {
    pub mss: Option<u16>,
    pub window_scale: Option<u8>,
    pub sack_permitted: bool,
    pub timestamp: Option<Timestamp>,
    pub sack: ArrayVec<(u32, u32), 4>,
    /// No sender needs more: a DSS, and a signal or two beside it.
    pub mptcp: ArrayVec<MptcpOption, 3>,
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

impl Options {
    pub fn read(&mut self, mut bytes: &[u8]) -> Result<(), Malformed> {
        while let Some((&kind, rest)) = bytes.split_first() {
            match kind {
                END => break,
                NO_OPERATION => bytes = rest,
                _ => {
                    let length = usize::from(*rest.first().ok_or(Malformed)?);
                    self.read_one(kind, bytes.get(2..length).ok_or(Malformed)?)?;
                    bytes = &bytes[length..];
                }
            }
        }
        Ok(())
    }

    fn read_one(&mut self, kind: u8, body: &[u8]) -> Result<(), Malformed> {
        match (kind, body.len()) {
            (MSS, 2) => self.mss = Some(u16::from_be_bytes([body[0], body[1]])),
            (WINDOW_SCALE, 1) => self.window_scale = Some(body[0]),
            (SACK_PERMITTED, 0) => self.sack_permitted = true,
            (TIMESTAMP, 8) => {
                self.timestamp = Some(Timestamp {
                    value: word(body),
                    echo: word(&body[4..]),
                })
            }
            (SACK, 8 | 16 | 24 | 32) => {
                self.sack = body
                    .chunks_exact(8)
                    .map(|block| (word(block), word(&block[4..])))
                    .collect();
            }
            (MSS | WINDOW_SCALE | SACK_PERMITTED | TIMESTAMP | SACK, _) => return Err(Malformed),
            (mptcp::KIND, _) => {
                if let Some(option) = MptcpOption::parse(body)? {
                    self.mptcp.try_push(option).map_err(|_| Malformed)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Packs the options without padding between them, which leaves 8 more bytes of each segment
    /// for payload than aligning each would. SACK blocks get whatever room is left.
    pub fn write(&self) -> ArrayVec<u8, MAX_LEN> {
        let mut out = ArrayVec::new();
        fn put(out: &mut ArrayVec<u8, MAX_LEN>, kind: u8, body: &[u8]) {
            out.push(kind);
            out.push(body.len() as u8 + 2);
            out.try_extend_from_slice(body)
                .expect("we only combine options that fit");
        }
        if let Some(mss) = self.mss {
            put(&mut out, MSS, &mss.to_be_bytes());
        }
        if self.sack_permitted {
            put(&mut out, SACK_PERMITTED, &[]);
        }
        if let Some(Timestamp { value, echo }) = self.timestamp {
            put(
                &mut out,
                TIMESTAMP,
                &(u64::from(value) << 32 | u64::from(echo)).to_be_bytes(),
            );
        }
        if let Some(shift) = self.window_scale {
            put(&mut out, WINDOW_SCALE, &[shift]);
        }
        for option in &self.mptcp {
            put(&mut out, mptcp::KIND, &option.body());
        }
        let blocks = self
            .sack
            .len()
            .min(out.remaining_capacity().saturating_sub(2) / 8);
        if blocks > 0 {
            let edges = self.sack[..blocks]
                .iter()
                .flat_map(|&(start, end)| [start, end]);
            put(
                &mut out,
                SACK,
                &edges
                    .flat_map(u32::to_be_bytes)
                    .collect::<ArrayVec<u8, 32>>(),
            );
        }
        while out.len() % 4 != 0 {
            out.push(NO_OPERATION);
        }
        out
    }

    pub fn capable(&self) -> Option<Capable> {
        self.mptcp.iter().find_map(|option| match option {
            MptcpOption::Capable(capable) => Some(*capable),
            _ => None,
        })
    }

    pub fn join(&self) -> Option<Join> {
        self.mptcp.iter().find_map(|option| match option {
            MptcpOption::Join(join) => Some(*join),
            _ => None,
        })
    }

    pub fn dss(&self) -> Option<&Dss> {
        self.mptcp.iter().find_map(|option| match option {
            MptcpOption::Dss(dss) => Some(dss),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::mptcp::DataSeq;
    use super::*;

    fn read(bytes: &[u8]) -> Result<Options, Malformed> {
        let mut options = Options::default();
        options.read(bytes).map(|()| options)
    }

    #[test]
    fn impossible_lengths_are_malformed() {
        for bytes in [
            &[MSS][..],
            &[MSS, 0],
            &[99, 1],
            &[MSS, 3, 0],
            &[MSS, 4, 5],
            &[SACK, 6, 0, 0, 0, 0],
        ] {
            assert_eq!(read(bytes), Err(Malformed), "{bytes:?}");
        }
    }

    #[test]
    fn unknown_options_are_skipped() {
        assert_eq!(
            read(&[99, 3, 0, NO_OPERATION, MSS, 4, 5, 180, END, 77])
                .unwrap()
                .mss,
            Some(1460)
        );
    }

    #[test]
    fn sack_blocks_take_the_room_that_is_left() {
        let mut options = Options {
            timestamp: Some(Timestamp { value: 1, echo: 2 }),
            ..Options::default()
        };
        options.sack.extend([(1, 2), (3, 4), (5, 6), (7, 8)]);
        assert_eq!(read(&options.write()).unwrap().sack.len(), 3);
        options.mptcp.push(MptcpOption::Dss(Dss {
            data_ack: Some(DataSeq::Short(9)),
            mapping: None,
        }));
        assert_eq!(
            read(&options.write()).unwrap().sack.as_slice(),
            [(1, 2), (3, 4)]
        );
    }
}
