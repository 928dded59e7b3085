//! Several workers on a multi-queue device.

use mpstack::{Group, Options, Stack};
use mpstack_lab::live::testbed::live_test;
use tokio::task::JoinSet;

use crate::support::{Machine, SERVER, echo, joined, two_veths, until};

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

#[test]
fn a_group_shares_its_paths_across_workers() {
    live_test(|| {
        let bed = two_veths().nat(true).build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let grouped = || Stack::builder().options(Options::default().group(Group::new()));
        let _far = server.echo_server(grouped().workers(3), &[SERVER])?;
        let near = client.stack(grouped().workers(2))?;
        client.run(async {
            let mut flows = JoinSet::new();
            for _ in 0..12 {
                let mut stream = near.connect(SERVER).await?;
                joined(&stream, 2).await?;
                flows.spawn(async move { echo(&mut stream, 1_000_000).await.map(|()| stream) });
            }
            let streams = flows.join_all().await.into_iter();
            let streams = streams.collect::<anyhow::Result<Vec<_>>>()?;
            let windows = |stream: &mpstack::Stream| {
                let subflows = stream.stats().unwrap().subflows.into_iter();
                let mut windows: Vec<_> = subflows.map(|s| (s.local.ip(), s.cwnd)).collect();
                windows.sort();
                windows
            };
            until("all see the same two windows", || {
                streams.iter().all(|s| windows(s) == windows(&streams[0]))
            })
            .await
        })?;
        Ok(())
    });
}
