//! The cost of a 1,500-byte segment to two endpoints joined in memory: sender plus receiver, with
//! scheduling, both checksums, reassembly and the acknowledgements.
//!
//!     cargo bench -p mpstack-benches --bench protocol

use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use mpstack_benches::protocol::Rig;

fn segments(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("segment");
    group
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500));
    group.measurement_time(Duration::from_secs(3));
    // The two paths hold 33,000 packets in 100 ms. How many the sender keeps there is printed.
    for (name, rtt_ms, loss) in [
        ("clean", 1, 0.0),
        ("long", 100, 0.0),
        ("long-lossy", 100, 0.01),
    ] {
        let (mut rig, mut in_flight) = (None, Vec::new());
        group.bench_function(name, |bencher| {
            let rig = rig.get_or_insert_with(|| Rig::new(Duration::from_millis(rtt_ms), loss, 8));
            bencher.iter_custom(|wanted| {
                let started = std::time::Instant::now();
                let carried = rig.carry(wanted);
                let elapsed = started.elapsed();
                in_flight.push(rig.segments_in_flight());
                elapsed.mul_f64(wanted as f64 / carried as f64)
            });
        });
        if let Some(rig) = rig {
            in_flight.sort_unstable();
            let (median, each) = (in_flight[in_flight.len() / 2], rig.bytes_per_packet());
            println!("{name}: {median} segments in flight, {each} bytes read for each one sent\n");
        }
    }
}

criterion_group!(benches, segments);
criterion_main!(benches);
