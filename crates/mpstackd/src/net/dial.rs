//! Connecting to a host that may have several addresses, some of them dead (RFC 8305).

use std::{io, net::SocketAddr, pin::Pin, task::Poll, time::Duration};

use mpstack::{Options, Stack, Stream};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use super::tcp;

/// How long one address or link gets before the next is tried beside it.
pub const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn connect_tcp(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    connect_by(
        addresses,
        |to| async move { socket_for(to)?.connect(to).await },
    )
    .await
}

/// The same, where `connect` makes each attempt.
pub async fn connect_by<T, F: Future<Output = io::Result<T>>>(
    addresses: Vec<SocketAddr>,
    connect: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let connect = timeout(CONNECT_TIMEOUT, race(addresses, connect));
    connect.await.map_err(|_| io::ErrorKind::TimedOut)?
}

pub(super) fn socket_for(to: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if to.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    tcp::prepare(&socket2::SockRef::from(&socket))?;
    Ok(socket)
}

/// Links that lack the family of the address dialled use one of the other family. A name with
/// several addresses of one family may stand for several hosts, so those are tried apart.
pub async fn connect_multipath(
    stack: &Stack,
    addresses: Vec<SocketAddr>,
    options: Options,
) -> io::Result<Stream> {
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.iter().partition(|address| address.is_ipv4());
    let (hosts, twins) = if v4.len() >= v6.len() {
        (v4, v6)
    } else {
        (v6, v4)
    };
    let connect = |host| {
        let index = hosts.iter().position(|&other| other == host);
        let twin = twins.iter().cycle().nth(index.unwrap_or(0));
        stack.connect_with(host, options.clone().peer_addresses(twin.copied()))
    };
    race(hosts.clone(), connect).await
}

pub async fn race<T, F: Future<Output = io::Result<T>>>(
    addresses: Vec<SocketAddr>,
    connect: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let addresses = alternate_families(addresses).into_iter();
    staggered(addresses.take(MAX_ATTEMPTS).map(connect)).await
}

/// The first success. Each attempt starts when the one before has failed or had its head start.
pub(super) async fn staggered<T>(
    mut waiting: impl ExactSizeIterator<Item: Future<Output = io::Result<T>>>,
) -> io::Result<T> {
    let mut attempts = Vec::new();
    let mut error = io::Error::new(io::ErrorKind::HostUnreachable, "the name has no address");
    loop {
        attempts.extend(waiting.next().map(Box::pin));
        if attempts.is_empty() {
            return Err(error);
        }
        let finished = match waiting.len() {
            0 => Ok(first_finished(&mut attempts).await),
            _ => timeout(HEAD_START, first_finished(&mut attempts)).await,
        };
        match finished {
            Ok(Ok(connection)) => return Ok(connection),
            // A refusal says more than that the other family has no route.
            Ok(Err(newer)) if error.kind() != io::ErrorKind::ConnectionRefused => error = newer,
            _ => {}
        }
    }
}

async fn first_finished<F: Future>(attempts: &mut Vec<Pin<Box<F>>>) -> F::Output {
    std::future::poll_fn(|cx| {
        for index in 0..attempts.len() {
            if let Poll::Ready(outcome) = attempts[index].as_mut().poll(cx) {
                attempts.remove(index);
                return Poll::Ready(outcome);
            }
        }
        Poll::Pending
    })
    .await
}

fn alternate_families(mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    for index in 1..addresses.len() {
        let previous = addresses[index - 1].is_ipv4();
        if let Some(other) = addresses[index..]
            .iter()
            .position(|next| next.is_ipv4() != previous)
        {
            addresses[index..=index + other].rotate_right(1);
        }
    }
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_dead_family_does_not_hide_the_live_one() {
        let mut addresses = vec!["[2001:db8::1]:80".parse().unwrap(); 20];
        addresses.push("192.0.2.1:80".parse().unwrap());
        let connect = |address: SocketAddr| async move {
            if address.is_ipv6() {
                std::future::pending::<()>().await;
            }
            Ok(address)
        };
        let winner = timeout(Duration::from_secs(30), race(addresses, connect)).await;
        assert!(winner.unwrap().unwrap().is_ipv4());
    }
}
