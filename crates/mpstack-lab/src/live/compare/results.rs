//! What a comparison found, as a table and as JSON.

use serde_json::{Value, json};

use super::bounds::Bound;
use super::contender::Contender;
use super::trial::{Measurement, Trial};
use crate::household::Figures;
use crate::scenario::Scenario;
use crate::table::{Table, printable};

/// Past this share of late wake-ups in the emulator, a figure is marked.
const DISTURBED: f64 = 0.02;

/// One trial on one scenario, with a row for each contender.
pub struct Cell {
    pub scenario: Scenario,
    pub trial: Trial,
    pub rows: Vec<Row>,
    /// The bounds to check, if it is a named case.
    pub bounds: Vec<Bound>,
}

pub struct Row {
    pub contender: Contender,
    pub outcome: Result<Measurement, String>,
}

impl Cell {
    pub fn new(scenario: &Scenario, trial: Trial, contenders: Vec<Contender>) -> Self {
        let rows = contenders.into_iter().map(|contender| Row {
            contender,
            outcome: Err("not run".into()),
        });
        Self {
            scenario: scenario.clone(),
            trial,
            rows: rows.collect(),
            bounds: Vec::new(),
        }
    }

    /// A contender's name in this cell.
    pub fn label(&self, contender: &Contender) -> String {
        match contender.only_path.filter(|_| self.trial.has_datagrams()) {
            Some(path) => format!("{} alone", self.scenario.paths[path].name),
            None => contender.label(&self.scenario),
        }
    }

    pub fn limit_ms(&self) -> Option<f64> {
        match &self.trial {
            Trial::Objects(objects) => Some(self.scenario.limit_ms(objects)),
            Trial::Burst(burst) => Some(self.scenario.limit_ms(&burst.as_one_object())),
            _ => None,
        }
    }

    pub fn capacity_mbit(&self) -> Option<f64> {
        match &self.trial {
            Trial::Bulk(bulk) | Trial::Quic { bulk, .. } => {
                Some(self.scenario.capacity_mbit(bulk.upload))
            }
            _ => None,
        }
    }
}

/// One object for each row. Figures that do not apply are left out.
pub fn to_json(cells: &[Cell]) -> Vec<Value> {
    let rows = cells
        .iter()
        .flat_map(|cell| cell.rows.iter().map(move |row| (cell, row)));
    rows.map(|(cell, Row { contender, outcome })| {
        let mut object = match outcome {
            Ok(measurement) => json!(measurement),
            Err(error) => json!({ "error": error }),
        };
        object["scenario"] = json!(cell.scenario.name);
        object["workload"] = json!(cell.trial.label(&cell.scenario));
        object["contender"] = json!(cell.label(contender));
        object["kind"] = json!(contender.kind);
        object["scheduler"] = json!(
            (contender.kind.has_daemon()).then(|| contender
                .settings
                .scheduler
                .unwrap_or_default()
                .to_string())
        );
        object["limit_ms"] = json!(cell.limit_ms());
        object["capacity_mbit"] = json!(cell.capacity_mbit());
        if let Some(fields) = object.as_object_mut() {
            fields.retain(|_, value| !value.is_null() && *value != json!([]));
        }
        object
    })
    .collect()
}

/// A table for each scenario.
pub fn to_text(cells: &[Cell]) -> String {
    let (mut text, mut notes) = (String::new(), Vec::new());
    let mut disturbed = false;
    for cells in
        cells.chunk_by(|a, b| a.scenario == b.scenario && is_household(a) == is_household(b))
    {
        let scenario = &cells[0].scenario;
        let mut table = empty_table(&cells[0]);
        for cell in cells {
            let mut workload = cell.trial.label(scenario);
            if cell.limit_ms().or(cell.capacity_mbit()).is_some() {
                let (limit, capacity) =
                    (number(cell.limit_ms(), 1), number(cell.capacity_mbit(), 1));
                let blank = String::new;
                table.row([
                    std::mem::take(&mut workload),
                    "limit".into(),
                    limit,
                    blank(),
                    blank(),
                    capacity,
                ]);
            }
            for row in &cell.rows {
                let names = [std::mem::take(&mut workload), cell.label(&row.contender)];
                match &row.outcome {
                    Ok(measurement) => {
                        disturbed |= measurement.late_share > DISTURBED;
                        table.row(names.into_iter().chain(cells_of(cell, row, measurement)));
                    }
                    Err(error) => {
                        notes.push(format!("[{}] {error}\n", notes.len() + 1));
                        table.row(
                            names
                                .into_iter()
                                .chain([format!("failed [{}]", notes.len())]),
                        );
                    }
                }
            }
        }
        text += &format!("{}\n{table}\n", printable(&heading(scenario)));
    }
    if disturbed {
        notes.push("* The machine was too busy to keep the links' timing.\n".into());
    }
    text + &notes.concat()
}

fn is_household(cell: &Cell) -> bool {
    matches!(cell.trial, Trial::Household(_))
}

fn empty_table(cell: &Cell) -> Table {
    let figures = match is_household(cell) {
        true => &Figures::HEADINGS[..],
        false => &[
            "mean ms",
            "p95 ms",
            "x limit",
            "Mbit/s",
            "gap ms",
            "x rival",
            "path shares %",
            "duplicates %",
            "ahead s",
            "QUIC %",
        ],
    };
    let last = ["client MB", "server MB", ""];
    Table::new(2, &[&["workload", "contender"], figures, &last].concat())
}

fn cells_of(cell: &Cell, row: &Row, measured: &Measurement) -> Vec<String> {
    let mut cells: Vec<_> = match &measured.household {
        Some(household) => household.cells().collect(),
        None => figures(cell, row, measured).into(),
    };
    cells.extend([measured.client_peak_mb, measured.server_peak_mb].map(|peak| number(peak, 0)));
    cells.extend((measured.late_share > DISTURBED).then(|| "*".into()));
    cells
}

fn heading(scenario: &Scenario) -> String {
    let paths = scenario.paths.iter().map(|path| {
        let mbit = (path.rate_mbit * 10.0).round() / 10.0;
        let up = path
            .up_mbit
            .map(|up| format!(" / {up}"))
            .unwrap_or_default();
        format!("{} ({mbit}{up} Mbit/s, {} ms)", path.name, path.rtt_ms)
    });
    format!(
        "{}: {}",
        scenario.name,
        paths.collect::<Vec<_>>().join(" + ")
    )
}

fn figures(cell: &Cell, row: &Row, measured: &Measurement) -> [String; 10] {
    let total = measured.path_bytes.iter().sum::<u64>().max(1) as f64;
    let shares = (measured.path_bytes.iter())
        .filter(|_| row.contender.only_path.is_none())
        .map(|&bytes| format!("{:.0}", bytes as f64 / total * 100.0));
    [
        number(measured.mean_ms, 1),
        number(measured.p95_ms, 1),
        number(
            measured
                .mean_ms
                .zip(cell.limit_ms())
                .map(|(mean, limit)| mean / limit),
            2,
        ),
        number(
            measured.goodput_mbit.filter(|_| cell.limit_ms().is_none()),
            1,
        ),
        number(measured.longest_gap_ms, 0),
        number(measured.rival_ratio, 2),
        shares.collect::<Vec<_>>().join(" / "),
        number(measured.duplicate_share.map(|share| share * 100.0), 1),
        number(measured.ahead_s, 1),
        number(measured.quic_share.map(|share| share * 100.0), 0),
    ]
}

fn number(value: Option<f64>, decimals: usize) -> String {
    value
        .map(|value| format!("{value:.decimals$}"))
        .unwrap_or_default()
}
