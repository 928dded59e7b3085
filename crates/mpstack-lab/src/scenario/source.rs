//! Reading the files that users write, and pointing at the line that is wrong.

use std::{
    fmt::Display,
    fs::File,
    io::Read,
    ops::{Range, RangeInclusive},
    path::Path,
    str::FromStr,
};

use anyhow::{Context, Result, anyhow, bail};
use mpstack_sim::{Trace, TraceError};
use toml::Spanned;

use super::PathSpec;

const MAX_SCENARIO_BYTES: u64 = 4_000_000;
const MAX_TRACE_BYTES: u64 = 200_000_000;

/// An optional value with its place in the file.
pub(super) type Field<T> = Option<Spanned<T>>;

/// Numbers are read as floats, so that `25` and `25.0` mean the same.
pub(super) type Number = Field<f64>;

/// A scenario's text, and the file that it came from.
pub(super) struct Source<'a> {
    pub text: &'a str,
    pub file: &'a Path,
}

impl<'a> Source<'a> {
    pub fn new(text: &'a str, file: &'a Path) -> Self {
        let text = text.trim_start_matches('\u{feff}');
        Self { text, file }
    }

    fn line_index(&self, position: usize) -> usize {
        let before = self.text.bytes().take(position);
        before.filter(|&byte| byte == b'\n').count()
    }

    pub fn line(&self, position: usize) -> &str {
        let mut lines = self.text.lines();
        lines.nth(self.line_index(position)).unwrap_or_default()
    }

    pub fn error(&self, span: Range<usize>, cause: impl Display) -> anyhow::Error {
        let line = self.line_index(span.start) + 1;
        anyhow!("{}:{line}: {cause}", self.file.display())
    }

    pub fn in_range(
        &self,
        key: &str,
        number: &Spanned<f64>,
        range: RangeInclusive<f64>,
    ) -> Result<f64> {
        if range.contains(number.get_ref()) {
            return Ok(*number.get_ref());
        }
        let (low, high, found) = (range.start(), range.end(), &self.text[number.span()]);
        let cause = format!("{key} must be from {low} to {high}, not {found}");
        Err(self.error(number.span(), cause))
    }

    pub fn number(
        &self,
        key: &str,
        field: &Number,
        range: RangeInclusive<f64>,
    ) -> Result<Option<f64>> {
        let checked = field.as_ref().map(|n| self.in_range(key, n, range));
        checked.transpose()
    }

    pub fn whole_in_range(
        &self,
        key: &str,
        number: &Spanned<f64>,
        range: RangeInclusive<u64>,
    ) -> Result<u64> {
        let value = self.in_range(key, number, *range.start() as f64..=*range.end() as f64)?;
        if value.fract() != 0.0 {
            let cause = format!("{key} must be a whole number, not {value}");
            return Err(self.error(number.span(), cause));
        }
        Ok(value as u64)
    }

    pub fn whole(
        &self,
        key: &str,
        field: &Number,
        range: RangeInclusive<u64>,
    ) -> Result<Option<u64>> {
        let checked = field.as_ref().map(|n| self.whole_in_range(key, n, range));
        checked.transpose()
    }

    /// Which of `choices` the word is, whatever its case.
    pub fn choice(
        &self,
        key: &str,
        word: &Spanned<String>,
        choices: &[&'static str],
    ) -> Result<&'static str> {
        let found = word.get_ref().trim();
        let choice = choices.iter().find(|c| c.eq_ignore_ascii_case(found));
        choice.copied().ok_or_else(|| {
            let cause = format!("{key} must be one of {}, not {found:?}", choices.join(", "));
            self.error(word.span(), cause)
        })
    }

    /// The index of the path that has this name.
    pub fn path_named(&self, spanned: &Spanned<String>, paths: &[PathSpec]) -> Result<usize> {
        let name = spanned.get_ref();
        let index = paths.iter().position(|path| path.name == *name);
        index.ok_or_else(|| {
            let names: Vec<_> = paths.iter().map(|path| &path.name).collect();
            let cause = format!("no path is named {name:?}; the paths are {names:?}");
            self.error(spanned.span(), cause)
        })
    }

    /// Reads the trace that `field` names, relative to the scenario's file.
    pub fn trace<T: FromStr<Err = TraceError>>(&self, field: &Field<String>) -> Result<Option<T>> {
        let Some(name) = field else { return Ok(None) };
        let folder = self.file.parent().unwrap_or(Path::new(""));
        let trace = read_any_trace(&folder.join(name.get_ref()));
        let trace = trace.map_err(|error| self.error(name.span(), format!("trace {error:#}")))?;
        Ok(Some(trace))
    }
}

pub(super) fn read_scenario(path: &Path) -> Result<String> {
    read_text(path, MAX_SCENARIO_BYTES)
}

/// Reads a Mahimahi trace. An error names the file, the line and the cause.
pub fn read_trace(path: &Path) -> Result<Trace> {
    read_any_trace(path)
}

fn read_any_trace<T: FromStr<Err = TraceError>>(path: &Path) -> Result<T> {
    let trace = read_text(path, MAX_TRACE_BYTES)?.parse::<T>();
    trace.map_err(|error| anyhow!("{}:{}: {}", path.display(), error.line, error.cause))
}

fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .with_context(|| format!("{name}: cannot read it"))?;
    if bytes.len() as u64 > max_bytes {
        bail!(
            "{name}: larger than the limit of {} MB",
            max_bytes / 1_000_000
        );
    }
    let text =
        decode(bytes).map_err(|line| anyhow!("{name}:{line}: not UTF-8; save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Decodes UTF-8, or the UTF-16 that Windows tools write. Fails with the first bad line.
fn decode(bytes: Vec<u8>) -> Result<String, usize> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes).map_err(|error| {
                let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                valid.iter().filter(|&&byte| byte == b'\n').count() + 1
            });
        }
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    Ok(String::from_utf16_lossy(&units))
}
