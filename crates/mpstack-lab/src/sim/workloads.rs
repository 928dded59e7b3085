//! What the two applications do in each kind of workload.

use std::{fs::File, io::BufWriter, time::Duration};

use anyhow::{Context, Result};
use mpstack_sim::{Network, Socket};

use super::{
    Outcome, Setup, fetch::Fetcher, household, meter::Meter, player::Player, setup::ENDLESS,
    surroundings::Surroundings,
};
use crate::{
    scenario::{Bulk, Dash, Page, Workload},
    stats::millis,
};

impl Setup {
    /// Simulates it, on this thread.
    pub fn run(&self) -> Result<Outcome> {
        let mut net = self.network();
        if let Some(path) = &self.pcap {
            let file =
                File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
            net.start_capture(BufWriter::new(file))?;
        }
        let outcome = dispatch(self, &mut net)?;
        net.finish_capture()?;
        Ok(outcome)
    }
}

fn dispatch(setup: &Setup, net: &mut Network) -> Result<Outcome> {
    match &setup.workload {
        Workload::Objects(objects) => {
            on_connections(setup, net, 1, objects.upload, |net, mut fetcher, meter| {
                fetcher.request = objects.request;
                let page = Page {
                    count: objects.count,
                    warm: objects.warm,
                    gap: objects.gap,
                    ..Page::new(vec![objects.size])
                };
                load_pages(net, &fetcher, meter, &page)
            })
        }
        Workload::Page(page) => on_connections(
            setup,
            net,
            page.connections,
            false,
            |net, mut fetcher, meter| {
                (fetcher.outstanding, fetcher.think) = (page.outstanding, page.think);
                load_pages(net, &fetcher, meter, page)
            },
        ),
        Workload::Bulk(bulk) => {
            on_connections(setup, net, 1, bulk.upload, |net, fetcher, meter| {
                stream(
                    net,
                    fetcher.senders[0],
                    meter,
                    bulk,
                    setup.scenario.ramp(bulk),
                )
            })
        }
        Workload::Dash(dash) => on_connections(setup, net, 1, false, |net, fetcher, meter| {
            play(net, &fetcher, meter, dash)
        }),
        Workload::Household(household) => household::run(setup, net, household),
        Workload::Burst(burst) => household::burst(setup, net, burst),
    }
}

/// Runs a workload on a fixed set of connections, opened before it starts.
fn on_connections(
    setup: &Setup,
    net: &mut Network,
    connections: usize,
    upload: bool,
    workload: impl FnOnce(&mut Network, Fetcher, Meter) -> Result<Outcome>,
) -> Result<Outcome> {
    let senders = setup.connect(net, connections, upload)?;
    let surroundings = Surroundings::start(setup, net)?;
    let meter = Meter::attach(net, &senders, setup.timeline);
    let fetcher = Fetcher {
        senders,
        request: true,
        declare: setup.declare,
        origin: setup.scenario.origin,
        outstanding: 1,
        think: Duration::ZERO,
    };
    let outcome = workload(net, fetcher, meter)?;
    Ok(Outcome {
        link_log: surroundings.link_log(),
        ..outcome
    })
}

fn load_pages(
    net: &mut Network,
    fetcher: &Fetcher,
    mut meter: Meter,
    page: &Page,
) -> Result<Outcome> {
    let (document, rest) = page.sizes.split_at(1);
    let (mut loads, mut objects) = (Vec::new(), Vec::new());
    for round in 0..page.warm + page.count {
        if round > 0 {
            net.run_for(page.gap)?;
        }
        if round == page.warm {
            meter.start(net);
        }
        let start = net.now();
        let times = [fetcher.fetch(net, document)?, fetcher.fetch(net, rest)?];
        if round >= page.warm {
            meter.end_segment_timeline();
            loads.push(net.now() - start);
            objects.extend(times.into_iter().flatten().map(millis));
        }
    }
    Ok(Outcome {
        object_ms: objects,
        times_ms: loads.iter().copied().map(millis).collect(),
        ..meter.finish(net, loads.iter().sum())
    })
}

fn stream(
    net: &mut Network,
    sender: Socket,
    mut meter: Meter,
    bulk: &Bulk,
    ramp: Duration,
) -> Result<Outcome> {
    meter.start(net);
    net.send(sender, ENDLESS);
    let (mut last_read, mut longest_gap) = (None, Duration::ZERO);
    let mut note_gap = |net: &Network| {
        if let Some(last_read) = last_read {
            longest_gap = longest_gap.max(net.now() - last_read);
        }
        let status = net.status(sender.peer());
        last_read = (status.received > 0).then_some(status.received_at);
    };
    let mut read_during = |net: &mut Network, time| {
        let before = net.status(sender.peer()).received;
        net.run_for_or_until(time, |net| {
            note_gap(net);
            false
        })?;
        anyhow::Ok(net.status(sender.peer()).received - before)
    };
    read_during(net, ramp)?;
    // Bytes that arrived out of order during the ramp are read after it. Counting them would put
    // the goodput above the capacity.
    let arrived_early = meter.waiting_bytes();
    let bytes = read_during(net, bulk.duration - ramp)?.saturating_sub(arrived_early);
    note_gap(net);
    net.failed(sender)?;
    Ok(Outcome {
        goodput_mbit: bytes as f64 * 8e-6 / (bulk.duration - ramp).as_secs_f64(),
        longest_gap_ms: Some(millis(longest_gap)),
        ..meter.finish(net, bulk.duration)
    })
}

fn play(net: &mut Network, fetcher: &Fetcher, mut meter: Meter, dash: &Dash) -> Result<Outcome> {
    let mut player = Player::new(dash);
    let mut times = Vec::new();
    meter.start(net);
    while let Some((wait, bytes)) = player.next_chunk() {
        net.run_for(wait)?;
        let time = fetcher.fetch(net, &[bytes])?[0];
        meter.end_segment_timeline();
        player.on_chunk(time);
        times.push(time);
    }
    Ok(Outcome {
        playback: Some(player.playback()),
        times_ms: times.iter().copied().map(millis).collect(),
        ..meter.finish(net, times.iter().sum())
    })
}
