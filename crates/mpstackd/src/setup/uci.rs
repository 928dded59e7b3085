//! `join` on OpenWrt, where the settings live in UCI and netifd names the networks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{DEFAULT_CONFIG, Invitation, KeyFile, folder_of, program::output_of, say};
use crate::tunnel::key::Key;

pub const INIT_SCRIPT: &str = "/etc/init.d/mpstackd";

/// The init script makes this from UCI.
const RENDERED: &str = "/var/etc/mpstackd.toml";

/// Stores an invitation, and returns the config file that results. `lans` replace the default.
pub fn join(lans: &[String], takes_host: bool, may_replace: bool) -> Result<PathBuf> {
    let invitation = Invitation::ask()?;
    let server = invitation.server.to_string();
    say!("Server: {server}");
    let servers = get("server");
    let is_known = servers.split(' ').any(|known| known == server)
        && Key::load(Path::new(&get("key_file"))).is_ok_and(|key| key == invitation.key);
    ensure!(
        is_known || servers.is_empty() || may_replace,
        "/etc/config/mpstackd has another server or key; add --replace to change them, and keep the rest"
    );

    let folder = folder_of(Path::new(DEFAULT_CONFIG));
    let key_file = (!is_known).then(|| KeyFile::create(folder, "tunnel", &invitation.key));
    let key_file = key_file.transpose()?;
    let stage = || {
        if let Some(key_file) = &key_file {
            change("set", "key_file", &key_file.path.to_string_lossy())?;
            set_list("server", std::slice::from_ref(&server))?;
        }
        if !lans.is_empty() {
            set_list("transparent", lans)?;
        }
        if takes_host {
            change("set", "transparent_host", "1")?;
        }
        output_of(INIT_SCRIPT, &["render"])
    };
    let chosen = stage().inspect_err(|_| drop(output_of("uci", &["revert", "mpstackd"])))?;
    say!("{chosen}");
    output_of("uci", &["commit", "mpstackd"])?;
    key_file.into_iter().for_each(KeyFile::keep);
    say!("Wrote the settings to /etc/config/mpstackd.");
    Ok(RENDERED.into())
}

/// Lets the service run, once the server is known to answer.
pub fn enable() -> Result<()> {
    change("set", "enabled", "1")?;
    output_of("uci", &["commit", "mpstackd"]).map(drop)
}

pub fn has_server() -> bool {
    !get("server").is_empty()
}

/// Empty if it is not set.
fn get(option: &str) -> String {
    output_of("uci", &["-q", "get", &format!("mpstackd.main.{option}")]).unwrap_or_default()
}

fn change(verb: &str, option: &str, value: &str) -> Result<()> {
    let changed = output_of("uci", &[verb, &format!("mpstackd.main.{option}={value}")]);
    changed
        .map(drop)
        .context("/etc/config/mpstackd needs its section `config client 'main'`")
}

fn set_list(option: &str, values: &[String]) -> Result<()> {
    // It fails for an option that is not set.
    output_of("uci", &["-q", "delete", &format!("mpstackd.main.{option}")]).ok();
    values
        .iter()
        .try_for_each(|value| change("add_list", option, value))
}
