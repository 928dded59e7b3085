//! The socket by which `status`, `speedtest` and `reload` reach a daemon: one line of JSON, and lines back.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt},
    sync::{Mutex, mpsc, oneshot},
    time::timeout,
};

use super::{
    Reload, Source,
    speedtest::{self, Speeds},
};
use crate::{
    fair::{Owner, Quota},
    history::scenario::Recording,
    net::retry_accept,
    os::control::{self, Listener, Stream, WriteHalf},
};

const MAX_ASKERS: usize = 64;
const MAX_REQUEST: u64 = 256;
const MAX_REPLIES: u64 = 16 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than any one step of a speed test or a reload.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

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

/// Asks the daemon to reload, and gets the outcome.
pub type Reloader = mpsc::Sender<oneshot::Sender<Reload>>;

struct Control {
    source: Arc<Source>,
    reloader: Reloader,
    /// Two speed tests would compete for the links.
    measuring: Mutex<()>,
}

pub async fn serve(listener: Listener, source: Arc<Source>, reloader: Reloader) {
    let (places, measuring) = (Quota::new(MAX_ASKERS), Mutex::new(()));
    let control = Arc::new(Control {
        source,
        reloader,
        measuring,
    });
    loop {
        let (socket, user) = retry_accept(|| listener.accept()).await;
        let (place, control) = (places.displace(Owner::client(user, ())), control.clone());
        tokio::spawn(async move { place.hold(control.attend(socket, user)).await });
    }
}

impl Control {
    async fn attend(&self, mut socket: Stream, user: u32) -> io::Result<()> {
        let (asker, mut out) = socket.split();
        let (mut asker, mut line) = (
            tokio::io::BufReader::new(asker.take(MAX_REQUEST)),
            String::new(),
        );
        timeout(REQUEST_TIMEOUT, asker.read_line(&mut line)).await??;
        let is_trusted = control::is_trusted(user);
        let refuse =
            |what| Reply::Failed(format!("only root and the daemon's own user may {what}"));
        let reply = match serde_json::from_str(&line)? {
            Request::Identify => Reply::Identity(Identity {
                role: self.source.role().to_string(),
                config: self.source.config.clone(),
                listening: self.source.listening(),
            }),
            Request::Status => Reply::Status(self.source.status().to_json()),
            Request::History { from, to } => Reply::History(self.source.recordings(from, to)),
            Request::Reload if !is_trusted => refuse("reload it"),
            Request::Reload => {
                let (reply, outcome) = oneshot::channel();
                self.reloader.send(reply).await.ok();
                outcome.await.map_or(
                    Reply::Failed("the daemon is stopping".into()),
                    Reply::Reloaded,
                )
            }
            Request::Speedtest { with_metered: true } if !is_trusted => {
                refuse("spend a metered link's data")
            }
            Request::Speedtest { with_metered } => {
                let measure = async {
                    let _turn = self.measuring.lock().await;
                    speedtest::measure_all(&self.source, with_metered, &mut out).await
                };
                tokio::select! {
                    outcome = measure => outcome.map_or_else(|cause| Reply::Failed(format!("{cause:#}")), Reply::Measured),
                    _ = asker.read_u8() => return Ok(()),
                }
            }
        };
        send(&mut out, &reply).await
    }
}

pub(super) async fn send(out: &mut WriteHalf<'_>, reply: &Reply) -> io::Result<()> {
    out.write_all((serde_json::to_string(reply)? + "\n").as_bytes())
        .await
}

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
