//! Aligned text columns.

use std::fmt;

/// A table that leaves out the columns for which no row has a value.
pub struct Table {
    /// So many columns hold names and are aligned left; the rest hold figures.
    names: usize,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(names: usize, headings: &[&str]) -> Self {
        let headings = headings.iter().map(ToString::to_string).collect();
        Self {
            names,
            rows: vec![headings],
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let mut row: Vec<_> = cells.into_iter().collect();
        row.resize(self.rows[0].len(), String::new());
        self.rows.push(row);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns: Vec<_> = (0..self.rows[0].len())
            .filter(|&column| self.rows[1..].iter().any(|row| !row[column].is_empty()))
            .map(|column| {
                let lengths = self.rows.iter().map(|row| row[column].chars().count());
                (column, lengths.max().unwrap_or(0))
            })
            .collect();
        for row in &self.rows {
            let cells = columns
                .iter()
                .map(|&(column, width)| match column < self.names {
                    true => format!("  {:<width$}", row[column]),
                    false => format!("  {:>width$}", row[column]),
                });
            writeln!(f, "{}", cells.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}
