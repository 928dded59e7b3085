//! Reading the config file.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, de::DeserializeOwned};
use toml::de::{DeTable, Deserializer};

use super::{Common, Flags, Role, Settings, keys_of, text};

/// The least Jaro-Winkler similarity at which a key is suggested.
const ALIKE: f64 = 0.75;

#[derive(Deserialize)]
struct Head {
    role: Option<Role>,
}

/// Reads and checks a config file. A relative path in it counts from the file's folder.
pub fn load(path: &Path) -> Result<Settings> {
    let bytes = text::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse_in(&bytes, path.parent().unwrap_or(path)).with_context(|| path.display().to_string())
}

/// Parses and checks the contents of a config file.
pub fn parse(bytes: &[u8]) -> Result<Settings> {
    parse_in(bytes, Path::new(""))
}

/// For a server's config that [`load`] refuses: whether it still names a key file. A mistake in it
/// must neither keep a removed key alive nor revoke another, so this goes by its text. A file that is
/// no server's config at all names every one.
pub fn still_names(config: &Path) -> impl Fn(&Path) -> bool + use<> {
    let text = text::decode(&text::read(config).unwrap_or_default());
    let lines = text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let words = lines.flat_map(|line| line.split(['=', '"', '\'', '“', '”', '‘', '’']));
    let words: Vec<_> = words.map(str::trim).collect();
    let is_a_servers = words.contains(&"role") && words.contains(&"listen");
    let folder = config.parent().unwrap_or(config);
    let files = words
        .iter()
        .flat_map(|word| std::path::absolute(folder.join(word)));
    let files = std::collections::HashSet::<_>::from_iter(files);
    move |key_file| !is_a_servers || files.contains(key_file)
}

/// A relative path in it counts from `folder`.
pub fn parse_in(bytes: &[u8], folder: &Path) -> Result<Settings> {
    let text = text::decode(bytes);
    let is_garbled = |line: &str| before_comment(line).contains(char::REPLACEMENT_CHARACTER);
    if let Some(index) = text.lines().position(is_garbled) {
        bail!("line {}: not UTF-8; save the file as UTF-8", index + 1);
    }
    let source = Source::parse(&text)?;
    let Head { role } = source.read()?;
    source.check_keys(role)?;
    let flags = match role {
        Some(Role::Client) => Flags::Client(source.read()?),
        Some(Role::Server) => Flags::Server(source.read()?),
        None => bail!("`role` is missing: start with role = \"client\" or role = \"server\""),
    };
    Settings::new(source.read()?, flags, |key| format!("`{key}`"), folder)
}

/// A file that is valid TOML.
struct Source<'a> {
    text: &'a str,
    table: toml::Spanned<DeTable<'a>>,
}

impl<'a> Source<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let table = DeTable::parse(text).map_err(|error| explain(text, &error))?;
        Ok(Self { text, table })
    }

    /// Takes the keys that `T` has, and passes over the others.
    fn read<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(Deserializer::from(self.table.clone())).map_err(|error| {
            let span = error.span().unwrap_or_default();
            match self.misplaced_key(&span) {
                Some(key) => anyhow!(
                    "line {}: `{key}` does not belong in this table; move it above the first [[table]]",
                    line_of(self.text, &span)
                ),
                None => explain(self.text, &error),
            }
        })
    }

    fn check_keys(&self, role: Option<Role>) -> Result<()> {
        let (known, common) = (all_keys(), keys_of::<Common>());
        for key in self.table.get_ref().keys() {
            let (line, key) = (line_of(self.text, &key.span()), &**key.get_ref());
            if !known.iter().any(|known| known == key) {
                let wanted = key.to_ascii_lowercase().replace('-', "_");
                let likeness = |known: &str| strsim::jaro_winkler(&wanted, known);
                let alike = known.iter().filter(|known| likeness(known) > ALIKE);
                let likely = alike.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
                let hint = likely.map(|likely| format!("; did you mean `{likely}`?"));
                bail!(
                    "line {line}: unknown key `{key}`{}",
                    hint.unwrap_or_default()
                );
            }
            let is_common = key == "role" || common.iter().any(|common| common == key);
            if let Some(role) = role.filter(|role| !is_common && !role.has_key(key)) {
                bail!("line {line}: {}", role.refuse(&format!("`{key}`")));
            }
        }
        Ok(())
    }

    /// In TOML a key below `[[path]]` belongs to that table, which surprises many.
    fn misplaced_key(&self, span: &Range<usize>) -> Option<String> {
        let values = self.table.get_ref().values();
        let arrays = values.filter_map(|value| value.get_ref().as_array());
        let tables = arrays
            .flatten()
            .filter_map(|table| table.get_ref().as_table());
        let key = tables
            .flat_map(DeTable::keys)
            .find(|key| key.span() == *span)?;
        all_keys().into_iter().find(|known| known == key.get_ref())
    }
}

fn all_keys() -> Vec<String> {
    let role = vec!["role".into()];
    [
        role,
        keys_of::<Common>(),
        Role::Client.keys(),
        Role::Server.keys(),
    ]
    .concat()
}

fn line_of(text: &str, span: &Range<usize>) -> usize {
    text.get(..span.start)
        .unwrap_or_default()
        .matches('\n')
        .count()
        + 1
}

/// The line itself is never quoted: the file might be a key, named by mistake.
fn explain(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let line = line_of(text, &error.span().unwrap_or_default());
    let message = error.message().trim_end();
    let explained = (text.lines().nth(line - 1)).and_then(|line| explain_typography(line, message));
    anyhow!("line {line}: {}", explained.as_deref().unwrap_or(message))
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
