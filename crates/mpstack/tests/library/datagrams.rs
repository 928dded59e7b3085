//! The datagram socket, in memory and on both carriers.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, ensure};
use mpstack::datagram::{MAX_DATAGRAM, PathState, Socket};
use mpstack::{Carrier, Stack};
use mpstack_lab::live::testbed::live_test;
use tokio::time::{sleep, timeout};

use crate::support::{Machine, Pair, pattern, two_veths, until};

const ADDRESS: &str = "10.9.0.2:5004";
const KEY: [u8; 32] = [1; 32];

async fn serve_echo(socket: Socket) -> Result<()> {
    let mut buffer = vec![0; MAX_DATAGRAM];
    loop {
        let (length, peer) = socket.recv_from(&mut buffer).await?;
        socket.send_to(&buffer[..length], peer).await.ok();
    }
}

/// A stalled host may make a datagram stale, so it has three tries.
async fn echo(socket: &Socket, length: usize) -> Result<()> {
    let (sent, mut received) = (pattern(length), vec![0; MAX_DATAGRAM]);
    for _ in 0..3 {
        socket.send(&sent).await?;
        while let Ok(got) = timeout(Duration::from_secs(2), socket.recv(&mut received)).await {
            if received[..got?] == sent {
                return Ok(());
            }
        }
    }
    anyhow::bail!("{length} bytes did not come back")
}

#[tokio::test(start_paused = true)]
async fn a_socket_keeps_boundaries_and_names_each_failure() -> Result<()> {
    let pair = Pair::new().await?;
    let server = Socket::bind(&pair.server, ADDRESS, &KEY).await?;
    let stranger = Socket::connect(&pair.client, ADDRESS, &[2; 32]).await;
    assert_eq!(stranger.unwrap_err().kind(), ErrorKind::PermissionDenied);

    let client = Socket::connect(&pair.client, ADDRESS, &KEY).await?;
    let too_large = client.send(&pattern(MAX_DATAGRAM + 1)).await;
    assert_eq!(too_large.unwrap_err().kind(), ErrorKind::InvalidInput);
    for datagram in [&b""[..], b"one", b"too long"] {
        client.send(datagram).await?;
    }
    let (peer, mut buffer) = (client.local_addr(), [0; 4]);
    drop(client);
    for expected in [&b""[..], b"one", b"too "] {
        let (length, from) = server.recv_from(&mut buffer).await?;
        assert_eq!((&buffer[..length], from), (expected, peer));
    }
    sleep(Duration::from_secs(2)).await;
    let gone = server.send_to(b"late", peer).await;
    assert_eq!(gone.unwrap_err().kind(), ErrorKind::NotConnected);

    let client = Socket::connect(&pair.client, ADDRESS, &KEY).await?;
    let mut large = vec![0; MAX_DATAGRAM];
    client.send(&pattern(MAX_DATAGRAM)).await?;
    server.recv(&mut large).await?;
    assert!(large == pattern(MAX_DATAGRAM));
    pair.server.shutdown(Duration::ZERO).await?;
    for socket in [client, server] {
        let ended = socket.recv(&mut buffer).await;
        assert_eq!(ended.unwrap_err().kind(), ErrorKind::NotConnected);
    }
    Ok(())
}

fn bonds_its_uplinks(carrier: Carrier) -> Result<()> {
    let bed = two_veths().build()?;
    let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
    let far = server.stack(Stack::builder().carrier(carrier).accept_only(true))?;
    server.run(async {
        tokio::spawn(serve_echo(Socket::bind(&far, "[::]:5004", &KEY).await?));
        echo(&Socket::connect(&far, "127.0.0.1:5004", &KEY).await?, 100).await
    })?;
    let stack = client.stack(Stack::builder().carrier(carrier))?;
    client.run(async {
        let socket = Socket::connect(&stack, ADDRESS, &KEY).await?;
        let up = || {
            let paths = socket.stats(socket.peer_addr().unwrap()).unwrap().paths;
            let up = paths.iter().filter(|path| path.state == PathState::Up);
            up.map(|path| path.local.to_string()).collect::<Vec<_>>()
        };
        until("both links are up", || up() == ["10.1.1.2", "10.1.2.2"]).await?;
        for length in [1, 1472, 10_000] {
            echo(&socket, length).await?;
        }

        bed.client().ip("address del 10.1.2.2/24 dev wan2
             address add 10.1.2.7/24 dev wan2
             route add default via 10.1.2.1 metric 200")?;
        bed.unplug(0)?;
        until("the new address is up", || up() == ["10.1.2.7"]).await?;
        echo(&socket, 3000).await?;

        // The last packets of a session that has ended count as forged too.
        let before = far.datagram_rejections().forged;
        let stranger = tokio::net::UdpSocket::bind("0.0.0.0:0").await?;
        stranger.send_to(b"MP\x03", ADDRESS).await?;
        let forged = [&b"MP\x03"[..], &[0; 100]].concat();
        stranger.send_to(&forged, ADDRESS).await?;
        until("both are counted", || {
            let counts = far.datagram_rejections();
            counts.truncated == 1 && counts.forged > before
        })
        .await?;
        ensure!(stranger.try_recv(&mut [0]).is_err(), "it was answered");
        Ok(())
    })
}

#[test]
fn bonds_its_uplinks_beside_the_tun_carrier() {
    live_test(|| bonds_its_uplinks(Carrier::Tun));
}

#[test]
fn bonds_its_uplinks_on_the_udp_carrier() {
    live_test(|| bonds_its_uplinks(Carrier::Udp));
}

#[tokio::test(start_paused = true)]
async fn a_sender_that_waits_for_room_fills_the_links_and_drops_next_to_nothing() -> Result<()> {
    const COUNT: u64 = 5000;
    let pair = Pair::new().await?;
    for link in &pair.links {
        _ = link.clone().rate(10_000_000);
    }
    let server = Socket::bind(&pair.server, ADDRESS, &KEY).await?;
    let client = Socket::connect(&pair.client, ADDRESS, &KEY).await?;
    tokio::spawn(async move { while server.recv(&mut [0; 1200]).await.is_ok() {} });
    let (peer, start) = (client.peer_addr()?, tokio::time::Instant::now());
    for _ in 0..COUNT {
        client.writable(peer).await?;
        client.send(&[0; 1200]).await?;
    }
    let mbit = (COUNT * 1200 * 8) as f64 / 1e6 / start.elapsed().as_secs_f64();
    let dropped = client.stats(peer)?.dropped;
    assert!(
        mbit > 12.0 && dropped < COUNT / 200,
        "{mbit} Mbit/s, {dropped} dropped"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_declared_burst_is_one_object_to_the_stacks_scheduler() -> Result<()> {
    use std::sync::{Arc, Mutex};

    use mpstack::sched::{Backlog, MinRtt, Scheduler, SchedulerFactory, View};

    struct Watcher(Arc<Mutex<Vec<(u64, bool)>>>);
    impl Scheduler for Watcher {
        fn name(&self) -> &str {
            "watcher"
        }

        fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
            let sizes =
                (view.objects.iter()).map(|object| (object.end - object.start, object.declared));
            self.0.lock().unwrap().extend(sizes);
            MinRtt::default().schedule(view, backlog);
        }
    }
    let pair = Pair::new().await?;
    let server = Socket::bind(&pair.server, ADDRESS, &KEY).await?;
    let client = Socket::connect(&pair.client, ADDRESS, &KEY).await?;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let shared = seen.clone();
    (pair.client).set_scheduler(SchedulerFactory::new(move || {
        Box::new(Watcher(shared.clone()))
    }));

    client.declare_object(30_000, client.peer_addr()?)?;
    for number in 0..30 {
        client.send(&[number; 1000]).await?;
        sleep(Duration::from_millis(1)).await;
    }
    for number in 0..30 {
        let mut datagram = [0; 1000];
        timeout(Duration::from_secs(1), server.recv(&mut datagram)).await??;
        assert_eq!(datagram, [number; 1000]);
    }
    let mut seen = seen.lock().unwrap();
    seen.dedup();
    assert_eq!(*seen, [(30_000, true)]);
    Ok(())
}
