//! The figures of a benchmark run, beside their baselines and targets.

use serde::Serialize;

use crate::{table::Table, target::Target};

#[derive(Debug, Serialize)]
pub struct Figure {
    measure: String,
    contender: String,
    value: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ratio: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    met: Option<bool>,
}

impl Figure {
    pub fn new(measure: &str, contender: &str, value: f64) -> Self {
        Self {
            measure: measure.into(),
            contender: contender.into(),
            value,
            baseline: None,
            ratio: None,
            target: None,
            met: None,
        }
    }

    pub fn beside(mut self, baseline: &str, value: f64) -> Self {
        self.baseline = Some(baseline.into());
        self.ratio = Some(self.value / value);
        self
    }

    pub fn is_missed(&self) -> bool {
        self.met == Some(false)
    }

    /// For the ratio, if it has one.
    pub fn target(mut self, target: Option<Target>) -> Self {
        let figure = self.ratio.unwrap_or(self.value);
        self.target = target;
        self.met = target.map(|target| target.is_met(figure));
        self
    }
}

pub fn to_text(figures: &[Figure]) -> String {
    let mut table = Table::new(
        2,
        &["measure", "contender", "value", "ratio", "to", "target", ""],
    );
    for figures in figures.chunk_by(|a, b| a.measure == b.measure) {
        let mut measure = figures[0].measure.clone();
        for figure in figures {
            let decimals = if figure.value < 100.0 { 2 } else { 0 };
            table.row([
                std::mem::take(&mut measure),
                figure.contender.clone(),
                format!("{:.decimals$}", figure.value),
                figure
                    .ratio
                    .map(|ratio| format!("{ratio:.2}"))
                    .unwrap_or_default(),
                figure.baseline.clone().unwrap_or_default(),
                figure.target.map(|it| it.to_string()).unwrap_or_default(),
                figure
                    .met
                    .map_or("", |met| if met { "met" } else { "MISS" })
                    .into(),
            ]);
        }
    }
    table.to_string()
}
