//! Addresses that change, and NATs that forget.

use mpstack_sim::{Network, Side};

use crate::support::*;

fn carries_data_again_after(change: fn(&mut Network, usize), paths: usize) -> Outcome {
    for sender in Side::BOTH {
        let mut net = Network::builder()
            .paths(usual_paths().into_iter().take(paths))
            .build();
        let (client, _) = net.establish()?;
        net.send(client.at(sender), ENDLESS);
        net.run_for(ms(500))?;
        change(&mut net, A);
        // What was already under way does not count.
        net.run_for(ms(100))?;
        wait_until_used(&mut net, A, sender.other(), ms(2900))?;
        let reader = client.at(sender.other());
        assert!(mbit_over(&mut net, reader, ms(500))? > 10.0);
    }
    Ok(())
}

#[test]
fn link_with_a_new_address_carries_data_again_within_three_seconds() -> Outcome {
    let renew_lease: fn(&mut Network, usize) = |net, path| {
        net.set_interface_up(path, false);
        net.change_address(path);
        net.after(ms(200), move |net| net.set_interface_up(path, true));
    };
    carries_data_again_after(renew_lease, 2)?;
    carries_data_again_after(renew_lease, 1)
}

#[test]
fn link_with_a_new_nat_mapping_carries_data_again_within_three_seconds() -> Outcome {
    carries_data_again_after(Network::forget_nat_flows, 2)?;
    carries_data_again_after(Network::forget_nat_flows, 1)
}

#[test]
fn b_takes_over_within_a_second_after_ten_idle_minutes_behind_nat() -> Outcome {
    for sender in Side::BOTH {
        let mut net = usual().build();
        let (client, _) = net.establish()?;
        exchange(&mut net, client)?;
        net.run_for(secs(600))?;
        net.cut(A);
        let took = net.transfer(client.at(sender), 10_000)?;
        assert!(took < secs(1), "the {sender:?} took {took:?}");
    }
    Ok(())
}

#[test]
fn nat_that_forgets_in_the_middle_of_the_only_join_does_not_end_the_connection() -> Outcome {
    let [a, _] = usual_paths();
    let mut net = Network::builder().path(a).build();
    let (client, _) = net.establish()?;
    exchange(&mut net, client)?;
    net.change_address(A);
    // The SYN-ACK has passed the NAT by then, so the third packet comes from an unknown port.
    net.after(ms(15), |net| net.forget_nat_flows(A));
    assert!(exchange(&mut net, client)? < secs(3));
    Ok(())
}
