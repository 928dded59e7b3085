//! Buffers follow a flow's share of the links.

use std::{io::Write, thread, time::Duration};

use mpstack_lab::live::{
    http::{HttpClient, pattern},
    testbed::{Link, Transport, live_test, raise_descriptor_limit},
};
use socket2::SockRef;

use crate::rig::{Rig, WEB};

#[test]
fn an_uploader_on_slow_links_is_at_most_three_seconds_ahead() {
    const BYTES_PER_SECOND: u64 = 230_000;
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(1.0, 20), Link::emulated(1.0, 40)])?;
        let _server = rig.server("--allow 10.9.0.2")?;
        let _client = rig.client("--warm 1 --transparent lan0")?;
        rig.warmed(1)?;
        let mut upload = (rig.lan()).connect(Transport::Tcp, "10.9.0.2:8000".parse()?)?;
        SockRef::from(&upload).set_send_buffer_size(32_000)?;
        upload.write_all(b"POST / HTTP/1.1\r\nContent-Length: 100000000\r\n\r\n")?;
        let mut sent = 0;
        while rig.web.uploaded_bytes() < 3 * BYTES_PER_SECOND {
            sent += upload.write(pattern(sent, 8192))? as u64;
            let ahead = sent - rig.web.uploaded_bytes();
            assert!(ahead <= 3 * BYTES_PER_SECOND, "{ahead} bytes ahead");
        }
        Ok(())
    });
}

#[test]
fn stopped_readers_cost_a_fixed_amount_each_and_hold_up_nobody() {
    const READERS: u64 = 300;
    /// As `docs/daemon.md` states it.
    const FIXED_COST: u64 = 128 << 10;
    live_test(|| {
        raise_descriptor_limit()?;
        let rig = Rig::new()?;
        let daemons = [rig.server("--max-memory 8")?, rig.client("--max-memory 8")?];
        rig.fetch(1_000_000)?;
        let before = [daemons[0].resident_bytes()?, daemons[1].resident_bytes()?];
        let stop = |_| {
            let mut reader = HttpClient::new(rig.socks(WEB)?);
            reader.request(100_000_000)?;
            anyhow::Ok(reader)
        };
        let _readers = (0..READERS).map(stop).collect::<Result<Vec<_>, _>>()?;
        // Until every buffer is full.
        let carried = || {
            (0..2)
                .map(|path| rig.bed.uplink_bytes(path).unwrap().received)
                .sum::<u64>()
        };
        let mut last = 0;
        while carried() > last + 100_000 {
            last = carried();
            thread::sleep(Duration::from_millis(500));
        }
        for (daemon, before) in daemons.iter().zip(before) {
            let grown = daemon.resident_bytes()?.saturating_sub(before);
            assert!(grown < (8 << 20) + READERS * FIXED_COST, "{grown}");
        }
        rig.fetch(5_000_000)
    });
}
