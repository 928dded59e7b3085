//! Properties that hold for every seed.
//!
//! `MPSTACK_SEEDS=0..10000` runs more seeds than usual, and `MPSTACK_SEEDS=17` replays one.

mod fault_schedules;
mod integrity;
mod world;

use std::{
    ops::Range,
    panic::catch_unwind,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use crate::support::Outcome;

const MAX_FAILURES: usize = 10;

fn seeds(usual: u64) -> Range<u64> {
    let Ok(text) = std::env::var("MPSTACK_SEEDS") else {
        return 0..usual;
    };
    let number = |text: &str| {
        text.parse::<u64>()
            .expect("MPSTACK_SEEDS is a number or FROM..TO")
    };
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

/// Checks `property` for each seed, on all cores.
fn for_seeds(usual: u64, property: fn(u64) -> Outcome) {
    let seeds = seeds(usual);
    let (next, failures) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let worker = || {
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < seeds.end
            && failures.lock().unwrap().len() < MAX_FAILURES
        {
            match catch_unwind(|| property(seed)) {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => eprintln!("seed {seed}: {error}\n"),
                Err(_) => eprintln!("seed {seed}: the panic above\n"),
            }
            failures.lock().unwrap().push(seed);
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(worker);
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(
        failures.is_empty(),
        "seeds {failures:?} failed; replay one with MPSTACK_SEEDS={} MPSTACK_SIM_LOG=1 cargo test -p mpstack-sim {}",
        failures[0],
        thread::current().name().unwrap_or_default(),
    );
}
