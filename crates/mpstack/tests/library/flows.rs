//! Flows on a device that is no part of any host: two of them, back to back.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::Result;
use mpstack::memory::Network;
use mpstack::{Captured, Device, Flows, IcmpError, Protocol, Stack};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use crate::support::pattern;

struct Pipe(UnboundedSender<Vec<u8>>, UnboundedReceiver<Vec<u8>>);

impl Device for Pipe {
    fn poll_receive(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let packet = ready!(self.1.poll_recv(cx)).ok_or(ErrorKind::BrokenPipe)?;
        buffer[..packet.len()].copy_from_slice(&packet);
        Poll::Ready(Ok(packet.len()))
    }

    fn send(&mut self, packet: &[u8]) -> io::Result<()> {
        self.0.send(packet.to_vec()).map_err(io::Error::other)
    }
}

fn back_to_back() -> Result<[Flows; 2]> {
    let link = Network::new().link("eth0", [10, 0, 0, 1]);
    let stack = Stack::builder().build_in_memory(&[link])?;
    let (there, back) = (unbounded_channel(), unbounded_channel());
    Ok([
        stack.flows(Pipe(there.0, back.1), 1500)?,
        stack.flows(Pipe(back.0, there.1), 1500)?,
    ])
}

fn both_families() -> [[SocketAddr; 2]; 2] {
    [
        ["10.7.0.2:5", "192.0.2.1:6"],
        ["[fd00::2]:5", "[2001:db8::1]:6"],
    ]
    .map(|pair| pair.map(|end| end.parse().unwrap()))
}

#[tokio::test(start_paused = true)]
async fn a_syn_waits_for_its_answer_and_gets_the_one_that_is_given() -> Result<()> {
    let [phone, proxy] = back_to_back()?;
    for [app, site] in both_families() {
        for answer in [ErrorKind::ConnectionRefused, ErrorKind::HostUnreachable] {
            let turn_down = async {
                let incoming = proxy.accept().await.unwrap();
                // The SYN is repeated meanwhile, and stays one request.
                assert!(
                    timeout(Duration::from_secs(2), proxy.accept())
                        .await
                        .is_err()
                );
                match answer {
                    ErrorKind::ConnectionRefused => incoming.refuse(),
                    _ => incoming.fail(IcmpError::host_unreachable(site.ip())),
                }
            };
            let (connected, ()) = tokio::join!(phone.connect(app, site), turn_down);
            assert_eq!(connected.unwrap_err().kind(), answer);
        }

        let accept = async { proxy.accept().await?.accept().await };
        let (mut near, mut far) = tokio::try_join!(phone.connect(app, site), accept)?;
        assert_eq!((far.peer_addr(), far.local_addr()), (app, site));
        let (sent, mut received) = (pattern(500_000), Vec::new());
        let send = async { near.write_all(&sent).await.and(near.shutdown().await) };
        tokio::try_join!(send, far.read_to_end(&mut received))?;
        assert!(received == sent);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn datagrams_larger_than_the_device_carries_arrive_whole() -> Result<()> {
    let ([phone, proxy], sent) = (back_to_back()?, pattern(5000));
    for [app, site] in both_families() {
        phone.answer(Captured::new(Protocol::Udp, site, app, &sent))?;
        let mut seen = Vec::new();
        let take = |got: Captured<'_>| seen.push((got.inner, got.outer, got.payload == sent));
        timeout(Duration::from_secs(1), proxy.for_each_datagram(take))
            .await
            .ok();
        assert_eq!(seen, [(app, site, true)]);
    }
    Ok(())
}
