//! Each link's payload since the start. The counts that it comes from restart when a session ends or
//! a capped link leaves the stack.

use std::collections::HashMap;

#[derive(Default)]
pub struct Totals(HashMap<String, LinkTotal>);

/// Pairs are bytes sent and received.
#[derive(Default)]
struct LinkTotal {
    /// The last readings of TCP and of datagrams.
    last: [[u64; 2]; 2],
    total: [u64; 2],
}

impl Totals {
    /// Takes a link's readings, and returns its total.
    pub fn read(&mut self, name: &str, tcp: [u64; 2], datagrams: Option<[u64; 2]>) -> [u64; 2] {
        let link = self.0.entry(name.into()).or_default();
        let readings = [tcp, datagrams.unwrap_or(link.last[1])];
        for (reading, last) in readings
            .iter()
            .zip(std::mem::replace(&mut link.last, readings))
        {
            link.total = add(
                link.total,
                [0, 1].map(|way| reading[way].saturating_sub(last[way])),
            );
        }
        link.total
    }

    pub fn sum(&self, is_chosen: impl Fn(&str) -> bool) -> [u64; 2] {
        let chosen = self.0.iter().filter(|(name, _)| is_chosen(name));
        chosen.map(|(_, link)| link.total).fold([0; 2], add)
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| is_kept(name));
    }
}

pub fn add(first: [u64; 2], second: [u64; 2]) -> [u64; 2] {
    [first[0] + second[0], first[1] + second[1]]
}

#[test]
fn a_total_outlasts_a_gap_and_a_restart_in_its_readings() {
    let mut totals = Totals::default();
    assert_eq!(totals.read("lte", [10, 20], Some([1, 2])), [11, 22]);
    assert_eq!(totals.read("lte", [10, 20], None), [11, 22]);
    assert_eq!(totals.read("lte", [0, 0], Some([1, 2])), [11, 22]);
    assert_eq!(totals.read("lte", [5, 0], Some([1, 9])), [16, 29]);
}
