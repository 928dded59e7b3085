//! What a command and a daemon say on the control socket: one line of JSON, and lines back.

use std::{io, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::Reload;
use crate::{history::scenario::Recording, os::control::WriteHalf};

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize, Serialize)]
pub enum Request {
    Identify,
    Status,
    History { from: i64, to: i64 },
    Speedtest { with_metered: bool },
    Reload,
}

#[derive(Deserialize, Serialize)]
pub enum Reply {
    Identity(Identity),
    /// As `/status` has it.
    Status(String),
    History(Vec<Recording>),
    Measuring {
        what: String,
        done: u64,
        of: u64,
    },
    Measured(Speeds),
    Reloaded(Reload),
    Failed(String),
}

/// What tells the daemons of one namespace apart.
#[derive(Deserialize, Serialize)]
pub struct Identity {
    pub role: String,
    pub config: Option<PathBuf>,
    pub listening: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Speeds {
    pub(super) paths: Vec<Speed>,
    pub(super) bond: Speed,
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Speed {
    pub(super) name: String,
    pub(super) down_mbit: f64,
    pub(super) up_mbit: f64,
    /// Why it was not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) skipped: Option<String>,
}

pub(super) async fn send(out: &mut WriteHalf<'_>, reply: &Reply) -> io::Result<()> {
    out.write_all((serde_json::to_string(reply)? + "\n").as_bytes())
        .await
}
