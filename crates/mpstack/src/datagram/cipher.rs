//! The default cipher, which needs no C compiler.

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit};
use mpstack_core::datagram::{Cipher, PacketKey};

/// ChaCha20-Poly1305 (RFC 8439).
pub(super) struct ChaCha;

struct Key(ChaCha20Poly1305);

impl Cipher for ChaCha {
    fn key(&self, key: &[u8; 32]) -> Box<dyn PacketKey> {
        Box::new(Key(ChaCha20Poly1305::new(key.into())))
    }
}

impl PacketKey for Key {
    fn seal(&self, nonce: [u8; 12], header: &[u8], payload: &mut [u8]) -> [u8; 16] {
        let tag = (self.0).encrypt_inout_detached(&nonce.into(), header, payload.into());
        tag.expect("a packet is far below the cipher's limit")
            .into()
    }

    fn open(&self, nonce: [u8; 12], header: &[u8], payload: &mut [u8], tag: [u8; 16]) -> bool {
        (self
            .0
            .decrypt_inout_detached(&nonce.into(), header, payload.into(), &tag.into()))
        .is_ok()
    }
}
