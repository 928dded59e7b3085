//! The result of a check of the host.

use std::fmt;

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Nothing is wrong.
    Ok,
    /// The stack starts, but may work poorly or not at all.
    Warning,
    /// The stack cannot start.
    Error,
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub subject: String,
    /// How much it matters.
    pub severity: Severity,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub fix: Option<String>,
}

impl Finding {
    pub(crate) fn ok(subject: &str, detail: impl Into<String>) -> Self {
        Self {
            subject: subject.to_owned(),
            severity: Severity::Ok,
            detail: detail.into(),
            fix: None,
        }
    }

    pub(crate) fn warning(
        subject: &str,
        detail: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            severity: Severity::Warning,
            fix: Some(fix.into()),
            ..Self::ok(subject, detail)
        }
    }

    /// Our errors read "cause; fix".
    #[cfg(target_os = "linux")]
    pub(crate) fn error(subject: &str, error: impl fmt::Display) -> Self {
        let text = error.to_string();
        let (detail, fix) = text
            .split_once("; ")
            .map_or((&*text, None), |(d, f)| (d, Some(f)));
        Self {
            severity: Severity::Error,
            fix: fix.map(str::to_owned),
            ..Self::ok(subject, detail)
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.subject, self.detail)?;
        self.fix.iter().try_for_each(|fix| write!(f, "; {fix}"))
    }
}

/// `text` as one word of a shell command.
pub(crate) fn quoted(text: &str) -> String {
    // Only a NUL cannot be quoted, and the kernel's names have none.
    shlex::try_quote(text).unwrap_or_default().into_owned()
}
