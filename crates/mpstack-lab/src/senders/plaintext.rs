//! Leaves str0m's packets unencrypted, at their usual sizes. The lab's calls carry nothing but
//! zeros, and str0m's own providers would each add a C library to the build.

use std::time::{Duration, Instant};

use str0m::crypto::{
    Aes128CmSha1_80Cipher, CryptoError, CryptoProvider, Sha1HmacProvider, Sha1Provider,
    Sha256Provider, SrtpProvider, SupportedAeadAes128Gcm, SupportedAeadAes256Gcm,
    SupportedAes128CmSha1_80,
    dtls::{
        DtlsCert, DtlsImplError, DtlsInstance, DtlsOutput, DtlsProvider, DtlsVersion,
        KeyingMaterial, ProtocolVersion, SrtpProfile,
    },
};

pub(super) const PROVIDER: CryptoProvider = CryptoProvider {
    srtp_provider: &Plaintext,
    sha1_hmac_provider: &Plaintext,
    sha1_provider: &Plaintext,
    sha256_provider: &Plaintext,
    dtls_provider: &Plaintext,
};

/// Two keys and two salts (RFC 5764 4.2).
const KEYING_BYTES: usize = 2 * (16 + 14);

#[derive(Debug)]
struct Plaintext;

impl Sha1HmacProvider for Plaintext {
    fn sha1_hmac(&self, _: &[u8], _: &[&[u8]]) -> [u8; 20] {
        [0; _]
    }
}

impl Sha1Provider for Plaintext {
    fn sha1(&self, _: &[u8]) -> [u8; 20] {
        [0; _]
    }
}

impl Sha256Provider for Plaintext {
    fn sha256(&self, _: &[u8]) -> [u8; 32] {
        [0; _]
    }
}

impl SrtpProvider for Plaintext {
    fn aes_128_cm_sha1_80(&self) -> &'static dyn SupportedAes128CmSha1_80 {
        &Self
    }

    fn aead_aes_128_gcm(&self) -> &'static dyn SupportedAeadAes128Gcm {
        unreachable!("the handshake never chooses GCM")
    }

    fn aead_aes_256_gcm(&self) -> &'static dyn SupportedAeadAes256Gcm {
        unreachable!("the handshake never chooses GCM")
    }

    fn srtp_aes_128_ecb_round(&self, _: &[u8], _: &[u8], _: &mut [u8]) {}

    fn srtp_aes_256_ecb_round(&self, _: &[u8], _: &[u8], _: &mut [u8]) {}
}

impl SupportedAes128CmSha1_80 for Plaintext {
    fn create_cipher(&self, _: [u8; 16], _: bool) -> Box<dyn Aes128CmSha1_80Cipher> {
        Box::new(Self)
    }
}

impl Aes128CmSha1_80Cipher for Plaintext {
    fn encrypt(
        &mut self,
        _: &[u8; 16],
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), CryptoError> {
        output[..input.len()].copy_from_slice(input);
        Ok(())
    }

    fn decrypt(
        &mut self,
        iv: &[u8; 16],
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), CryptoError> {
        self.encrypt(iv, input, output)
    }
}

impl DtlsProvider for Plaintext {
    fn generate_certificate(&self) -> Option<DtlsCert> {
        Some(DtlsCert {
            certificate: Vec::new(),
            private_key: Vec::new(),
        })
    }

    fn new_dtls(
        &self,
        _: &DtlsCert,
        now: Instant,
        _: DtlsVersion,
        _: Option<usize>,
    ) -> Result<Box<dyn DtlsInstance>, CryptoError> {
        Ok(Box::new(Handshake {
            now,
            is_active: false,
            outputs: 0,
        }))
    }
}

/// It succeeds without a packet.
#[derive(Debug)]
struct Handshake {
    now: Instant,
    is_active: bool,
    outputs: u64,
}

impl DtlsInstance for Handshake {
    fn set_active(&mut self, active: bool) {
        (self.is_active, self.outputs) = (active, 0);
    }

    fn is_active(&self) -> bool {
        self.is_active
    }

    fn poll_output<'a>(&mut self, _: &'a mut [u8]) -> DtlsOutput<'a> {
        self.outputs += 1;
        match self.outputs {
            1 => DtlsOutput::Connected,
            2 => DtlsOutput::KeyingMaterial(
                KeyingMaterial::new(&[0; KEYING_BYTES]),
                SrtpProfile::AES128_CM_SHA1_80,
            ),
            _ => DtlsOutput::Timeout(self.now + Duration::from_secs(3600)),
        }
    }

    fn handle_timeout(&mut self, now: Instant) -> Result<(), DtlsImplError> {
        self.now = now;
        Ok(())
    }

    fn handle_packet(&mut self, _: &[u8]) -> Result<(), DtlsImplError> {
        Ok(())
    }

    fn send_application_data(&mut self, data: &[u8]) -> Result<usize, DtlsImplError> {
        Ok(data.len())
    }

    fn protocol_version(&self) -> Option<ProtocolVersion> {
        None
    }

    fn close(&mut self) -> Result<(), DtlsImplError> {
        Ok(())
    }
}
