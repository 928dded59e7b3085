//! The server as a household's NAT: who gets in, and from which address answers leave.

use std::{net::SocketAddr, thread, time::Duration};

use mpstack_lab::live::{
    http::{HttpClient, HttpServer},
    testbed::{Transport, live_test},
};

use crate::{rig::*, udp::*};

#[test]
fn strangers_reach_only_the_devices_that_are_named() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.add_device("10.7.0.3")?;
        let _daemons = start(&rig, "", "--transparent lan0 --open-nat 10.7.0.3")?;
        let phone = bind(rig.lan(), "10.7.0.2:5060")?;
        let console = bind(rig.lan(), "10.7.0.3:3074")?;
        let stranger = bind(rig.bed.router(), "10.9.0.1:0")?;
        let at_phone = outside(&phone, ECHO, 10)?;
        stranger.send_to(b"ring", at_phone)?;
        stranger.send_to(b"play", outside(&console, ECHO, 10)?)?;
        assert!(hears(&console, b"play", PATIENCE).is_some());
        assert_eq!(hears(&phone, b"ring", BRIEFLY), None);

        phone.send_to(b"call me", stranger.local_addr()?)?;
        assert_eq!(hears(&stranger, b"call me", PATIENCE), Some(at_phone));
        stranger.send_to(b"ring", at_phone)?;
        assert!(hears(&phone, b"ring", PATIENCE).is_some());
        Ok(())
    });
}

#[test]
fn a_households_devices_reach_each_others_outside_ports() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.add_device("10.7.0.3")?;
        serve_echo(rig.bed.router(), "10.9.0.1:7")?;
        let _server = rig.server("--allow 10.9.0.1")?;
        let _client = rig.client(TRANSPARENT)?;
        let [first, second] = ["10.7.0.2:0", "10.7.0.3:0"].map(|at| bind(rig.lan(), at).unwrap());
        let at_first = outside(&first, "10.9.0.1:7", 10)?;
        first.send_to(b"hello", outside(&second, "10.9.0.1:7", 10)?)?;
        assert_eq!(hears(&second, b"hello", PATIENCE), Some(at_first));
        Ok(())
    });
}

#[test]
fn a_port_that_one_key_may_publish_is_never_lent_to_another() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.keygen("south")?;
        let server = rig.bed.server();
        serve_echo(server, ECHO)?;
        server.set_sysctl("net.ipv4.ip_local_port_range", "40000 40199")?;
        let config = "role = 'server'\nlisten = '10.9.0.2:4500'\nkey_file = 'key'\nallow = '10.9.0.2'\n\
                      [[client]]\nname = 'south'\nkey_file = 'south'\nports = '40000-40099'";
        let _daemons = (
            rig.run(server, "server.toml", config)?,
            rig.client(TRANSPARENT)?,
        );
        for _ in 0..30 {
            let port = outside(&bind(rig.lan(), "0.0.0.0:0")?, ECHO, 10)?.port();
            assert!(!(40_000..40_100).contains(&port), "{port}");
        }
        Ok(())
    });
}

#[test]
fn a_published_port_answers_from_the_address_that_was_asked() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.bed.server().ip("address add 10.9.0.3/24 dev eth0")?;
        serve_echo(rig.lan(), "10.7.0.2:7")?;
        let _server = rig.daemon(
            rig.bed.server(),
            "server --listen 0.0.0.0:4500 --ports 8100",
        )?;
        let _client = rig.client("--publish 8100/udp=10.7.0.2:7")?;
        for address in ["10.9.0.3:8100", "10.9.0.2:8100"] {
            outside(&bind(rig.bed.router(), "0.0.0.0:0")?, address, 10)?;
        }
        Ok(())
    });
}

/// As in the large clouds, where the server's public address is on none of its interfaces.
#[test]
fn a_lan_reaches_its_server_at_an_address_that_the_provider_translates() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.make_router()?;
        rig.bed.router().nft(
            "table ip cloud { chain c { type nat hook prerouting priority -100; \
             iifname \"port*\" ip daddr 203.0.113.7 dnat to 10.9.0.2; }; }",
        )?;
        serve_echo(rig.lan(), "10.7.0.2:7")?;
        let _home = HttpServer::start(rig.lan().listen(Transport::Tcp, "10.7.0.2:80".parse()?)?)?;
        let _server = rig.server("--ports 8100")?;
        let _client = rig.daemon(
            rig.bed.client(),
            "client --server 203.0.113.7:4500 --transparent lan0 --admin 9100 \
             --publish 8100=10.7.0.2:80 --publish 8100/udp=10.7.0.2:7",
        )?;
        rig.client_until(|status| (0..2).all(|port| status["published"][port]["state"] == "up"))?;
        for port in [8000, 8100] {
            let address = SocketAddr::from(([203, 0, 113, 7], port));
            HttpClient::new(rig.lan().connect(Transport::Tcp, address)?).get(10_000)?;
        }
        outside(&bind(rig.lan(), "0.0.0.0:0")?, "203.0.113.7:8100", 10).map(drop)
    });
}

#[test]
fn a_call_keeps_its_outside_address_for_as_long_as_its_server_lives() {
    live_test(|| {
        let rig = Rig::new()?;
        let [mut first, _client] = start(&rig, "", "--transparent lan0 --server 10.9.0.2:4501")?;
        let second = format!("server --listen 10.9.0.2:4501 {ALLOW}");
        let _second = rig.daemon(rig.bed.server(), &second)?;
        let is_at = |server: &'static str| {
            move |status: &serde_json::Value| {
                status["tunnel"]["server"] == server && status["datagrams"]["state"] == "udp"
            }
        };
        rig.client_until(|status| status["tunnel"]["servers"][1]["state"] == "up")?;
        let call = bind(rig.lan(), "0.0.0.0:0")?;
        let at_first = outside(&call, ECHO, 160)?;

        (0..2).try_for_each(|path| rig.bed.cut(path))?;
        rig.client_until(|status| status["tunnel"]["servers"][0]["state"] == "down")?;
        (0..2).try_for_each(|path| rig.bed.mend(path))?;
        rig.client_until(is_at("10.9.0.2:4500"))?;
        assert_eq!(outside(&call, ECHO, 160)?, at_first);

        first.terminate()?;
        rig.client_until(is_at("10.9.0.2:4501"))?;
        let at_second = outside(&call, ECHO, 160)?;
        let _returned = rig.server(ALLOW)?;
        rig.client_until(is_at("10.9.0.2:4500"))?;
        thread::sleep(Duration::from_secs(1));
        assert_eq!(outside(&call, ECHO, 160)?, at_second);
        Ok(())
    });
}

#[test]
fn a_call_comes_in_over_metered_links_whose_nat_soon_forgets() {
    live_test(|| {
        let rig = Rig::new()?;
        for timeout in ["udp_timeout", "udp_timeout_stream"] {
            let key = format!("net.netfilter.nf_conntrack_{timeout}");
            rig.bed.router().set_sysctl(&key, "30")?;
        }
        let _daemons = start(&rig, "", "--transparent lan0 --warm 1 --path wan*,metered")?;
        let (phone, exchange) = (
            bind(rig.lan(), "0.0.0.0:5060")?,
            bind(rig.bed.server(), "10.9.0.2:5060")?,
        );
        let at_phone = outside(&phone, ECHO, 10)?;
        phone.send_to(b"register", exchange.local_addr()?)?;
        thread::sleep(Duration::from_secs(40));
        exchange.send_to(b"invite", at_phone)?;
        assert!(hears(&phone, b"invite", Duration::from_secs(1)).is_some());
        Ok(())
    });
}

#[test]
fn datagrams_that_the_server_declines_do_not_leave_outside_the_tunnel() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.make_router()?;
        let _daemons = start(&rig, "--datagrams off", TRANSPARENT)?;
        rig.client_until(|status| status["datagrams"]["state"] == "declined")?;
        let (socket, world) = (
            bind(rig.lan(), "0.0.0.0:0")?,
            bind(rig.bed.server(), "10.9.0.2:9")?,
        );
        socket.connect(world.local_addr()?)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.send(b"secret")?;
        let error = socket.recv(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused);
        assert_eq!(hears(&world, b"secret", BRIEFLY), None);
        Ok(())
    });
}
