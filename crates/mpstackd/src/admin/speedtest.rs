//! `mpstackd speedtest`: a running client measures each link, and then all together.
//!
//! It is asked over a Unix socket, which no web page or user of the proxies can reach. The socket has
//! an abstract name, so it needs no folder, and belongs to the same network namespace as the admin port.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::SocketAddr,
    os::{linux::net::SocketAddrExt, unix::net as unix},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream, unix::WriteHalf},
    time::timeout,
};

use super::{Source, table};
use crate::{log::printable, net::retry_accept};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize, Serialize)]
struct Speeds {
    paths: Vec<Speed>,
    bond: Speed,
}

#[derive(Default, Deserialize, Serialize)]
struct Speed {
    name: String,
    down_mbit: f64,
    up_mbit: f64,
    /// Why it was not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<String>,
}

/// From the daemon, one line each. The request is one byte: 1 to include metered links.
#[derive(Deserialize, Serialize)]
enum Reply {
    Measuring { what: String, done: u64, of: u64 },
    Done(Speeds),
    Failed(String),
}

fn socket_name(admin: SocketAddr) -> io::Result<unix::SocketAddr> {
    unix::SocketAddr::from_abstract_name(format!("mpstackd-{}", admin.port()))
}

pub fn listen(admin: SocketAddr) -> io::Result<UnixListener> {
    let listener = unix::UnixListener::bind_addr(&socket_name(admin)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Runs one test at a time, as two would compete for the links.
pub async fn serve(listener: UnixListener, source: Arc<Source>) {
    loop {
        let (socket, _) = retry_accept(|| listener.accept()).await;
        attend(socket, &source).await.ok();
    }
}

async fn attend(mut socket: UnixStream, source: &Source) -> io::Result<()> {
    let user = socket.peer_cred()?.uid();
    let (mut asker, mut out) = socket.split();
    let with_metered = timeout(REQUEST_TIMEOUT, asker.read_u8()).await?? == 1;
    if with_metered && ![0, geteuid().as_raw()].contains(&user) {
        let cause = "only root and the daemon's own user may spend a metered link's data";
        return send(&mut out, &Reply::Failed(cause.into())).await;
    }
    let outcome = tokio::select! {
        outcome = measure_all(source, with_metered, &mut out) => outcome,
        _ = asker.read_u8() => return Ok(()),
    };
    let failed = |cause| Reply::Failed(format!("{cause:#}"));
    send(&mut out, &outcome.map_or_else(failed, Reply::Done)).await
}

async fn send(out: &mut WriteHalf<'_>, reply: &Reply) -> io::Result<()> {
    out.write_all((serde_json::to_string(reply)? + "\n").as_bytes())
        .await
}

async fn measure_all(
    source: &Source,
    with_metered: bool,
    out: &mut WriteHalf<'_>,
) -> Result<Speeds> {
    let tunnel = source
        .tunnel
        .as_ref()
        .context("only a client with --server can measure its links")?;
    tunnel.can_measure()?;
    let (paths, mut speeds) = (source.paths(), Speeds::default());
    speeds.bond.name = "bond".into();
    for path in &paths {
        let spared = path.works() && path.metered && !with_metered;
        if spared && !path.backup {
            speeds.bond.skipped = Some("it includes a metered link; add --metered".into());
        }
        let why_not = match spared {
            true => Some("metered; add --metered".into()),
            false => path.reason.clone().filter(|_| !path.works()),
        };
        speeds.paths.push(Speed {
            name: path.name.clone(),
            skipped: why_not,
            ..Speed::default()
        });
    }

    let links = speeds.paths.iter_mut().map(|speed| (speed, true));
    let all = links.chain([(&mut speeds.bond, false)]);
    let wanted: Vec<_> = all.filter(|(speed, _)| speed.skipped.is_none()).collect();
    let (mut done, of) = (0, 2 * wanted.len() as u64);
    for (speed, is_link) in wanted {
        for (is_download, rate) in [(true, &mut speed.down_mbit), (false, &mut speed.up_mbit)] {
            let what = format!("{} {}", speed.name, if is_download { "down" } else { "up" });
            send(out, &Reply::Measuring { what, done, of }).await?;
            match tunnel
                .measure(is_link.then_some(&speed.name), is_download)
                .await
            {
                Ok(mbit) => *rate = (mbit * 100.0).round() / 100.0,
                Err(cause) => speed.skipped = Some(cause.to_string()),
            }
            done += 1;
        }
    }
    Ok(speeds)
}

/// The command's side. Returns the result as JSON or as a table.
pub fn ask(admin: SocketAddr, with_metered: bool, json: bool) -> Result<String> {
    let mut socket = unix::UnixStream::connect_addr(&socket_name(admin)?).with_context(|| {
        format!("no daemon on this host runs with --admin {admin}; a speed test cannot be started from another")
    })?;
    socket.write_all(&[with_metered.into()])?;
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(
            "{bar:30} {pos}/{len} {elapsed} {msg}",
        )?)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(500));
    for line in BufReader::new(socket).lines() {
        match serde_json::from_str(&line?)? {
            Reply::Measuring { what, done, of } => {
                bar.set_length(of);
                bar.set_position(done);
                bar.set_message(printable(&what));
            }
            Reply::Failed(cause) => bail!(cause),
            Reply::Done(speeds) if json => return Ok(serde_json::to_string_pretty(&speeds)? + "\n"),
            Reply::Done(speeds) => return Ok(printable(&render(speeds))),
        }
    }
    bail!("the daemon stopped during the test")
}

fn render(speeds: Speeds) -> String {
    let mut rows = vec![["PATH", "", "DOWN", "UP", ""].map(String::from)];
    for speed in speeds.paths.into_iter().chain([speeds.bond]) {
        let [down, up] = [speed.down_mbit, speed.up_mbit].map(|mbit| match speed.skipped {
            None => format!("{mbit:.1} Mbit/s"),
            Some(_) => "-".into(),
        });
        rows.push([
            speed.name,
            String::new(),
            down,
            up,
            speed.skipped.unwrap_or_default(),
        ]);
    }
    table::align(&rows).join("\n") + "\n"
}
