//! Prints what each scheduler costs: `cargo run --release -p mpstack-benches [NAME...]`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use mpstack_benches::scheduling::{Connection, PATHS, SEGMENT_BITS, Subject, WAITING};

const SAMPLES: usize = 9;
const SAMPLE_TIME: Duration = Duration::from_millis(10);

/// The median of several samples, in nanoseconds per segment.
fn cost(connection: &mut dyn Connection) -> f64 {
    let mut segments = 1;
    let mut samples = Vec::new();
    while samples.len() < SAMPLES {
        let start = Instant::now();
        let sent = connection.send(segments);
        match start.elapsed() {
            elapsed if elapsed < SAMPLE_TIME => segments *= 2,
            elapsed => samples.push(elapsed.as_nanos() as f64 / sent as f64),
        }
    }
    samples.sort_by(f64::total_cmp);
    samples[SAMPLES / 2]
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

    println!(
        "Nanoseconds per segment by the segments waiting, and the worst as a share of one core.\n"
    );
    let [few, some, many] = WAITING;
    println!("| Scheduler   | Paths | {few:>9} | {some:>9} | {many:>9} | 1 Gbit/s | 10 Gbit/s |");
    println!("|-------------|------:|----------:|----------:|----------:|---------:|----------:|");
    for subject in Subject::all() {
        let name = subject.name();
        if !wanted.is_empty() && !wanted.iter().any(|wanted| wanted == name) {
            continue;
        }
        for paths in PATHS {
            let [few, some, many] =
                WAITING.map(|waiting| cost(&mut *subject.connection(paths, waiting)));
            // At 1 Gbit/s a segment lasts as many nanoseconds as it has bits.
            let share = 100.0 * few.max(some).max(many) / SEGMENT_BITS;
            let costs = format!("{few:>9.0} | {some:>9.0} | {many:>9.0}");
            println!(
                "| {name:<11} | {paths:>5} | {costs} | {share:>7.2}% | {:>8.1}% |",
                share * 10.0
            );
        }
    }
    ExitCode::SUCCESS
}
