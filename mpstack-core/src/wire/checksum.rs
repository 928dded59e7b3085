//! The Internet checksum over payload that lies in several slices.

use smoltcp::wire::checksum;

/// A running one's complement sum (RFC 1071).
#[derive(Default)]
pub(crate) struct PayloadSum {
    sum: u16,
    odd: bool,
}

impl PayloadSum {
    pub fn add(&mut self, bytes: &[u8]) {
        let part = checksum::data(bytes);
        // RFC 1071 2(B): a part that starts at an odd position counts with its bytes swapped.
        self.sum = checksum::combine(&[self.sum, if self.odd { part.swap_bytes() } else { part }]);
        self.odd ^= bytes.len() % 2 == 1;
    }

    pub fn finish(self) -> u16 {
        !self.sum
    }
}

/// The checksum of one data sequence mapping (RFC 8684 3.3.1).
pub(crate) fn dss_checksum<'a>(
    data_seq: u64,
    subflow_seq: u32,
    length: u16,
    payload: impl IntoIterator<Item = &'a [u8]>,
) -> u16 {
    let mut sum = PayloadSum::default();
    sum.add(&data_seq.to_be_bytes());
    sum.add(&subflow_seq.to_be_bytes());
    sum.add(&length.to_be_bytes());
    payload.into_iter().for_each(|slice| sum.add(slice));
    sum.finish()
}

#[cfg(test)]
mod tests {
    use super::dss_checksum;

    /// The values that Linux sent for "hello" and for a lone DATA_FIN.
    #[test]
    fn agrees_with_linux_however_the_payload_is_cut() {
        for cut in 0..=5 {
            let (head, tail) = b"hello".split_at(cut);
            assert_eq!(
                dss_checksum(0xbbc6_6423_b4bd_bd0b, 1, 5, [head, tail]),
                0x2a74
            );
        }
        assert_eq!(dss_checksum(0xbbc6_6423_b4bd_bd10, 0, 1, []), 0x6e46);
    }
}
