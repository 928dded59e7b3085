//! The demo without namespaces or TUN: two daemons on loopback, on the UDP carrier.
//!
//! The client has no uplinks to choose from there. It reaches the server through one emulated link,
//! and the server announces the entrance of the other as a second address of its own.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::thread::{self, sleep};
use std::time::Instant;

use anyhow::{Result, bail};
use nix::errno::Errno;

use super::super::contender::Contender;
use super::super::trial::{Measurement, Trial};
use super::udp_links::UdpLink;
use crate::live::http::{HttpClient, HttpServer, Transfer};
use crate::live::testbed::{Namespace, Transport};
use crate::scenario::Scenario;
use crate::stats::millis;

const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

/// Runs a trial, and retries once if another trial took a port between our choosing it and the
/// daemon's binding it.
pub fn run(trial: &Trial, scenario: &Scenario, contender: &Contender) -> Result<Measurement> {
    let lost_port = |error: &anyhow::Error| {
        format!("{error:#}").contains(&format!("(os error {})", Errno::EADDRINUSE as i32))
    };
    match attempt(trial, scenario, contender) {
        Err(error) if lost_port(&error) => attempt(trial, scenario, contender),
        result => result,
    }
}

fn attempt(trial: &Trial, scenario: &Scenario, contender: &Contender) -> Result<Measurement> {
    let machine = Namespace::of_this_machine()?;
    let web = HttpServer::start(TcpListener::bind(ANY_PORT)?)?;
    let server = UdpSocket::bind(ANY_PORT)?.local_addr()?;
    let forward = TcpListener::bind(ANY_PORT)?.local_addr()?;

    let paths = scenario.paths.iter().enumerate();
    let paths = paths.filter(|&(path, _)| contender.only_path.is_none_or(|only| only == path));
    let entrance = |link: usize| SocketAddr::from(([127, 0, 0, 2 + link as u8], server.port()));
    let links = paths
        .enumerate()
        .map(|(link, (_, spec))| UdpLink::open(entrance(link), server, spec));
    let links = links.collect::<Result<Vec<_>, _>>()?;

    let announce: String = (1..links.len())
        .map(|link| format!(" --announce {}", entrance(link).ip()))
        .collect();
    let backend = web.address();
    let _server = machine.mpstackd(&format!(
        "server --carrier udp --expose {server}={backend}{announce}"
    ))?;
    let _client = machine.mpstackd(&format!(
        "client --carrier udp --forward {forward}={}",
        entrance(0)
    ))?;

    thread::scope(|scope| {
        for link in &links {
            scope.spawn(|| link.run());
        }
        let client = machine
            .connect(Transport::Tcp, forward)
            .map(HttpClient::new);
        let measured = client.and_then(|client| measure(trial, client));
        links.iter().for_each(UdpLink::stop);
        Ok(Measurement {
            path_bytes: links.iter().map(UdpLink::sent_down).collect(),
            ..measured?
        })
    })
}

fn measure(trial: &Trial, mut client: HttpClient) -> Result<Measurement> {
    match trial {
        Trial::Objects(objects) => {
            let mut times = Vec::new();
            for _ in 0..objects.warm + objects.count {
                let began = Instant::now();
                client.get(objects.size)?;
                times.push(millis(began.elapsed()));
                sleep(objects.gap);
            }
            Ok(Measurement::of_times(
                times.split_off(objects.warm as usize),
            ))
        }
        Trial::Bulk(bulk) => {
            let download = Transfer::download(client)?;
            sleep(bulk.duration / 5);
            let (started, before) = (Instant::now(), download.received());
            sleep(bulk.duration * 4 / 5);
            let megabits = (download.received() - before) as f64 * 8e-6;
            let goodput_mbit = Some(megabits / started.elapsed().as_secs_f64());
            download.stop()?;
            Ok(Measurement {
                goodput_mbit,
                ..Measurement::default()
            })
        }
        other => bail!("{other:?} needs network namespaces"),
    }
}
