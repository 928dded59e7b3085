//! What each kind of flow is judged by.

use serde::Serialize;

use crate::{
    household::Figures,
    scenario::{Household, Scenario},
    target::Target,
};

/// The bond may be worse by this share, or by what nobody would notice.
const TOLERANCE: f64 = 0.05;

/// One figure through the bond, and on the link that is best for it.
#[derive(Serialize)]
pub(super) struct Measure {
    pub name: &'static str,
    pub bond: f64,
    pub alone: f64,
    pub link: String,
    pub kept: bool,
}

#[derive(Clone, Copy)]
enum Better {
    Higher,
    /// With a difference that nobody would notice.
    Lower(f64),
}

type Figure = (&'static str, Better, Option<f64>);

fn figures(household: &Household, of: &Figures) -> [Figure; 12] {
    use Better::{Higher, Lower};
    let (load, senders) = (household.load, &of.senders);
    let (calls, videos) = (of.calls.as_ref(), of.videos.as_ref());
    [
        (
            "down_mbit",
            Higher,
            (load.downloads > 0).then_some(of.down_mbit),
        ),
        ("up_mbit", Higher, (load.uploads > 0).then_some(of.up_mbit)),
        ("quic_down_mbit", Higher, senders.quic_down_mbit),
        ("quic_up_mbit", Higher, senders.quic_up_mbit),
        ("webrtc_down_mbit", Higher, senders.webrtc_down_mbit),
        ("webrtc_up_mbit", Higher, senders.webrtc_up_mbit),
        ("webrtc_frozen_s", Lower(0.25), senders.webrtc_frozen_s),
        ("chat_p95_ms", Lower(5.0), Some(of.chat_p95_ms)),
        ("fetch_p50_ms", Lower(5.0), of.fetch_p50_ms),
        ("calls.late", Lower(0.01), calls.map(|calls| calls.late)),
        (
            "videos.lost",
            Lower(0.005),
            videos.map(|videos| videos.lost),
        ),
        // A link is not prompt for having lost what would have been late.
        (
            "videos.p99_ms",
            Lower(5.0),
            videos.and_then(|videos| videos.p99_ms.filter(|_| videos.lost < 0.01)),
        ),
    ]
}

/// `alone` has the figures of each of the scenario's paths.
pub(super) fn compare(
    scenario: &Scenario,
    household: &Household,
    bond: &Figures,
    alone: &[Figures],
) -> Vec<Measure> {
    let alone: Vec<_> = alone.iter().map(|link| figures(household, link)).collect();
    let measure = |(index, (name, better, bond)): (usize, Figure)| {
        let links = alone.iter().zip(&scenario.paths);
        let links = links.filter_map(|(figures, path)| Some((figures[index].2?, path)));
        let by_value = |a: &(f64, _), b: &(f64, _)| a.0.total_cmp(&b.0);
        let (alone, path) = match better {
            Better::Higher => links.max_by(by_value),
            Better::Lower(_) => links.min_by(by_value),
        }?;
        let bond = bond?;
        let target = match better {
            Better::Higher => Target::AtLeast((1.0 - TOLERANCE) * alone),
            Better::Lower(unnoticed) => Target::AtMost(alone + unnoticed.max(TOLERANCE * alone)),
        };
        Some(Measure {
            name,
            bond,
            alone,
            link: path.name.clone(),
            kept: target.is_met(bond),
        })
    };
    let all = figures(household, bond).into_iter().enumerate();
    all.filter_map(measure).collect()
}
