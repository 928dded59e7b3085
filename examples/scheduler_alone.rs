//! `mpstack-sched` without the rest: how a transport of your own would ask it for a plan.
//!
//!     cargo run -p mpstack-examples --example scheduler_alone

use std::time::Duration;

use mpstack_sched::{Backlog, Instant, Path, PathId, Paths, SchedulerKind, View};

const SEGMENT: u64 = 1000;
const NEAR: PathId = PathId::new(0);
const FAR: PathId = PathId::new(1);

/// What the transport knows of one path.
fn path(id: PathId, rtt: Duration) -> Path {
    let mut path = Path::new(id);
    (path.mss, path.cwnd) = (SEGMENT, 10 * SEGMENT);
    (path.srtt, path.min_rtt, path.latest_rtt) = (rtt, rtt, rtt);
    path
}

/// Plans a write of 15 segments, and returns how many the far path got.
fn plan(kind: SchedulerKind) -> u64 {
    let mut paths = Paths::new();
    paths.push(path(NEAR, Duration::from_millis(10)));
    paths.push(path(FAR, Duration::from_millis(100)));

    // The backlog holds offsets and tags. The bytes stay with the transport.
    let mut backlog = Backlog::new();
    backlog.push(15 * SEGMENT);
    let mut view = View::new(Instant::ZERO, &paths);
    view.written = 15 * SEGMENT;
    kind.build().schedule(&view, &mut backlog);
    let far_segments = backlog.tagged(FAR) / SEGMENT;

    println!("{kind}:");
    for path in view.paths {
        if let Some(pulled) = backlog.pull(path.id, path.room(), view.acked, view.window_end) {
            println!("  the {:?} path sends bytes {:?}", path.srtt, pulled.range);
        }
    }
    println!("  {} bytes wait for an acknowledgement", backlog.unsent());
    far_segments
}

fn main() {
    // Lowest-RTT-first overflows onto the far path. STTF sees that waiting is quicker.
    assert_eq!(plan(SchedulerKind::MinRtt), 5);
    assert_eq!(plan(SchedulerKind::Sttf), 0);
}
