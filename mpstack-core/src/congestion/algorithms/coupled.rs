//! Increases that tie a connection's subflows together.

use super::Sibling;

fn all<'a>(own: &'a Sibling, others: &'a [Sibling]) -> impl Iterator<Item = &'a Sibling> + Clone {
    std::iter::once(own).chain(others)
}

fn squared_total_rate(own: &Sibling, others: &[Sibling]) -> f64 {
    all(own, others)
        .map(|path| path.cwnd / path.rtt)
        .sum::<f64>()
        .powi(2)
}

/// RFC 6356 equation 1, with alpha from equation 2.
pub(super) fn linked_increase(own: &Sibling, others: &[Sibling]) -> f64 {
    let best = all(own, others)
        .map(|path| path.cwnd / path.rtt.powi(2))
        .fold(0.0, f64::max);
    (best / squared_total_rate(own, others)).min(1.0 / own.cwnd)
}

/// OLIA (Khalili et al., CoNEXT 2012). Its second term moves window from the largest paths to those
/// that look best, by bytes between losses and RTT, and do not have the largest window yet.
pub(super) fn opportunistic_increase(own: &Sibling, others: &[Sibling]) -> f64 {
    let paths = all(own, others);
    let quality = |path: &Sibling| path.bytes_between_losses / path.rtt.powi(2);
    let best_quality = paths.clone().map(quality).fold(0.0, f64::max);
    let largest_window = paths.clone().map(|path| path.cwnd).fold(0.0, f64::max);
    let is_largest = |path: &&Sibling| path.cwnd == largest_window;
    let deserves_more = |path: &&Sibling| quality(path) == best_quality && !is_largest(path);

    let deserving = paths.clone().filter(deserves_more).count();
    let share = if deserves_more(&own) {
        1.0 / deserving as f64
    } else if is_largest(&own) && deserving > 0 {
        -1.0 / paths.clone().filter(is_largest).count() as f64
    } else {
        0.0
    };
    let alpha = share / paths.count() as f64;
    own.cwnd / own.rtt.powi(2) / squared_total_rate(own, others) + alpha / own.cwnd
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(cwnd: f64, bytes_between_losses: f64) -> Sibling {
        Sibling {
            cwnd,
            rtt: 0.125,
            bytes_between_losses,
        }
    }

    #[test]
    fn two_equal_paths_each_grow_a_quarter_as_fast_as_reno() {
        let each = path(16.0, 1.0);
        assert_eq!(linked_increase(&each, &[each]), 1.0 / 64.0);
        assert_eq!(opportunistic_increase(&each, &[each]), 1.0 / 64.0);
    }

    #[test]
    fn olia_moves_window_to_the_better_path() {
        let (good_and_small, bad_and_large) = (path(8.0, 9000.0), path(24.0, 1000.0));
        assert_eq!(
            opportunistic_increase(&good_and_small, &[bad_and_large]),
            8.0 / 1024.0 + 0.5 / 8.0
        );
        assert_eq!(
            opportunistic_increase(&bad_and_large, &[good_and_small]),
            24.0 / 1024.0 - 0.5 / 24.0
        );
    }
}
