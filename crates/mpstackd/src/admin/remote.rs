//! A command's end of the control socket.

use std::{
    io::{BufRead, BufReader, Read, Write},
    time::Duration,
};

use anyhow::{Context, Result, bail};

use super::messages::{Identity, REQUEST_TIMEOUT, Reply, Request};
use crate::os::control;

const MAX_REPLIES: u64 = 16 << 20;
/// Longer than any one step of a speed test or a reload.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// A running daemon, as a command sees it.
pub struct Daemon {
    name: String,
    pub identity: Identity,
}

impl Daemon {
    /// Those of this network namespace, clients first.
    pub fn all() -> Result<Vec<Self>> {
        let names = control::names().context("cannot look for a daemon")?;
        let identify = |name: String| match ask(&name, &Request::Identify, REQUEST_TIMEOUT)
            .ok()?
            .next()?
        {
            Ok(Reply::Identity(identity)) => Some(Self { name, identity }),
            _ => None,
        };
        let mut all: Vec<_> = names.into_iter().filter_map(identify).collect();
        all.sort_by(|a, b| a.identity.role.cmp(&b.identity.role));
        Ok(all)
    }

    pub fn ask(&self, request: &Request) -> Result<impl Iterator<Item = Result<Reply>> + use<>> {
        ask(&self.name, request, REPLY_TIMEOUT)
    }
}

fn ask(
    name: &str,
    request: &Request,
    patience: Duration,
) -> Result<impl Iterator<Item = Result<Reply>> + use<>> {
    let mut socket = control::connect(name)?;
    socket.set_read_timeout(Some(patience))?;
    writeln!(socket, "{}", serde_json::to_string(request)?)?;
    let lines = BufReader::new(socket.take(MAX_REPLIES)).lines();
    Ok(lines.map(|line| {
        match serde_json::from_str(&line.context("the daemon does not answer")?)? {
            Reply::Failed(cause) => bail!(cause),
            reply => Ok(reply),
        }
    }))
}
