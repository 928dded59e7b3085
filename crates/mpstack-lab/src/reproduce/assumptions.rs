//! The values that a paper leaves open.
//!
//! An experiment reads each of them from here. Its first run thereby shows which it depends on, and
//! it is run again with one of them changed at a time.

use std::cell::RefCell;

/// One assumption at another value.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Variation {
    name: &'static str,
    /// The place of the value among the assumption's options.
    option: usize,
    pub label: String,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Assumptions {
    changed: Option<Variation>,
    /// The other values of all that have been read.
    variations: RefCell<Vec<Variation>>,
}

impl Assumptions {
    pub fn with(changed: Variation) -> Self {
        Self {
            changed: Some(changed),
            ..Self::default()
        }
    }

    /// `value`, which is also tried at half and at twice.
    pub fn scaled(&self, name: &'static str, value: f64) -> f64 {
        value * self.one_of(name, 1.0, &[("halved", 0.5), ("doubled", 2.0)])
    }

    /// `value`, which is also tried as each of the `others`.
    pub fn one_of<T: Copy>(&self, name: &'static str, value: T, others: &[(&str, T)]) -> T {
        let mut variations = self.variations.borrow_mut();
        if variations.iter().all(|known| known.name != name) {
            variations.extend(
                others
                    .iter()
                    .enumerate()
                    .map(|(option, (text, _))| Variation {
                        name,
                        option,
                        label: format!("{name} {text}"),
                    }),
            );
        }
        match &self.changed {
            Some(changed) if changed.name == name => others[changed.option].1,
            _ => value,
        }
    }

    pub fn variations(&self) -> Vec<Variation> {
        self.variations.borrow().clone()
    }
}
