//! The scenarios that ship inside the binary.

use std::io::Write;

use anyhow::Context;

macro_rules! scenario_files {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../scenarios/", $name, ".toml")))),*]
    };
}

/// Each built-in scenario's name and file.
pub const BUILT_IN: [(&str, &str); 8] = scenario_files!(
    "equal",
    "near-far",
    "wifi-3g",
    "dsl-bloated-lte",
    "lossy-wifi-lte",
    "jittery-wifi-lte",
    "home",
    "policed"
);

pub(super) fn find(name: &str) -> Option<(&'static str, &'static str)> {
    BUILT_IN
        .into_iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(name))
}

pub(super) fn names() -> String {
    BUILT_IN.map(|(name, _)| name).join(", ")
}

/// Prints the file of one built-in scenario, or a line about each.
pub fn print_built_in(name: Option<&str>) -> anyhow::Result<()> {
    let mut out = std::io::stdout().lock();
    if let Some(name) = name {
        let (_, text) = find(name)
            .with_context(|| format!("no built-in scenario is named {name:?}; try {}", names()))?;
        return Ok(out.write_all(text.as_bytes())?);
    }
    for (name, text) in BUILT_IN {
        let summary = text.lines().next().unwrap_or_default();
        writeln!(out, "{name:18}{}", summary.trim_start_matches("# "))?;
    }
    Ok(())
}
