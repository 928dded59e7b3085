//! The sessions' cipher on ring, which the tunnel has anyway and which is several times faster.

use std::sync::Arc;

use mpstack::{
    Options,
    datagram::{Cipher, PacketKey, SessionOptions},
};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

/// `duplicates` is the user's limit on copies, in percent.
pub fn session_options(options: &Options, duplicates: Option<u8>) -> SessionOptions {
    let options = SessionOptions::new(options).cipher(Arc::new(ChaCha));
    match duplicates {
        Some(percent) => options.duplicates(f64::from(percent) / 100.0),
        None => options,
    }
}

struct ChaCha;

struct Key(LessSafeKey);

impl Cipher for ChaCha {
    fn key(&self, key: &[u8; 32]) -> Box<dyn PacketKey> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, key).expect("its keys have 32 bytes");
        Box::new(Key(LessSafeKey::new(key)))
    }
}

impl PacketKey for Key {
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
