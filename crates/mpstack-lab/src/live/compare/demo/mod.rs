//! `demo`: a short comparison that needs no set-up.

mod loopback;
mod udp_links;

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::contender::{Contender, Kind};
use super::results::{self, Cell};
use super::trial::Trial;
use super::{CompareArgs, ensure_all_ran, measure};
use crate::live::testbed::{Namespace, acquire_privilege};
use crate::scenario::{Action, Event, Household, PathSpec, Scenario};

const DOWNLOADS: usize = 16;

/// Fetches objects and a long download over two emulated links, and prints the times. Then
/// cuts one of them under a call.
pub fn demo(on_loopback: bool) -> Result<()> {
    let privilege = match on_loopback {
        true => Err(anyhow!("--loopback was given")),
        false => acquire_privilege(),
    };
    let mut out = std::io::stdout();
    let paths = vec![
        PathSpec::new("dsl", 20.0, 20.0),
        PathSpec::new("lte", 30.0, 60.0),
    ];
    let scenario = Scenario::new("demo", paths);
    let mut args = CompareArgs {
        contenders: vec![Kind::Tcp, Kind::Linux, Kind::Mpstack],
        count: Some(10),
        seconds: Some(5),
        ..CompareArgs::default()
    };
    writeln!(
        out,
        "Fetching over HTTP across two emulated links: on each alone, and on both with an mpstackd\n\
         at each end. This takes about 30 s and leaves the machine's own network alone.\n"
    )?;
    if privilege.is_ok() && Namespace::new()?.mptcp_counters().is_err() {
        writeln!(
            out,
            "This kernel has no MPTCP to compare with. mpstack does not need it.\n"
        )?;
        args.contenders.retain(|&kind| kind != Kind::Linux);
    }
    let mut cells = args.cells(&scenario, args.trials(&scenario)?)?;
    if let Err(missing) = &privilege {
        writeln!(
            out,
            "The daemons use the UDP carrier on loopback, without network namespaces, so Linux's TCP\n\
             and MPTCP are left out: {missing:#}.\n"
        )?;
        cells = cells.into_iter().map(without_the_kernel).collect();
        measure(&mut cells, usize::MAX, loopback::run)?;
    } else {
        measure(&mut cells, usize::MAX, Trial::run)?;
    }
    write!(out, "{}", results::to_text(&cells))?;
    if privilege.is_ok() {
        writeln!(
            out,
            "Now a voice call and a WebRTC video call beside {DOWNLOADS} downloads, while dsl goes silent.\n"
        )?;
        args.contenders = vec![Kind::Mpstack];
        let mut call = call_across_a_cut(&args, scenario)?;
        measure(&mut call, usize::MAX, Trial::run)?;
        write!(out, "{}", results::to_text(&call))?;
        cells.extend(call);
    }
    writeln!(
        out,
        "The limit is the best that both links allow. For other links: `mpstack-lab compare --help`."
    )?;
    ensure_all_ran(&cells)
}

fn call_across_a_cut(args: &CompareArgs, mut scenario: Scenario) -> Result<Vec<Cell>> {
    let household = Household {
        calls: 1,
        webrtc: 1,
        fetches: 0,
        settle: Duration::from_secs(5),
        ..Household::new(DOWNLOADS, 0)
    };
    scenario.events.push(Event {
        at: household.settle + household.duration / 3,
        path: 0,
        action: Action::Cut,
    });
    args.cells(&scenario, vec![Trial::Household(household)])
}

/// Puts mpstack on one link in the place of plain TCP on that link.
fn without_the_kernel(cell: Cell) -> Cell {
    let contenders = cell.rows.into_iter().map(|row| row.contender);
    let contenders = contenders
        .filter(|contender| contender.kind != Kind::Linux)
        .map(|contender| Contender {
            kind: Kind::Mpstack,
            ..contender
        });
    Cell::new(&cell.scenario, cell.trial, contenders.collect())
}
