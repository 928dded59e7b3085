//! Reading the config file.

use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::{Settings, text};

/// Reads and checks a config file. A relative path in it counts from the file's folder.
pub fn load(path: &Path) -> Result<Settings> {
    let bytes = text::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut settings = parse(&bytes).with_context(|| path.display().to_string())?;
    let of_clients = settings
        .client
        .iter_mut()
        .map(|client| &mut client.key_file);
    let own = settings.key_file.iter_mut().chain(&mut settings.state_dir);
    for file in own.chain(of_clients) {
        *file = std::path::absolute(path.parent().unwrap_or(path).join(&file))?;
    }
    Ok(settings)
}

/// Parses and checks the contents of a config file.
pub fn parse(bytes: &[u8]) -> Result<Settings> {
    let text = text::decode(bytes)?;
    // The line itself is never quoted: the file might be a key, named by mistake.
    let settings: Settings = toml::from_str(&text).map_err(|error| {
        let before = error
            .span()
            .and_then(|span| text.get(..span.start))
            .unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let message = error.message().trim_end();
        let explained = explain_unknown_key(message)
            .or_else(|| explain_typography(text.lines().nth(line - 1)?, message));
        anyhow!("line {line}: {}", explained.as_deref().unwrap_or(message))
    })?;
    settings.validated(|key| format!("`{key}`"))
}

/// Rewords serde's "unknown field `a`, expected one of `b`, `c`" to name the likely key.
fn explain_unknown_key(message: &str) -> Option<String> {
    let (key, expected) = message
        .strip_prefix("unknown field `")?
        .rsplit_once("`, expected")?;
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let wanted = key.to_ascii_lowercase().replace('-', "_");
    let likeness = |known: &str| strsim::jaro_winkler(&wanted, known);
    let likely = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;

    // In TOML a key below `[[path]]` belongs to that table, which surprises many.
    let flags = <Settings as clap::Args>::augment_args(clap::Command::new(""));
    let is_top_level = key == "role" || flags.get_arguments().any(|flag| flag.get_id() == key);
    Some(if is_top_level {
        format!("`{key}` does not belong in this table; move it above the first [[table]]")
    } else if likeness(likely) > 0.75 {
        format!("unknown key `{key}`; did you mean `{likely}`?")
    } else {
        format!(
            "unknown key `{key}`; the keys here are {}",
            known.join(", ")
        )
    })
}

/// Text pasted from a web page or a word processor looks right and is not.
fn explain_typography(line: &str, message: &str) -> Option<String> {
    let culprit = line.split('#').next()?.chars().find_map(|c| match c {
        '\u{a0}' | '\u{200b}' | '\u{202f}' => Some("a non-breaking or invisible space"),
        '‘' | '’' | '“' | '”' | '„' => Some("curly quotes"),
        _ => None,
    })?;
    Some(format!(
        "{message}; the line holds {culprit}, so type it anew"
    ))
}
