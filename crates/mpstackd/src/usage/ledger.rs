//! The file that keeps the counts of capped links.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{ErrorKind, Write},
    path::Path,
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tracing::error;

use super::count::PeriodUsage;
use crate::config::text;

const VERSION: u32 = 1;
const NAME: &str = "usage.json";

#[derive(Clone, Deserialize, Serialize)]
pub struct Ledger {
    version: u32,
    /// The interfaces' counters start from zero at each boot.
    boot_id: String,
    /// By the name or pattern in `--path`.
    pub links: BTreeMap<String, PeriodUsage>,
    /// The earlier counts are unknown.
    #[serde(skip)]
    pub has_lost_counts: bool,
    /// Why the file that is there must not be replaced.
    #[serde(skip)]
    obstacle: Option<String>,
}

impl Ledger {
    /// A damaged file is set aside, since a router that does not start helps nobody.
    pub fn open(folder: &Path) -> Result<Self> {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let mut ledger = Self {
            version: VERSION,
            boot_id: boot_id.unwrap_or_default().trim().into(),
            links: BTreeMap::new(),
            has_lost_counts: false,
            obstacle: None,
        };
        let path = folder.join(NAME);
        let name = path.display();
        let file = match text::read(&path) {
            Ok(file) => file,
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(ledger);
            }
            Err(error) => {
                (ledger.has_lost_counts, ledger.obstacle) =
                    (true, Some(format!("cannot read {name}: {error}")));
                return Ok(ledger);
            }
        };
        let text = text::decode(&file);
        let version = serde_json::from_str::<serde_json::Value>(&text).ok();
        if let Some(version @ 2..) = version.and_then(|file| file["version"].as_u64()) {
            bail!("{name} is in version {version}, and this mpstackd reads version {VERSION}");
        }
        match serde_json::from_str::<Self>(&text) {
            Ok(stored) => {
                ledger.links = stored.links;
                if stored.boot_id != ledger.boot_id {
                    ledger
                        .links
                        .values_mut()
                        .for_each(|count| count.counters.clear());
                }
            }
            Err(cause) => {
                let names = (1..).map(|number| folder.join(format!("{NAME}.damaged{number}")));
                let kept = names
                    .into_iter()
                    .find(|name| !name.exists())
                    .unwrap_or_default();
                match fs::rename(&path, &kept) {
                    Ok(()) => error!(
                        "{name} is damaged ({cause}), and kept as {}; caps count only what was carried since the boot",
                        kept.display()
                    ),
                    Err(error) => {
                        ledger.obstacle = Some(format!(
                            "{name} is damaged ({cause}), and cannot be moved: {error}"
                        ));
                    }
                }
                ledger.has_lost_counts = true;
            }
        }
        Ok(ledger)
    }

    /// A power cut leaves the old file or the new one.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let write = || {
            if let Some(obstacle) = &self.obstacle {
                return Err(std::io::Error::other(obstacle.clone()));
            }
            fs::create_dir_all(folder)?;
            let draft = folder.join(format!("{NAME}.new"));
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.sync_all()?;
            fs::rename(draft, folder.join(NAME))?;
            File::open(folder)?.sync_all()
        };
        write().with_context(|| {
            format!(
                "cannot keep the count of capped links in {} (--state-dir)",
                folder.display()
            )
        })
    }
}
