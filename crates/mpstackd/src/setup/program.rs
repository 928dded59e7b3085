//! Running the system's own tools.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Its stdout, or an error with its stderr.
pub fn output_of(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        text(&output.stderr)
    );
    Ok(text(&output.stdout))
}
