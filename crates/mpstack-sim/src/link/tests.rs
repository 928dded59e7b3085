use super::*;

/// A 1,514-byte frame takes exactly 1 ms at this rate.
const FRAME_PER_MS: f64 = 12.112;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Each packet with its arrival, to the nearest millisecond.
fn drain(link: &mut Link<u32>) -> Vec<(u32, u64)> {
    let mut arrivals = Vec::new();
    while let Some(now) = link.next_wake() {
        while let Some(packet) = link.receive(now) {
            arrivals.push((packet, (now.as_secs_f64() * 1e3).round() as u64));
        }
    }
    arrivals
}

fn burst(config: LinkConfig, packets: u32) -> Link<u32> {
    let mut link = Link::new(config, 1);
    for packet in 0..packets {
        link.send(Duration::ZERO, packet, 1500);
    }
    link
}

fn roomy() -> LinkConfig {
    LinkConfig::new(FRAME_PER_MS).queue_packets(100_000)
}

#[test]
fn rate_counts_whole_frames() {
    let arrivals = drain(&mut burst(roomy().delay(ms(10)), 1000));
    assert_eq!((arrivals[0], arrivals[999]), ((0, 11), (999, 1010)));
}

#[test]
fn full_queue_drops_the_tail() {
    let config = LinkConfig::new(FRAME_PER_MS).queue(Duration::from_micros(2500));
    let mut link = burst(config, 10);
    assert_eq!(link.queue_len(Duration::ZERO), 3);
    assert_eq!(drain(&mut link), [(0, 1), (1, 2), (2, 3)]);
    assert_eq!(link.stats().overflowed, 7);
}

#[test]
fn new_rate_applies_to_queued_packets() {
    let mut link = burst(roomy(), 3);
    link.reconfigure(Duration::ZERO, |link| link.rate(FRAME_PER_MS / 10.0));
    assert_eq!(drain(&mut link), [(0, 1), (1, 11), (2, 21)]);
}

#[test]
fn cut_swallows_everything_until_mended() {
    let mut link = burst(roomy(), 3);
    link.cut();
    assert!(!link.send(ms(1), 3, 1500));
    link.mend();
    assert!(link.send(ms(2), 4, 1500));
    assert_eq!(drain(&mut link), [(4, 3)]);
    assert_eq!(link.stats().black_holed, 4);
}

#[test]
fn faults_happen_at_their_rates_and_repeat_with_the_seed() {
    let run = |config: LinkConfig| drain(&mut burst(config, 10_000));
    assert!((8900..9100).contains(&run(roomy().loss(0.1)).len()));
    assert!((10_900..11_100).contains(&run(roomy().duplicate(0.1)).len()));
    let reordered = run(roomy().reorder(0.1, ms(20)));
    assert!(reordered.len() == 10_000 && !reordered.is_sorted());
    assert_eq!(reordered, run(roomy().reorder(0.1, ms(20))));
}

#[test]
fn jitter_keeps_order_and_has_the_stated_deviation() {
    let config = roomy().delay(ms(100)).jitter(ms(10));
    assert!(drain(&mut burst(config.clone(), 1000)).is_sorted());

    let mut link = Link::new(config, 1);
    let mut squares = 0.0;
    for second in 0..2000 {
        link.send(ms(second * 1000), 0, 1500);
        squares += ((drain(&mut link)[0].1 - second * 1000) as f64 - 101.0).powi(2);
    }
    assert!((9.5..10.5).contains(&(squares / 2000.0).sqrt()));
}

#[test]
fn trace_loops_shares_opportunities_and_forgets_unused_ones() {
    let trace: Trace = "2\n2\n10\n".parse().unwrap();
    assert_eq!(trace.mean_mbit(), 3.6);
    let config = LinkConfig::from_trace(trace.clone(), Duration::ZERO);
    let mut link = burst(config, 4);
    assert_eq!(drain(&mut link), [(0, 2), (1, 2), (2, 10), (3, 12)]);
    for packet in 0..3 {
        link.send(ms(40), packet, 700);
    }
    assert_eq!(drain(&mut link), [(0, 40), (1, 40), (2, 42)]);

    let mut shifted = burst(LinkConfig::from_trace(trace, ms(3)), 2);
    assert_eq!(drain(&mut shifted), [(0, 7), (1, 9)]);
}

#[test]
fn trace_text_is_read_as_people_save_it() {
    let plain: Trace = "1\n25\n".parse().unwrap();
    assert_eq!("\u{feff}1\r\n\r\n 25.0 ".parse(), Ok(plain.clone()));
    assert_eq!("\"1\",\n2.500e+01\n".parse(), Ok(plain));
    for (text, line, cause) in [
        ("\n", 1, "empty"),
        ("5\n\n4\n", 3, "not sorted"),
        ("0\n0\n", 2, "no length"),
        ("1\n2.5\n", 2, "whole number"),
        ("-1\n", 1, "whole number"),
    ] {
        let error = text.parse::<Trace>().unwrap_err();
        assert!(error.line == line && error.cause.contains(cause), "{error}");
    }
}

#[test]
fn policer_passes_its_bucket_and_then_its_rate() {
    let config = roomy().rate(1000.0).policer(FRAME_PER_MS / 4.0, 100 * 1514);
    assert_eq!(config.sustained_mbit(), FRAME_PER_MS / 4.0);
    let mut link = burst(config, 150);
    assert_eq!((link.stats().policed, link.stats().offered), (50, 150));
    let passed = (1..=1001).filter(|&at| link.send(ms(at), 0, 1500)).count();
    assert_eq!(passed, 250);
    // However long the pause, the bucket holds no more than its size.
    let passed = (0..500).filter(|_| link.send(ms(60_000), 0, 1500)).count();
    assert_eq!(passed, 100);
}

#[test]
fn grants_bunch_frames_and_keep_the_rate() {
    let arrivals = drain(&mut burst(roomy().grants(ms(5)), 1000));
    let bunches: Vec<_> = arrivals.chunk_by(|a, b| a.1 == b.1).collect();
    let inner = &bunches[1..bunches.len() - 1];
    assert!(inner.iter().all(|bunch| bunch.len() == 5));
    assert!(arrivals.is_sorted() && (1000..=1005).contains(&arrivals[999].1));
}

#[test]
fn bursty_loss_has_the_stated_share_and_length() {
    let mut link = Link::new(roomy().loss(0.1).loss_bursts(ms(20)), 1);
    let passed: Vec<_> = (0..200_000).map(|at| link.send(ms(at), 0, 100)).collect();
    let bursts = passed.chunk_by(|a, b| a == b).filter(|run| !run[0]).count();
    let lost = link.stats().lost as usize;
    assert!((18_000..22_000).contains(&lost), "{lost}");
    assert!((18..=22).contains(&(lost / bursts)), "{lost} in {bursts}");
}

#[test]
fn fixed_queue_keeps_its_bytes_when_the_rate_falls() {
    let config = LinkConfig::new(FRAME_PER_MS).queue(Duration::from_micros(99_500));
    let delay = |config: LinkConfig| {
        let mut link = burst(config.rate(FRAME_PER_MS / 10.0), 1000);
        (link.queue_delay(Duration::ZERO).as_secs_f64() * 1e3).round()
    };
    assert_eq!(delay(config.clone()), 100.0);
    assert_eq!(delay(config.fixed_queue()), 1000.0);
}

#[test]
fn recorded_delay_is_added_and_keeps_the_order() {
    let delays = "30\n5\n".parse().unwrap();
    let arrivals = drain(&mut burst(roomy().delay(ms(2)).delays(delays, ms(8)), 3));
    assert_eq!(arrivals, [(0, 33), (1, 33), (2, 33)]);
}

#[test]
fn codel_spares_a_burst_and_drops_ever_faster_from_a_standing_queue() {
    let drops = |packets| {
        let mut link = burst(roomy().codel(true), packets);
        drain(&mut link);
        link.stats().overflowed
    };
    assert_eq!([100, 200, 1000].map(drops), [0, 1, 26]);
}
