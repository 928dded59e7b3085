//! From an experiment to its verdicts: the published algorithm, others beside it, and the assumptions varied.

use anyhow::Result;

use super::{
    Experiment,
    assumptions::Assumptions,
    claim::{Judgement, Replication, Rerun},
    lab::{Algorithm, Lab},
};
use crate::report::Chart;

pub(super) struct Trial {
    pub judgements: Vec<Judgement>,
    pub charts: Vec<(&'static str, Chart)>,
}

impl Trial {
    /// `lab` is new, and has the published algorithm. `others` are shown beside it.
    pub fn run(mut lab: Lab, experiment: Experiment, others: &[Algorithm]) -> Result<Self> {
        experiment(&mut lab)?;
        let mut judgements = std::mem::take(&mut lab.judgements);
        let rerun = |with: &str, algorithm: &Algorithm, assumed| {
            let mut lab = lab.rerun(algorithm.clone(), assumed);
            experiment(&mut lab)?;
            let results = lab.judgements.into_iter().map(|judged| Rerun {
                with: with.into(),
                measured: judged.measured,
                holds: judged.holds,
            });
            anyhow::Ok(results.collect::<Vec<_>>())
        };
        for other in others {
            let results = rerun(&other.label(lab.study), other, Assumptions::default())?;
            (judgements.iter_mut().zip(results))
                .for_each(|(judged, result)| judged.beside.push(result));
        }
        // One flip settles a verdict, so only a full run goes on after it.
        let is_open = |judged: &Judgement| match judged.verdict {
            Replication::Holds => true,
            Replication::Fragile => lab.full,
            Replication::Misses => false,
        };
        for variation in lab.assumed.variations() {
            if !judgements.iter().any(is_open) {
                break;
            }
            let label = variation.label.clone();
            let results = rerun(&label, &Algorithm::Published, Assumptions::with(variation))?;
            for (judged, result) in judgements.iter_mut().zip(results) {
                if is_open(judged) {
                    judged.add_variation(result);
                }
            }
        }
        Ok(Self {
            judgements,
            charts: lab.charts,
        })
    }
}
