//! `invite` and `join`: from two fresh machines to a running tunnel, with one line between them.

mod document;
mod invitation;
mod invite;
mod join;
mod lan;
mod program;
mod service;
mod uci;

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{os::DEFAULT_CONFIG, tunnel::key::Key};
pub use invitation::Invitation;
pub use invite::Invite;
pub use join::Join;

/// Tells the user what is being done. Stdout is kept for the invitation.
macro_rules! say {
    ($($message:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stderr(), "{}", $crate::log::printable(&format!($($message)*))).ok();
    }};
}
use say;

fn folder_of(config: &Path) -> &Path {
    config.parent().unwrap_or(config)
}

/// A key's file beside a config, which is removed again unless a config comes to name it.
struct KeyFile {
    name: String,
    path: PathBuf,
    is_kept: bool,
}

impl KeyFile {
    /// Takes the first free name, since a file that is there may hold a revoked key or one in use.
    fn create(folder: &Path, stem: &str, key: &Key) -> Result<Self> {
        let mut name = format!("{stem}.key");
        for number in 2.. {
            if folder.join(&name).symlink_metadata().is_err() {
                break;
            }
            name = format!("{stem}-{number}.key");
        }
        let path = folder.join(&name);
        key.save(&path)?;
        let file = Self {
            name,
            path,
            is_kept: false,
        };
        service::hand_over(&file.path)?;
        Ok(file)
    }

    fn keep(mut self) {
        self.is_kept = true;
        say!("Wrote the key to {}.", self.path.display());
    }
}

impl Drop for KeyFile {
    fn drop(&mut self) {
        if !self.is_kept {
            std::fs::remove_file(&self.path).ok();
        }
    }
}
