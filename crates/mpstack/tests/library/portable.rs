//! What runs off Linux, run here: polled interfaces, handed-over sockets and tokio's timers.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use mpstack::datagram::Socket;
use mpstack::{Carrier, PathSpec, Stack, UplinkState, UplinkWatch};
use mpstack_lab::live::testbed::live_test;
use socket2::{Domain, Type};

use crate::support::{Machine, SERVER, active, echo, joined, two_veths, until};

async fn hears(watch: &mut UplinkWatch, name: &str, state: UplinkState) {
    loop {
        let uplink = watch.changed().await;
        if (&*uplink.name, uplink.state) == (name, state) {
            return;
        }
    }
}

#[test]
fn a_portable_stack_finds_its_uplinks_and_follows_them() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let far = server.echo_server(Stack::builder().portable(), &[SERVER])?;
        let receiver =
            server.run(async { Ok(Socket::bind(&far, "[::]:5004", &[1; 32]).await?) })?;
        bed.unplug(1)?;
        let stack = client.stack(Stack::builder().portable())?;
        client.run(async {
            let mut watch = stack.watch_uplinks();
            let mut stream = stack.connect(SERVER).await?;
            bed.plug(1)?;
            hears(&mut watch, "wan2", UplinkState::Up).await;
            joined(&stream, 2).await?;
            echo(&mut stream, 1_000_000).await?;

            let sender = Socket::connect(&stack, "10.9.0.2:5004", &[1; 32]).await?;
            let sending = async {
                while sender.send(b"hello").await.is_ok() {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                }
                Ok(0)
            };
            let mut buffer = [0; 9];
            let length = tokio::select! { got = receiver.recv(&mut buffer) => got, ended = sending => ended };
            assert_eq!(&buffer[..length?], b"hello");

            bed.unplug(0)?;
            hears(&mut watch, "wan1", UplinkState::Down).await;
            echo(&mut stream, 100_000).await?;
            assert_eq!(active(&stream), ["10.1.2.2"]);
            Ok(())
        })?;
        assert_eq!(bed.wrong_source_packets()?, 0);
        Ok(())
    });
}

/// As Android gives it: tied to a network, and bound to no address in particular.
fn socket_on(interface: &str) -> Result<UdpSocket> {
    let socket = socket2::Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    socket.bind(&SocketAddr::from(([0; 4], 0)).into())?;
    Ok(socket.into())
}

#[test]
fn handed_over_sockets_come_go_and_are_replaced_under_a_connection() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let far = server.echo_server(Stack::builder().carrier(Carrier::Udp), &[SERVER])?;
        client.run(async {
            let refused = far.add_socket("wifi", socket_on("wan1")?).await;
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
            let stack = Stack::builder().build_on_sockets().await?;
            let early = stack.connect(SERVER).await;
            assert_eq!(early.unwrap_err().kind(), ErrorKind::NetworkUnreachable);

            let mut watch = stack.watch_uplinks();
            stack.add_socket("wifi", socket_on("wan1")?).await?;
            let mut stream = stack.connect(SERVER).await?;
            let cell = PathSpec::new("cell").metered(true);
            stack.add_socket(cell.clone(), socket_on("wan2")?).await?;
            joined(&stream, 2).await?;
            let subflows = stream.stats()?.subflows;
            assert_eq!(subflows.iter().filter(|s| s.metered).count(), 1);

            bed.unplug(0)?;
            stack.remove_sockets("wifi").await?;
            hears(&mut watch, "wifi", UplinkState::Absent).await;
            echo(&mut stream, 1_000_000).await?;

            bed.plug(0)?;
            bed.unplug(1)?;
            stack.add_socket(cell, socket_on("wan1")?).await?;
            echo(&mut stream, 100_000).await?;
            until("the uplink has kept its count", || {
                stack.uplinks()[1].bytes_sent >= 1_100_000
            })
            .await
        })
    });
}
