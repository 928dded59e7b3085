//! An endless pseudo-random stream that a receiver can check at memory speed.

use std::io;
use std::sync::LazyLock;

use rand::{RngCore, SeedableRng};

/// A prime, so that bytes misplaced by a segment, a buffer or a wrapped counter do not match.
const PERIOD: usize = 262_139;

static TWO_PERIODS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    rand_chacha::ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut period);
    period.repeat(2)
});

/// The pattern from `offset` on: `limit` bytes of it, or about 256 kB if that is less.
pub fn pattern(offset: u64, limit: u64) -> &'static [u8] {
    let start = (offset % PERIOD as u64) as usize;
    &TWO_PERIODS[start..][..limit.min(PERIOD as u64) as usize]
}

/// Fails, naming the first wrong byte, unless `bytes` are the pattern from `offset` on.
pub fn check_pattern(mut offset: u64, bytes: &[u8]) -> io::Result<()> {
    for chunk in bytes.chunks(PERIOD) {
        let expected = pattern(offset, chunk.len() as u64);
        if chunk != expected {
            let right = chunk
                .iter()
                .zip(expected)
                .take_while(|(a, b)| a == b)
                .count();
            let message = format!("wrong byte at offset {}", offset + right as u64);
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        offset += chunk.len() as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_or_misplaced_byte_is_found() {
        let mut bytes = pattern(262_000, 1_000).to_vec();
        assert!(check_pattern(262_000, &bytes).is_ok());
        assert!(check_pattern(262_000 + (1 << 32), &bytes).is_err());
        bytes[500] ^= 1;
        let error = check_pattern(262_000, &bytes).unwrap_err();
        assert_eq!(error.to_string(), "wrong byte at offset 262500");
    }
}
