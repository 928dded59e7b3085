//! The connections that are kept ready.

use std::{thread, time::Duration};

use mpstack_lab::live::{http::HttpClient, testbed::live_test};

use crate::rig::{Rig, WEB, in_parallel, status};

const NO_HANDSHAKES: &str = "table inet closed { chain in { type filter hook forward priority 0; tcp flags & (syn | ack) == syn reject with tcp reset; }; }";

#[test]
fn a_burst_of_flows_needs_no_handshake() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("")?);
        rig.warmed(40)?;
        rig.bed.router().nft(NO_HANDSHAKES)?;
        let flows: Vec<_> = (0..40).map(|_| rig.socks(WEB)).collect::<Result<_, _>>()?;
        in_parallel(flows, |flow| {
            Ok(HttpClient::new(flow.try_clone()?).get(30_000)?)
        })
    });
}

#[test]
fn connections_that_fell_back_are_replaced_once_they_could_bond() {
    live_test(|| {
        let rig = Rig::new()?;
        let strip = "table inet strip { chain c { type filter hook forward priority 0; reset tcp option mptcp; }; }";
        rig.bed.router().nft(strip)?;
        let (_server, _client) = (rig.server("")?, rig.client("--warm 4")?);
        rig.client_until(|status| status["tunnel"]["warm"] == 4)?;

        rig.bed.router().nft("delete table inet strip")?;
        // A plain one serves, and the one that takes its place shows that the links are clean.
        let mut first = HttpClient::new(rig.socks(WEB)?);
        first.get(100_000)?;
        rig.warmed(4)?;
        let flows = [rig.socks(WEB)?, rig.socks(WEB)?];
        rig.bed.unplug(0)?;
        flows
            .into_iter()
            .try_for_each(|flow| Ok(HttpClient::new(flow).get(100_000)?))
    });
}

#[test]
fn a_spare_that_cannot_be_dialled_costs_no_warm_connection() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("--warm 4")?);
        rig.warmed(4)?;
        // Requests for a flow go unheard for a while, though the shorter pings pass.
        rig.bed.router().nft(NO_HANDSHAKES)?;
        rig.bed.router().nft("table inet long { chain c { type filter hook forward priority 0; tcp dport 4500 meta length > 200 drop; }; }")?;
        let unresolvable = format!("{}.invalid:80", "a".repeat(200));
        let code = thread::scope(|scope| {
            let flow = scope.spawn(|| rig.socks_reply(&unresolvable));
            thread::sleep(Duration::from_secs(3));
            rig.bed.router().nft("delete table inet long")?;
            flow.join().unwrap()
        })?;
        // Only the server can have given this reply.
        assert_eq!(code.0, 4);
        assert_eq!(status(rig.bed.client())?["tunnel"]["warm"], 4);
        Ok(())
    });
}
