//! Links that fail in silence.

use anyhow::ensure;
use mpstack_lab::live::http::Transfer;
use mpstack_lab::live::testbed::{Direction, live_test};

use crate::support::*;

#[test]
fn a_download_survives_a_black_hole_on_either_link() {
    live_test(|| {
        for_each(
            product(MULTIPATH.into_iter().chain([OVER_UDP]), 0..2),
            |(pairing, cut)| {
                Setup::new(pairing).start()?.check(|rig| {
                    let (_web, mut http) = (rig.serve()?, rig.http()?);
                    rig.transfer_on(&mut http, Direction::Down, &[0, 1])?;
                    let mut is_cut = false;
                    http.get_while(4_000_000, |received| {
                        is_cut = is_cut || (received > 1_000_000 && rig.bed.cut(cut).is_ok());
                        true
                    })?;
                    ensure!(is_cut, "the link was never cut");
                    http.post(500_000)?;
                    rig.expect_no_protocol_errors()
                })
            },
        )
    });
}

#[test]
fn a_mended_link_is_used_again() {
    live_test(|| {
        for_each(product(OUR_CLIENT, 0..2), |(pairing, cut)| {
            Setup::behind_nat(pairing).start()?.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                rig.transfer_on(&mut http, Direction::Down, &[0, 1])?;
                rig.bed.cut(cut)?;
                http.get(3_000_000)?;
                http.post(3_000_000)?;
                rig.bed.mend(cut)?;
                rig.transfer_on_all(&mut http)
            })
        })
    });
}

#[test]
fn connections_open_while_the_first_link_is_a_black_hole() {
    live_test(|| {
        for_each(
            [TO_LINUX, DAEMONS, OVER_UDP, (End::Daemon, End::PlainTcp)],
            |pairing| {
                Setup::behind_nat(pairing).start()?.check(|rig| {
                    let _web = rig.serve()?;
                    rig.bed.cut(0)?;
                    (0..3).try_for_each(|_| Ok(rig.http()?.get(100_000)?))
                })
            },
        )
    });
}

#[test]
fn a_download_resumes_when_one_link_appears_after_the_other_has_gone() {
    live_test(|| {
        for_each(OUR_CLIENT, |pairing| {
            let setup = Setup::behind_nat(pairing);
            setup.start_after(|bed| bed.unplug(1))?.check(|rig| {
                let _web = rig.serve()?;
                let download = Transfer::download(rig.http()?)?;
                download.wait_for_more(500_000)?;
                rig.bed.unplug(0)?;
                std::thread::sleep(std::time::Duration::from_secs(1));
                rig.bed.plug(1)?;
                download.wait_for_more(2_000_000)?;
                download.stop()?;
                rig.expect_no_linux_errors()
            })
        })
    });
}

#[test]
fn a_stream_without_links_ends_in_an_error() {
    live_test(|| {
        for_each(CARRIERS, |pairing| {
            let setup = Setup {
                flags: "--timeout 2".into(),
                ..Setup::new(pairing)
            };
            setup.start()?.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                http.get(100_000)?;
                rig.bed.cut(0)?;
                rig.bed.cut(1)?;
                let kind = http.get(1).err().map(|error| error.kind());
                ensure!(
                    kind == Some(std::io::ErrorKind::ConnectionReset),
                    "it ended with {kind:?}"
                );
                Ok(())
            })
        })
    });
}
