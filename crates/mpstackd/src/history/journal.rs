//! The history's file: a line of JSON for each entry. To spare flash it is only appended to, until it has
//! doubled and is written anew.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Outage, Sample};
use crate::{config::text, devices::Stored};

const VERSION: u32 = 1;
const NAME: &str = "history.jsonl";
/// Twice what the most links, outages and devices take, and more.
const MAX_SIZE: u64 = 16 << 20;
/// A smaller file is not worth writing anew.
const MIN_REWRITE: u64 = 256 << 10;

#[derive(Deserialize, Serialize)]
struct Head {
    version: u32,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Samples { link: String, samples: Vec<Sample> },
    Outage(Outage),
    Device(Stored),
}

pub struct Journal {
    path: PathBuf,
    /// Keeps a second daemon from mixing its links in.
    _lock: File,
    size: u64,
    /// Its size when it was last written anew. `None` if it cannot be appended to.
    whole_size: Option<u64>,
}

/// The entries, and how many lines were damaged. A power cut may leave the last one so.
pub fn parse(bytes: &[u8]) -> Result<(Vec<Entry>, usize)> {
    let text = text::decode(bytes);
    let mut lines = text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .peekable();
    let head = lines
        .peek()
        .and_then(|line| serde_json::from_str(line).ok());
    match head {
        Some(Head { version: VERSION }) => drop(lines.next()),
        Some(Head { version }) => {
            bail!("it is in version {version}, and this mpstackd reads version {VERSION}")
        }
        None => {}
    }
    let entries = Vec::from_iter(lines.map(|line| serde_json::from_str(line).ok()));
    let damaged = entries.iter().filter(|entry| entry.is_none()).count();
    Ok((entries.into_iter().flatten().collect(), damaged))
}

impl Journal {
    /// After an error the file is as it was.
    pub fn open(folder: &Path) -> Result<(Self, Vec<Entry>)> {
        let path = folder.join(NAME);
        let open = || {
            fs::create_dir_all(folder)?;
            let lock = match cfg!(windows) {
                // There a folder does not open as a file.
                true => private().write(true).open(path.with_extension("lock"))?,
                false => File::open(folder)?,
            };
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => bail!("another daemon keeps its own there"),
                locked => locked?,
            }
            let (file, mut bytes) = (private().read(true).append(true).open(&path)?, Vec::new());
            file.take(MAX_SIZE + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_SIZE {
                bail!("it is larger than 16 MiB");
            }
            let (entries, damaged) = parse(&bytes)?;
            if damaged > 1 {
                let kept = path.with_extension("damaged");
                fs::copy(&path, &kept)?;
                warn!(
                    "{damaged} lines of {} are damaged; it is kept as {}",
                    path.display(),
                    kept.display()
                );
            }
            let is_sound =
                damaged == 0 && bytes.starts_with(b"{\"version") && bytes.ends_with(b"\n");
            let (size, whole) = (bytes.len() as u64, is_sound.then_some(0));
            Ok((
                Self {
                    path: path.clone(),
                    _lock: lock,
                    size,
                    whole_size: whole,
                },
                entries,
            ))
        };
        open().with_context(|| format!("cannot keep the history in {}", path.display()))
    }

    /// Whether the next write needs all entries, and not just the new ones.
    pub fn wants_all(&self) -> bool {
        self.whole_size
            .is_none_or(|whole| self.size > MIN_REWRITE.max(2 * whole))
    }

    /// Blocks. A power cut loses this write at most.
    pub fn write(&mut self, entries: &[Entry]) -> Result<()> {
        let is_whole = self.wants_all();
        let mut bytes = Vec::new();
        if is_whole {
            append_line(&mut bytes, &Head { version: VERSION })?;
        }
        entries
            .iter()
            .try_for_each(|entry| append_line(&mut bytes, entry))?;
        let (length, draft) = (bytes.len() as u64, self.path.with_extension("new"));
        let write = || {
            let mut file = match is_whole {
                true => private().write(true).truncate(true).open(&draft)?,
                false => private().append(true).open(&self.path)?,
            };
            file.write_all(&bytes)?;
            file.sync_data()?;
            if is_whole {
                fs::rename(&draft, &self.path)
            } else {
                Ok(())
            }
        };
        let written = write();
        (self.size, self.whole_size) = match (&written, is_whole) {
            (Err(_), _) => (self.size, None),
            (Ok(()), true) => (length, Some(length)),
            (Ok(()), false) => (self.size + length, self.whole_size),
        };
        written.with_context(|| format!("cannot keep the history in {}", self.path.display()))
    }
}

/// It names the household's devices.
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.create(true);
    options
}

fn append_line(bytes: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *bytes, value)?;
    bytes.write_all(b"\n")
}
