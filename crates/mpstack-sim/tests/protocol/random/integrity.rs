//! The bytes read are the bytes written, and the connection closes.

use rand::Rng;

use super::{
    for_seeds,
    world::{COMBINATIONS, World},
};
use crate::support::*;

#[test]
fn stream_is_intact_and_closes_under_every_scheduler_and_congestion_control() {
    for_seeds(COMBINATIONS * 6, |seed| {
        let mut world = World::new(seed);
        let paths = world.paths();
        let mut net = world.network(paths, |config| config);
        let span = ms(world.spread(200..8000));
        let (client, server) = net.connect()?;
        world.script(&mut net, client, span);
        world.script(&mut net, server, span);

        // Any path may fail, and all but one for good. Before there is a second subflow, no
        // protocol could survive that.
        let survivor = world.rng.random_range(0..net.path_count());
        for path in 0..net.path_count() {
            if world.rng.random() {
                let cut_at = world.time(ms(0)..span);
                let for_good = path != survivor && world.rng.random();
                let outage = ms(world.spread(10..10_000));
                net.after(cut_at, move |net| {
                    if !(for_good && net.is_joined(client) && is_multipath(net, client)) {
                        net.after(outage, move |net| net.mend(path));
                    }
                    net.cut(path);
                });
            }
        }
        net.run_for(span)?;
        net.drain(client)?;
        net.drain(server)?;
        close_cleanly(&mut net, client)
    });
}
