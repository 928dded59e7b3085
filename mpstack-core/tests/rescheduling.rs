//! Rescheduling only rewrites tags: it allocates nothing, and payload leaves from where it was written.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use mpstack_core::{Checksum, ConnectionConfig, Endpoint, EndpointConfig, Instant, LocalAddress};
use mpstack_sched::{Backlog, Scheduler, SchedulerFactory, View};

/// Moves the whole backlog to the other path at every call.
struct Fickle(Arc<AtomicUsize>);

impl Scheduler for Fickle {
    fn name(&self) -> &str {
        "fickle"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        let calls = self.0.fetch_add(1, Ordering::Relaxed);
        backlog.untag_all();
        backlog.tag(view.paths[calls % view.paths.len()].id, u64::MAX);
    }
}

/// Carries packets, and returns those with payload as (source, address of the payload).
fn carry(from: &mut Endpoint, to: &mut Endpoint) -> Vec<(std::net::IpAddr, *const u8)> {
    let mut payloads = Vec::new();
    while let Some(burst) = from.poll_transmit(Instant::ZERO) {
        payloads.extend(
            burst
                .payload()
                .map(|slice| (burst.source().ip(), slice.as_ptr())),
        );
        for index in 0..burst.segment_count() {
            let mut packet = Vec::new();
            burst.write_segment(index, &mut packet);
            to.handle_packet(Instant::ZERO, &packet, Checksum::Verify);
        }
    }
    payloads
}

#[test]
fn rescheduling_copies_no_payload_and_allocates_nothing() {
    let (now, address) = (Instant::ZERO, "192.0.2.1:80".parse().unwrap());
    let mut server = Endpoint::new(EndpointConfig::default(), [1; 32]);
    server.listen(address, ConnectionConfig::default()).unwrap();
    let mut client = Endpoint::new(EndpointConfig::default(), [2; 32]);
    for ip in ["198.51.100.1", "203.0.113.1"] {
        client.add_address(now, LocalAddress::new(ip.parse().unwrap()));
    }
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let fickle = SchedulerFactory::new(move || Box::new(Fickle(counted.clone())));
    let id = client
        .connect(
            now,
            address,
            ConnectionConfig::default().scheduler(fickle).pacing(false),
        )
        .unwrap();
    for _ in 0..4 {
        carry(&mut client, &mut server);
        carry(&mut server, &mut client);
    }

    let data = Bytes::from(vec![7; 1_000_000]);
    assert_eq!(
        client
            .stream(now, id)
            .unwrap()
            .write_bytes(&mut data.clone()),
        Ok(data.len())
    );
    let mut payloads = carry(&mut client, &mut server);

    // Both windows are full now, and each declaration makes the scheduler run without anything leaving.
    let mut reschedule = || {
        client.stream(now, id).unwrap().declare_object(0).unwrap();
        assert!(client.poll_transmit(now).is_none());
    };
    // The queue of declarations grows by doubling, so this leaves room for the next thousand.
    (0..1025).for_each(|_| reschedule());
    let calls_before = calls.load(Ordering::Relaxed);
    let allocations = allocation_counter::measure(|| (0..1000).for_each(|_| reschedule()));
    assert_eq!(calls.load(Ordering::Relaxed) - calls_before, 1000);
    assert_eq!(allocations.count_total, 0);

    while client.stream(now, id).unwrap().unacknowledged() > 0 {
        carry(&mut server, &mut client);
        let sent = carry(&mut client, &mut server);
        if sent.is_empty() {
            break;
        }
        payloads.extend(sent);
    }
    assert!(
        payloads
            .iter()
            .all(|(_, payload)| data.as_ptr_range().contains(payload))
    );
    assert!(payloads.len() > 10 && payloads.iter().any(|(source, _)| *source != payloads[0].0));
}
