//! Every scheduler's cost, under each load and number of paths. One iteration is one segment.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput, criterion_main};
use mpstack_benches::scheduling::Case;

fn schedulers() {
    // There are some 250 cases, so each gets a quarter of a second.
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(50))
        .measurement_time(Duration::from_millis(200))
        .sample_size(20)
        .nresamples(2000)
        .configure_from_args();

    let cases: Vec<_> = Case::all().collect();
    for cases in cases.chunk_by(|a, b| a.scheduler() == b.scheduler()) {
        let mut group = criterion.benchmark_group(cases[0].scheduler());
        group
            .throughput(Throughput::Elements(1))
            .sampling_mode(SamplingMode::Flat);
        for case in cases {
            let mut connection = None;
            group.bench_function(case.id(), |bencher| {
                let connection = connection.get_or_insert_with(|| case.connection());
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
