//! Prints what each scheduler costs: `cargo run --release -p mpstack-benches [NAME...]`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use mpstack_benches::scheduling::{Connection, PATHS, SEGMENT_BITS, Subject, WAITING};

/// Other work on the machine can only add time, so each figure is the lowest of several samples,
/// taken in separate passes over the table.
const PASSES: usize = 5;
const SAMPLE_TIME: Duration = Duration::from_millis(15);

/// Nanoseconds per segment.
fn cost(connection: &mut dyn Connection) -> f64 {
    let mut segments = 1;
    loop {
        let start = Instant::now();
        let sent = connection.send(segments);
        match start.elapsed() {
            elapsed if elapsed < SAMPLE_TIME => segments *= 2,
            elapsed => return elapsed.as_nanos() as f64 / sent as f64,
        }
    }
}

fn main() -> ExitCode {
    let wanted: Vec<_> = std::env::args()
        .skip(1)
        .map(|name| name.to_lowercase())
        .collect();
    let names: Vec<_> = Subject::all().map(Subject::name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!(
            "unknown scheduler {unknown:?}; choose from {}",
            names.join(", ")
        );
        return ExitCode::FAILURE;
    }
    if cfg!(debug_assertions) {
        eprintln!("warning: this is not a release build, so the figures are too high");
    }

    let chosen =
        |subject: &Subject| wanted.is_empty() || wanted.iter().any(|name| name == subject.name());
    let mut rows: Vec<_> = Subject::all()
        .filter(chosen)
        .flat_map(|subject| PATHS.map(|paths| (subject, paths, [f64::INFINITY; 3])))
        .collect();
    for _ in 0..PASSES {
        for (subject, paths, costs) in &mut rows {
            for (lowest, waiting) in costs.iter_mut().zip(WAITING) {
                *lowest = lowest.min(cost(&mut *subject.connection(*paths, waiting)));
            }
        }
    }

    println!(
        "Nanoseconds per segment by the segments waiting, and the worst as a share of one core.\n"
    );
    let [few, some, many] = WAITING;
    println!("| Scheduler   | Paths | {few:>9} | {some:>9} | {many:>9} | 1 Gbit/s | 10 Gbit/s |");
    println!("|-------------|------:|----------:|----------:|----------:|---------:|----------:|");
    for (subject, paths, [few, some, many]) in rows {
        // At 1 Gbit/s a segment lasts as many nanoseconds as it has bits.
        let share = 100.0 * few.max(some).max(many) / SEGMENT_BITS;
        let (name, costs) = (
            subject.name(),
            format!("{few:>9.0} | {some:>9.0} | {many:>9.0}"),
        );
        println!(
            "| {name:<11} | {paths:>5} | {costs} | {share:>7.2}% | {:>8.1}% |",
            share * 10.0
        );
    }
    ExitCode::SUCCESS
}
