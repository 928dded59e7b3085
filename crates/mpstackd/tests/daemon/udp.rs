//! Echoes and askers for the tests of datagrams.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use mpstack_lab::live::testbed::{Namespace, Process};
use serde_json::Value;
use socket2::{Domain, Protocol, Socket, Type};

use crate::rig::{PATIENCE, Rig};

pub const ECHO: &str = "10.9.0.2:7";
pub const ECHO_V6: &str = "[fd00:9::2]:7";
pub const ALLOW: &str = "--allow 10.9.0.0/24 --allow fd00:9::/64";
pub const TRANSPARENT: &str = "--transparent lan0";
pub const BRIEFLY: Duration = Duration::from_millis(300);

pub fn bind(host: &Namespace, address: &str) -> Result<UdpSocket> {
    let socket = host.enter(|| UdpSocket::bind(address))??;
    socket.set_read_timeout(Some(BRIEFLY))?;
    Ok(socket)
}

fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

/// Answers each datagram with a line that names its source, and then itself. Ends once it is idle.
pub fn serve_echo(host: &Namespace, address: &str) -> Result<()> {
    let socket = bind(host, address)?;
    socket.set_read_timeout(Some(4 * PATIENCE))?;
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let line = format!("{}\n", canonical(from));
            socket
                .send_to(&[line.as_bytes(), &buffer[..length]].concat(), from)
                .ok();
        }
    });
    Ok(())
}

/// The source that the echo saw, and the payload.
pub fn read_echo(answer: &[u8]) -> Result<(SocketAddr, &[u8])> {
    let end = answer
        .iter()
        .position(|&byte| byte == b'\n')
        .context("no line")?;
    Ok((str::from_utf8(&answer[..end])?.parse()?, &answer[end + 1..]))
}

/// Sends until an answer with that `ending` comes, and returns that with its source.
pub fn ask(
    socket: &UdpSocket,
    to: SocketAddr,
    datagram: &[u8],
    ending: &[u8],
) -> Result<(Vec<u8>, SocketAddr)> {
    let (started, mut answer) = (Instant::now(), vec![0; 1 << 16]);
    while started.elapsed() < PATIENCE {
        socket.send_to(datagram, to)?;
        while let Ok((length, from)) = socket.recv_from(&mut answer) {
            if answer[..length].ends_with(ending) {
                return Ok((answer[..length].to_vec(), canonical(from)));
            }
        }
    }
    bail!("{to} never answered")
}

/// Has `size` bytes echoed, and returns the source that the echo saw.
pub fn outside(socket: &UdpSocket, to: &str, size: usize) -> Result<SocketAddr> {
    let mut payload = vec![0; size];
    getrandom::fill(&mut payload)?;
    let (answer, from) = ask(socket, to.parse()?, &payload, &payload)?;
    let (seen, echoed) = read_echo(&answer)?;
    ensure!(
        from == to.parse()? && echoed == payload,
        "a wrong answer from {from}"
    );
    Ok(seen)
}

pub fn is_bonded(seen: SocketAddr) -> bool {
    ["10.9.0.2", "fd00:9::2", "127.0.0.1"].contains(&&*seen.ip().to_string())
}

pub fn ping(host: &Namespace, to: &str, size: usize) -> Result<()> {
    let to = SocketAddr::new(to.parse::<IpAddr>()?, 0);
    let (protocol, request, reply) = match to {
        SocketAddr::V4(_) => (Protocol::ICMPV4, 8, 0),
        SocketAddr::V6(_) => (Protocol::ICMPV6, 128, 129),
    };
    host.set_sysctl("net.ipv4.ping_group_range", "0 0")?;
    let socket =
        host.enter(|| Socket::new(Domain::for_address(to), Type::DGRAM, Some(protocol)))??;
    socket.set_read_timeout(Some(BRIEFLY))?;
    let rest = [vec![0, 9], vec![0x5a; size]].concat();
    let (answer, from) = ask(
        &socket.into(),
        to,
        &[&[request, 0, 0, 0, 0, 0], &rest[..]].concat(),
        &rest,
    )?;
    ensure!(answer[0] == reply && answer.len() == 8 + size && from.ip() == to.ip());
    Ok(())
}

pub fn count(status: &Value, name: &str) -> u64 {
    status["datagrams"]["counts"][name].as_u64().unwrap_or(0)
}

pub fn start(rig: &Rig, server: &str, client: &str) -> Result<[Process; 2]> {
    serve_echo(rig.bed.server(), "[::]:7")?;
    Ok([
        rig.server(&format!("{ALLOW} {server}"))?,
        rig.client(client)?,
    ])
}

/// Whether a datagram with this payload arrives within `patience`, and from where.
pub fn hears(socket: &UdpSocket, payload: &[u8], patience: Duration) -> Option<SocketAddr> {
    let (started, mut datagram) = (Instant::now(), [0; 2000]);
    while started.elapsed() < patience {
        if let Ok((length, from)) = socket.recv_from(&mut datagram)
            && datagram[..length] == *payload
        {
            return Some(canonical(from));
        }
    }
    None
}
