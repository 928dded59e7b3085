//! Uplinks come, go and change under an open connection.

use anyhow::Result;
use mpstack::{Carrier, Options, PathSpec, SchedulerKind, Stack, Stream, UplinkState};
use mpstack_lab::live::testbed::live_test;
use tokio::io::AsyncWriteExt;

use crate::support::{Machine, SERVER, active, echo, joined, pattern, two_veths, until};

async fn settles(stream: &mut Stream, on: &[&str]) -> Result<()> {
    until(&format!("the subflows are on {on:?}"), || {
        active(stream) == on
    })
    .await?;
    echo(stream, 100_000).await
}

fn follows_its_uplinks(carrier: Carrier) -> Result<()> {
    let bed = two_veths().build()?;
    let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
    let _server = server.echo_server(Stack::builder().carrier(carrier), &[SERVER])?;
    // The host's own kernel refuses what still arrives for a lost subflow, by its preferred route.
    let chain =
        "type filter hook output priority 0; tcp flags & rst == rst drop; ip protocol icmp drop";
    bed.client().nft(&format!(
        "table inet quiet {{ chain output {{ {chain}; }}\n}}"
    ))?;
    bed.unplug(1)?;
    let stack = client.stack(Stack::builder().carrier(carrier))?;
    let first = || {
        stack
            .uplinks()
            .into_iter()
            .find(|uplink| uplink.name == "wan1")
            .unwrap()
    };
    client.run(async {
        let mut stream = stack.connect(SERVER).await?;
        settles(&mut stream, &["10.1.1.2"]).await?;
        bed.plug(1)?;
        settles(&mut stream, &["10.1.1.2", "10.1.2.2"]).await?;

        bed.unplug(0)?;
        settles(&mut stream, &["10.1.2.2"]).await?;
        until("wan1 shows as down", || first().state == UplinkState::Down).await?;
        assert!(first().bytes_sent >= 100_000);
        match carrier {
            // Nobody puts its default route back.
            Carrier::Tun => bed.client().ip("link set wan1 up")?,
            _ => bed.plug(0)?,
        }
        settles(&mut stream, &["10.1.1.2", "10.1.2.2"]).await?;

        bed.client().ip("address del 10.1.2.2/24 dev wan2
             address add 10.1.2.7/24 dev wan2
             route add default via 10.1.2.1 metric 200")?;
        settles(&mut stream, &["10.1.1.2", "10.1.2.7"]).await?;

        assert!(stack.set_paths(vec!["wan9".into()]).await.is_err());
        stack.set_paths(vec![PathSpec::new("w*2")]).await?;
        settles(&mut stream, &["10.1.2.7"]).await
    })?;
    assert_eq!(bed.wrong_source_packets()?, 0);
    Ok(())
}

#[test]
fn the_tun_carrier_follows_its_uplinks() {
    live_test(|| follows_its_uplinks(Carrier::Tun));
}

#[test]
fn the_udp_carrier_follows_its_uplinks() {
    live_test(|| follows_its_uplinks(Carrier::Udp));
}

#[test]
fn the_qdisc_is_read_only_for_a_scheduler_that_asks() {
    live_test(|| {
        let bed = two_veths().build()?;
        bed.client()
            .run("tc qdisc add dev wan1 root tbf rate 2mbit burst 3000 limit 200000")?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let _server = server.echo_server(Stack::builder(), &[SERVER])?;
        let options = Options::default().scheduler(SchedulerKind::MinRtt);
        let stack = client.stack(Stack::builder().path("wan1").options(options))?;
        let backlog = || stack.uplinks()[0].local_queue;
        client.run(async {
            let mut stream = stack.connect(SERVER).await?;
            joined(&stream, 1).await?;
            echo(&mut stream, 50_000).await?;
            tokio::spawn(async move { stream.write_all(&pattern(20_000_000)).await });
            until("more is on its way", || {
                stack.uplinks()[0].bytes_sent > 80_000
            })
            .await?;
            assert_eq!(backlog(), 0);
            stack.set_scheduler(SchedulerKind::QAware);
            until("the backlog is seen", || backlog() > 0).await
        })
    });
}
