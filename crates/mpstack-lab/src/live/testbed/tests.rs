use std::net::SocketAddr;
use std::time::Instant;

use super::*;
use crate::live::http::{HttpClient, HttpServer};

fn serve(bed: &Testbed, transport: Transport, family: Family) -> Result<HttpServer> {
    let address = SocketAddr::new(server_ip(family), 80);
    Ok(HttpServer::start(bed.server().listen(transport, address)?)?)
}

#[test]
fn linux_mptcp_uses_both_links_through_nat() {
    live_test(|| {
        for family in Family::ALL {
            let link = Link::emulated(50.0, 10);
            let bed = Testbed::builder()
                .path(link.clone())
                .path(link)
                .nat(true)
                .build()?;
            bed.prepare_linux_client(family)?;
            bed.prepare_linux_server()?;
            let web = serve(&bed, Transport::Mptcp, family)?;
            let mut client =
                HttpClient::new(bed.client().connect(Transport::Mptcp, web.address())?);
            let started = Instant::now();
            client.get(2_000_000)?;
            assert!(
                started.elapsed() > Duration::from_millis(170),
                "faster than the links"
            );

            let [first, second] = [0, 1].map(|path| bed.traffic(path, Direction::Down).unwrap());
            assert!(first.multipath > 50_000 && second.multipath > 50_000);
            let all = first + second;
            assert!(
                (2_000_000..2_000_100).contains(&(all.multipath - all.duplicate)),
                "{all:?}"
            );
            assert_eq!(bed.server().mptcp_counters()?.errors(), []);
            assert_eq!(bed.wrong_source_packets()?, 0);
        }
        Ok(())
    });
}

#[test]
fn cuts_and_wrong_sources_are_silent() {
    live_test(|| {
        let bed = Testbed::builder()
            .path(Link::Veth)
            .path(Link::emulated(10.0, 1))
            .build()?;
        let web = serve(&bed, Transport::Tcp, Family::V4)?;
        let times_out = |source: usize, through: usize| -> Result<bool> {
            let socket = bed.client().socket(Transport::Tcp, web.address().ip())?;
            socket.bind(&SocketAddr::new(client_ip(source, Family::V4), 0).into())?;
            socket.bind_device(Some(uplink(through).as_bytes()))?;
            let result = socket.connect_timeout(&web.address().into(), Duration::from_millis(200));
            Ok(result.is_err_and(|error| error.kind() == std::io::ErrorKind::TimedOut))
        };
        for path in 0..2 {
            bed.cut(path)?;
            assert!(times_out(path, path)?);
            bed.mend(path)?;
            HttpClient::new(bed.client().connect_through(&uplink(path), web.address())?).post(9)?;
        }
        assert!(times_out(1, 0)?);
        assert!(bed.wrong_source_packets()? > 0);
        Ok(())
    });
}

#[test]
fn processes_end_with_their_handle() {
    live_test(|| {
        let sleeper = Namespace::new()?.spawn("sleep", &["600"])?;
        let entry = format!("/proc/{}", sleeper.id());
        assert!(std::fs::exists(&entry)?);
        drop(sleeper);
        assert!(!std::fs::exists(&entry)?);
        Ok(())
    });
}
