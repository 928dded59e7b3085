//! Reading the config file.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use toml::de::DeTable;

use super::{Settings, text};

/// The least Jaro-Winkler similarity at which a key is suggested.
const ALIKE: f64 = 0.75;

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
    let text = text::decode(bytes);
    let is_garbled = |line: &str| before_comment(line).contains(char::REPLACEMENT_CHARACTER);
    if let Some(index) = text.lines().position(is_garbled) {
        bail!("line {}: not UTF-8; save the file as UTF-8", index + 1);
    }
    // The line itself is never quoted: the file might be a key, named by mistake.
    let settings: Settings = toml::from_str(&text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let line = text
            .get(..span.start)
            .unwrap_or_default()
            .matches('\n')
            .count()
            + 1;
        let message = error.message().trim_end();
        let explained = explain_key(&text, &span)
            .or_else(|| explain_typography(text.lines().nth(line - 1)?, message));
        anyhow!("line {line}: {}", explained.as_deref().unwrap_or(message))
    })?;
    settings.validated(|key| format!("`{key}`"))
}

/// For an error at a key that is misspelt at the top level, or belongs there.
fn explain_key(text: &str, span: &Range<usize>) -> Option<String> {
    let file = DeTable::parse(text).ok()?.into_inner();
    let flags = Settings::flags();
    let flags = flags.get_arguments().map(|flag| flag.get_id().as_str());
    let known = Vec::from_iter(flags.chain(["role", "client"]));
    let key_in = |table: &DeTable<'_>| {
        let key = table.keys().find(|key| key.span() == *span)?;
        Some(key.get_ref().to_string())
    };

    if let Some(key) = key_in(&file).filter(|key| !known.contains(&&**key)) {
        let wanted = key.to_ascii_lowercase().replace('-', "_");
        let likeness = |known: &str| strsim::jaro_winkler(&wanted, known);
        let likely = known
            .iter()
            .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
        return (likeness(likely) > ALIKE)
            .then(|| format!("unknown key `{key}`; did you mean `{likely}`?"));
    }
    // In TOML a key below `[[path]]` belongs to that table, which surprises many.
    let tables = file.values().filter_map(|value| value.get_ref().as_array());
    let key = tables
        .flat_map(|array| array.iter())
        .find_map(|table| key_in(table.get_ref().as_table()?))?;
    known.contains(&&*key).then(|| {
        format!("`{key}` does not belong in this table; move it above the first [[table]]")
    })
}

fn before_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or(line)
}

/// Text pasted from a web page or a word processor looks right and is not.
fn explain_typography(line: &str, message: &str) -> Option<String> {
    let culprit = before_comment(line).chars().find_map(|c| match c {
        '\u{a0}' | '\u{200b}' | '\u{202f}' => Some("a non-breaking or invisible space"),
        '‘' | '’' | '“' | '”' | '„' => Some("curly quotes"),
        _ => None,
    })?;
    Some(format!(
        "{message}; the line holds {culprit}, so type it anew"
    ))
}
