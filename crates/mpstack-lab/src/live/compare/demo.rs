//! `demo`: a short comparison that needs no set-up.

use std::io::Write;

use anyhow::Result;

use super::contender::Kind;
use super::{CompareArgs, ensure_all_ran, measure, results};
use crate::live::testbed::{Namespace, acquire_privilege};
use crate::scenario::{PathSpec, Scenario};

/// Fetches objects and a long download over two emulated links, and prints the times.
pub fn demo() -> Result<()> {
    acquire_privilege()?;
    let mut out = std::io::stdout().lock();
    let mut args = CompareArgs {
        contenders: vec![Kind::Tcp, Kind::Linux, Kind::Mpstack],
        count: Some(10),
        seconds: Some(5),
        ..CompareArgs::default()
    };
    if Namespace::new()?.mptcp_counters().is_err() {
        writeln!(
            out,
            "This kernel has no MPTCP to compare with. mpstack does not need it."
        )?;
        args.contenders.retain(|&kind| kind != Kind::Linux);
    }
    let paths = vec![
        PathSpec::new("dsl", 20.0, 20.0),
        PathSpec::new("lte", 30.0, 60.0),
    ];
    let scenario = Scenario::new("demo", paths);
    let mut cells = args.cells(&scenario, args.trials(&scenario)?)?;

    writeln!(
        out,
        "Fetching over HTTP across two emulated links, in private network namespaces: on each link\n\
         alone, then on both with Linux's MPTCP and with an mpstackd at each end. About 15 s.\n"
    )?;
    measure(&mut cells, usize::MAX)?;
    write!(out, "{}", results::to_text(&cells))?;
    writeln!(
        out,
        "The limit is the best that both links allow. For other links: `mpstack-lab compare --help`."
    )?;
    ensure_all_ran(&cells)
}
