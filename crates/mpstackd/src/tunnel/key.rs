//! The secret that both ends share, and its file.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail};

use sha2::{Digest, Sha256};

use crate::config::text;

const LABEL: &str = "mpstack-key-v";
const VERSION: &str = "1";

/// Names a key in public, so that a server with many need not try each.
pub(crate) type KeyId = [u8; 8];

/// 256 random bits. It is neither `Debug` nor `Display`, so that it cannot reach a log.
#[derive(Clone, PartialEq)]
pub struct Key(pub(super) [u8; 32]);

impl Key {
    /// Reads the contents of a key file. No error quotes them.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let text = text::decode(file).to_ascii_lowercase();
        let lines = text
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'));
        let mut words = lines.flat_map(str::split_whitespace);
        match words.next().and_then(|word| word.strip_prefix(LABEL)) {
            Some(VERSION) => {}
            Some(other) if other.parse::<u16>().is_ok() => {
                bail!("its format is version {other}, and this mpstackd reads version {VERSION}")
            }
            _ => bail!(
                "it does not start with \"{LABEL}{VERSION}\"; make one with `mpstackd keygen`"
            ),
        }
        Self::from_digits(&String::from_iter(words))
            .context("the key is not 64 hexadecimal digits; copy the file again")
    }

    pub(crate) fn random() -> Result<Self> {
        let mut key = [0; 32];
        getrandom::fill(&mut key).context("no source of randomness")?;
        Ok(Self(key))
    }

    pub(crate) fn from_digits(text: &str) -> Option<Self> {
        let digits: Option<Vec<u32>> = text.chars().map(|c| c.to_digit(16)).collect();
        let digits = digits.filter(|digits| digits.len() == 64)?;
        Some(Self(std::array::from_fn(|at| {
            (digits[2 * at] << 4 | digits[2 * at + 1]) as u8
        })))
    }

    pub(crate) fn digits(&self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub(crate) fn id(&self) -> KeyId {
        let digest = Sha256::new_with_prefix("mpstack key id")
            .chain_update(self.0)
            .finalize();
        std::array::from_fn(|at| digest[at])
    }

    pub(crate) fn load(path: &Path) -> Result<Self> {
        let name = path.display();
        let file = text::read(path).with_context(|| match path.try_exists() {
            Ok(false) => format!(
                "no key file {name} (make one with `mpstackd keygen`, or copy the other end's)"
            ),
            _ => format!("cannot read the key file {name}"),
        })?;
        Self::parse(&file).with_context(|| format!("{name} is not a usable key file"))
    }

    /// Writes it to a file that only its owner can read, and that did not exist.
    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        let digits = self.digits();
        let name = path.display();
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let opened = options.write(true).create_new(true).open(path);
        let mut file = opened.map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                anyhow!("{name} exists; remove it first to replace the key")
            }
            _ => anyhow!("cannot create {name}: {error}"),
        })?;
        let written = writeln!(file, "{LABEL}{VERSION} {digits}").and_then(|()| file.sync_all());
        if written.is_err() {
            fs::remove_file(path).ok();
        }
        written.with_context(|| format!("cannot write {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Key;

    #[test]
    fn a_key_survives_editors_and_mail() {
        let half = "a1".repeat(16);
        for file in [
            format!("mpstack-key-v1 {half}{half}"),
            format!(
                "\u{feff}# home\r\n  MPSTACK-KEY-V1\r\n{}\r\n{half} \r\n\r\n",
                half.to_uppercase()
            ),
        ] {
            assert_eq!(Key::parse(file.as_bytes()).unwrap().0, [0xa1; 32]);
        }
    }

    #[test]
    fn a_damaged_key_is_refused_without_being_quoted() {
        let digits = "a1".repeat(32);
        for (file, cause) in [
            (String::new(), "does not start with"),
            (digits.clone(), "does not start with"),
            (format!("mpstack-key-v1{digits}"), "does not start with"),
            (format!("mpstack-key-v2 {digits}"), "version 2"),
            (format!("mpstack-key-v1 {}", &digits[1..]), "64 hexadecimal"),
            (format!("mpstack-key-v1 {digits}0"), "64 hexadecimal"),
            (
                format!("mpstack-key-v1 g{}", &digits[1..]),
                "64 hexadecimal",
            ),
        ] {
            let error = Key::parse(file.as_bytes()).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("a1a1"), "{error}");
        }
    }
}
