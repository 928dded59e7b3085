//! `mpstackd doctor`: what stands between this host and a working daemon.

use anyhow::{Result, anyhow};
use mpstack::{
    Carrier, PathSpec,
    host::{Severity, diagnose},
};

use crate::log::printable;

/// The report, and an error if the daemon could not run.
pub fn examine(carrier: Carrier, paths: &[PathSpec]) -> (String, Result<()>) {
    let findings = diagnose(carrier, paths);
    let width = findings
        .iter()
        .map(|finding| finding.subject.len())
        .max()
        .unwrap_or(0);
    let mut report = String::new();
    for finding in &findings {
        let label = match finding.severity {
            Severity::Ok => "ok",
            Severity::Warning => "warning",
            _ => "error",
        };
        report += &format!("{label:8} {:width$}  {}\n", finding.subject, finding.detail);
        if let Some(fix) = &finding.fix {
            report += &format!("{:8} {:width$}  fix: {fix}\n", "", "");
        }
    }
    let errors = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .count();
    let verdict = match errors {
        0 => Ok(()),
        _ => Err(anyhow!("{errors} of {} checks failed", findings.len())),
    };
    (printable(&report), verdict)
}
