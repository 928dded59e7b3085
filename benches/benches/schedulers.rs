//! Every scheduler's cost, for each number of paths and of segments waiting. One iteration is
//! one segment.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput, criterion_main};
use mpstack_benches::scheduling::{PATHS, Subject, WAITING};

fn schedulers() {
    // There are over a hundred cases, so each gets half a second.
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(20)
        .nresamples(5000)
        .configure_from_args();

    for subject in Subject::all() {
        let mut group = criterion.benchmark_group(subject.name());
        group
            .throughput(Throughput::Elements(1))
            .sampling_mode(SamplingMode::Flat);
        for (paths, waiting) in PATHS
            .iter()
            .flat_map(|&paths| WAITING.map(|waiting| (paths, waiting)))
        {
            let mut connection = None;
            group.bench_function(format!("{paths}-paths/{waiting}-waiting"), |bencher| {
                let connection =
                    connection.get_or_insert_with(|| subject.connection(paths, waiting));
                bencher.iter_custom(|segments| {
                    let start = Instant::now();
                    let sent = connection.send(segments);
                    start.elapsed().mul_f64(segments as f64 / sent as f64)
                });
            });
        }
        group.finish();
    }
}

criterion_main!(schedulers);
