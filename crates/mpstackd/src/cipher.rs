//! The two ciphers of the tunnel's channels, which its datagram sessions use too.

use mpstack::datagram::{self, PacketKey};
use ring::aead::{AES_256_GCM, Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

/// The client chooses; a server takes either.
#[derive(Clone, Copy)]
pub enum Cipher {
    /// AES-256-GCM.
    Aes = 1,
    /// ChaCha20-Poly1305.
    ChaCha = 2,
}

impl Cipher {
    /// AES where the processor has instructions for it, which small routers do not.
    pub fn fastest() -> Self {
        let has_aes = cfg_select! {
            any(target_arch = "x86", target_arch = "x86_64") => { is_x86_feature_detected!("aes") }
            target_arch = "aarch64" => { std::arch::is_aarch64_feature_detected!("aes") }
            _ => { false }
        };
        if has_aes { Self::Aes } else { Self::ChaCha }
    }
}

/// On ring, which is several times faster than the crate's default in pure Rust.
impl datagram::Cipher for Cipher {
    fn key(&self, key: &[u8; 32]) -> Box<dyn PacketKey> {
        let algorithm = match self {
            Self::Aes => &AES_256_GCM,
            Self::ChaCha => &CHACHA20_POLY1305,
        };
        let key = UnboundKey::new(algorithm, key).expect("their keys have 32 bytes");
        Box::new(AeadKey(LessSafeKey::new(key)))
    }
}

struct AeadKey(LessSafeKey);

impl PacketKey for AeadKey {
    fn seal(&self, nonce: [u8; 12], header: &[u8], payload: &mut [u8]) -> [u8; 16] {
        let nonce = Nonce::assume_unique_for_key(nonce);
        let tag = self
            .0
            .seal_in_place_separate_tag(nonce, Aad::from(header), payload);
        let tag = tag.expect("a packet is far below the cipher's limit");
        tag.as_ref().try_into().expect("its tags have 16 bytes")
    }

    fn open(&self, nonce: [u8; 12], header: &[u8], payload: &mut [u8], tag: [u8; 16]) -> bool {
        let (nonce, header) = (Nonce::assume_unique_for_key(nonce), Aad::from(header));
        let opened = self
            .0
            .open_in_place_separate_tag(nonce, header, tag.into(), payload, 0..);
        opened.is_ok()
    }
}
