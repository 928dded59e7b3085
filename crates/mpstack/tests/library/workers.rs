//! Several workers on a multi-queue device.

use mpstack::Stack;
use mpstack_lab::live::testbed::live_test;

use crate::support::{Machine, SERVER, echo, joined, two_veths};

#[test]
fn connections_spread_over_workers_and_joins_find_theirs() {
    const CONNECTIONS: usize = 60;
    live_test(|| {
        let bed = two_veths().nat(true).build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let far = server.echo_server(Stack::builder().workers(3), &[SERVER])?;
        let near = client.stack(Stack::builder().workers(2).offload(false))?;
        let _streams = client.run(async {
            let mut streams = Vec::new();
            for _ in 0..CONNECTIONS {
                let mut stream = near.connect(SERVER).await?;
                joined(&stream, 2).await?;
                echo(&mut stream, 50_000).await?;
                streams.push(stream);
            }
            Ok(streams)
        })?;
        assert_eq!(near.connections_per_worker(), [CONNECTIONS / 2; 2]);
        assert!(far.connections_per_worker().iter().all(|&count| count > 0));
        // Two joins in three arrive on the queue of a worker that does not have the connection.
        assert_eq!(
            (far.counters().joins, far.counters().joins_refused),
            (CONNECTIONS as u64, 0)
        );
        Ok(())
    });
}
