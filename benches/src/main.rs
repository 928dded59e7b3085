//! Prints what each scheduler costs, from the estimates that `cargo bench` has left:
//! `cargo run -p mpstack-benches [NAME...]`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use mpstack_benches::scheduling::{Case, SEGMENT_BITS};

/// Where criterion keeps its results.
fn criterion_home() -> PathBuf {
    let in_workspace = || Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target");
    let target = env::var_os("CARGO_TARGET_DIR").map_or_else(in_workspace, PathBuf::from);
    env::var_os("CRITERION_HOME").map_or(target.join("criterion"), PathBuf::from)
}

/// Criterion's median, in nanoseconds per segment.
fn cost(case: &Case) -> Result<f64> {
    let folder = criterion_home().join(case.scheduler()).join(case.id());
    let file = folder.join("new/estimates.json");
    let read = || {
        let estimates: serde_json::Value = serde_json::from_slice(&fs::read(&file)?)?;
        estimates["median"]["point_estimate"]
            .as_f64()
            .context("no median")
    };
    let command = "cargo bench -p mpstack-benches --bench schedulers";
    read().with_context(|| format!("cannot read {}: run `{command}` first", file.display()))
}

fn row(cases: &[Case]) -> Result<String> {
    let mut row = format!("| {} | {} |", cases[0].scheduler(), cases[0].paths());
    let mut worst = 0.0f64;
    for case in cases {
        let cost = cost(case)?;
        // At 1 Gbit/s a segment lasts as many nanoseconds as it has bits.
        let share = 100.0 * cost * case.gbit() as f64 / SEGMENT_BITS;
        if case.gbit() > 1 {
            return Ok(format!("{row} {worst:.2}% | {share:.2}% |"));
        }
        row += &format!(" {cost:.0} |");
        worst = worst.max(share);
    }
    Ok(format!("{row} {worst:.2}% | |"))
}

fn main() -> Result<()> {
    let wanted: Vec<_> = env::args()
        .skip(1)
        .map(|name| name.to_lowercase())
        .collect();
    let mut cases: Vec<_> = Case::all().collect();
    let mut names: Vec<_> = cases.iter().map(Case::scheduler).collect();
    names.dedup();
    for name in &wanted {
        let choices = names.join(", ");
        ensure!(
            names.contains(&&name[..]),
            "unknown scheduler {name:?}; choose from {choices}"
        );
    }
    cases.retain(|case| wanted.is_empty() || wanted.iter().any(|name| name == case.scheduler()));

    let rows = cases.chunk_by(|a, b| (a.scheduler(), a.paths()) == (b.scheduler(), b.paths()));
    let rows: Vec<_> = rows.collect();
    let lines = rows
        .iter()
        .map(|cases| row(cases))
        .collect::<Result<Vec<_>>>()?;
    let loads: Vec<_> = rows[0]
        .iter()
        .filter(|case| case.gbit() == 1)
        .map(Case::load)
        .collect();
    println!(
        "| Scheduler | Paths | {} | 1 Gbit/s | 10 Gbit/s |",
        loads.join(" | ")
    );
    println!("|---|{}", "--:|".repeat(loads.len() + 3));
    println!("{}", lines.join("\n"));
    Ok(())
}
