//! What came before a FIN arrives, however slow the link or the reader.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpStream},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use mpstack_lab::live::{
    http::{check_pattern, pattern},
    testbed::{Link, live_test},
};

use crate::{
    rig::{Rig, in_parallel, reset_when_acknowledged},
    ways::{WAYS, Way, Ways},
};

fn send(mut stream: &TcpStream, size: u64) -> Result<()> {
    let mut sent = 0;
    while sent < size {
        sent += stream.write(pattern(sent, size - sent))? as u64;
    }
    Ok(stream.shutdown(Shutdown::Write)?)
}

fn receive(mut stream: &TcpStream, size: u64) -> Result<()> {
    let mut received = Vec::new();
    let end = stream.read_to_end(&mut received);
    let len = received.len() as u64;
    ensure!(
        end.is_ok() && len == size,
        "{end:?} after {len} of {size} bytes"
    );
    Ok(check_pattern(0, &received)?)
}

/// Runs `case` with a sender and a reader, in both directions of each way at once.
fn each_way(ways: &Ways, case: impl Fn(TcpStream, TcpStream) -> Result<()> + Sync) -> Result<()> {
    let mut cases = Vec::new();
    for (way, direction) in WAYS
        .into_iter()
        .flat_map(|way| [(way, "up"), (way, "down")])
    {
        cases.push((way, direction, ways.pair(way)?));
    }
    let cases = cases.into_iter().map(|(way, direction, [near, far])| {
        let ends = if direction == "up" {
            (near, far)
        } else {
            (far, near)
        };
        (way, direction, std::sync::Mutex::new(Some(ends)))
    });
    in_parallel(cases, |(_, _, ends): &(Way, _, _)| {
        let (sender, reader) = ends.lock().unwrap().take().unwrap();
        case(sender, reader)
    })
}

/// Keeps what a paused reader has not read in the daemons, and not in its own kernel.
fn shrink_receive_buffers(rig: &Rig) -> Result<()> {
    let hosts = [rig.lan(), rig.bed.client(), rig.bed.server()];
    hosts
        .iter()
        .try_for_each(|host| host.set_sysctl("net.ipv4.tcp_rmem", "4096 16384 16384"))
}

/// A sender that has closed forgets its socket after a minute, and then resets our keepalive.
#[test]
fn a_reset_after_the_fin_takes_nothing_from_a_slow_link() {
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(0.6, 20), Link::emulated(0.3, 40)])?;
        each_way(&Ways::start(&rig, "")?, |sender, reader| {
            let sending = thread::spawn(|| {
                send(&sender, 60_000)?;
                reset_when_acknowledged(sender)
            });
            receive(&reader, 60_000)?;
            sending.join().unwrap()
        })
    });
}

#[test]
fn a_reset_after_the_fin_takes_nothing_from_a_paused_reader() {
    live_test(|| {
        let rig = Rig::new()?;
        shrink_receive_buffers(&rig)?;
        each_way(&Ways::start(&rig, "")?, |sender, mut reader| {
            send(&sender, 100_000)?;
            reset_when_acknowledged(sender)?;
            // Neither does a word from the reader, which has nowhere to go.
            reader.write_all(b"thanks")?;
            // Past the time after which bytes without a FIN behind them are given up.
            thread::sleep(Duration::from_secs(11));
            receive(&reader, 100_000)
        })
    });
}

#[test]
fn a_half_closed_reader_resumes_after_every_timer_has_run_out() {
    live_test(|| {
        let rig = Rig::new()?;
        shrink_receive_buffers(&rig)?;
        for host in [rig.bed.client(), rig.bed.server()] {
            host.set_sysctl("net.ipv4.tcp_wmem", "4096 262144 262144")?;
            host.set_sysctl("net.ipv4.tcp_orphan_retries", "1")?;
        }
        let ways = Ways::start(&rig, "--timeout 2")?;
        // The tail waits in a kernel socket, or in a stream whose flow is over.
        in_parallel([100_000, 3_000_000], |&size| {
            each_way(&ways, |sender, reader| {
                reader.shutdown(Shutdown::Write)?;
                let sending = thread::spawn(move || send(&sender, size).map(|()| sender));
                thread::sleep(Duration::from_secs(5));
                receive(&reader, size)?;
                sending.join().unwrap().map(drop)
            })
        })
    });
}

#[test]
fn a_peer_that_only_writes_learns_that_nobody_reads() {
    live_test(|| {
        let rig = Rig::new()?;
        shrink_receive_buffers(&rig)?;
        each_way(&Ways::start(&rig, "")?, |sender, mut writer| {
            send(&sender, 100_000)?;
            reset_when_acknowledged(sender)?;
            let start = std::time::Instant::now();
            while start.elapsed() < 2 * crate::rig::PATIENCE {
                match writer.write(&[0; 10_000]) {
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Ok(()),
                    _ => thread::sleep(Duration::from_millis(50)),
                }
            }
            anyhow::bail!("it still writes")
        })
    });
}
