//! `mpstackd speedtest`: a running client measures each link, and then all together.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    Source,
    messages::{Reply, Request, Speed, Speeds, send},
    remote::Daemon,
    table,
};
use crate::log::printable;
use crate::os::control::WriteHalf;

pub(super) async fn measure_all(
    source: &Source,
    with_metered: bool,
    out: &mut WriteHalf<'_>,
) -> Result<Speeds> {
    let tunnel = source.exit().map(|exit| &exit.tunnel);
    let tunnel = tunnel.filter(|tunnel| !tunnel.servers().borrow().reports.is_empty());
    let tunnel = tunnel.context("only a client with --server can measure its links")?;
    ensure!(
        tunnel.servers().borrow().active().is_some(),
        "no server answers"
    );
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
pub fn ask(daemon: &Daemon, with_metered: bool, json: bool) -> Result<String> {
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(
            "{bar:30} {pos}/{len} {elapsed} {msg}",
        )?)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(500));
    for reply in daemon.ask(&Request::Speedtest { with_metered })? {
        match reply? {
            Reply::Measuring { what, done, of } => {
                bar.set_length(of);
                bar.set_position(done);
                bar.set_message(printable(&what));
            }
            Reply::Measured(speeds) if json => {
                return Ok(serde_json::to_string_pretty(&speeds)? + "\n");
            }
            Reply::Measured(speeds) => return Ok(printable(&render(speeds))),
            _ => break,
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
