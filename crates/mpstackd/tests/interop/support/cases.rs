//! Running many cases of a test, and waiting for what they expect.

use std::fmt::Debug;
use std::sync::Mutex;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

/// How long a test waits for something that should take a moment. Generous, for busy machines.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Polls until `condition` holds.
pub fn eventually(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() > PATIENCE {
            bail!("gave up waiting for {what}");
        }
        sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Runs every case, a few at a time because they mostly wait, and reports all that fail.
pub fn for_each<C: Debug + Clone + Send>(
    cases: impl IntoIterator<Item = C>,
    test: impl Fn(C) -> Result<()> + Sync,
) -> Result<()> {
    let waiting = Mutex::new(cases.into_iter().collect::<Vec<_>>());
    let failures = Mutex::new(Vec::new());
    let next = || waiting.lock().unwrap().pop();
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                while let Some(case) = next() {
                    if let Err(error) = test(case.clone()) {
                        let causes: Vec<_> = error.chain().rev().map(ToString::to_string).collect();
                        failures
                            .lock()
                            .unwrap()
                            .push(format!("{case:?}: {}", causes.join(" <- ")));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner()?;
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

/// Every pair of an `a` and a `b`.
pub fn product<A: Clone, B: Clone>(
    a: impl IntoIterator<Item = A>,
    b: impl IntoIterator<Item = B> + Clone,
) -> Vec<(A, B)> {
    let pairs = |a: A| b.clone().into_iter().map(move |b| (a.clone(), b));
    a.into_iter().flat_map(pairs).collect()
}
