//! Tables of text, for the terminal and the report.

use std::fmt;

/// Aligned columns. Those for which no row has a value are left out.
#[derive(Clone, Debug)]
pub struct Table {
    /// So many columns hold names and are aligned left; the rest hold figures.
    names: usize,
    /// The headings come first.
    rows: Vec<Vec<String>>,
}

impl Table {
    /// An empty table whose first `names` columns hold names.
    pub fn new(names: usize, headings: &[&str]) -> Self {
        let rows = vec![headings.iter().map(|heading| printable(heading)).collect()];
        Self { names, rows }
    }

    /// Adds a row. Cells that it lacks are empty.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let mut row: Vec<_> = cells.into_iter().map(|cell| printable(&cell)).collect();
        row.resize(self.rows[0].len(), String::new());
        self.rows.push(row);
    }

    /// The headings and then each row, without the empty columns.
    pub fn lines(&self) -> impl Iterator<Item = Vec<&str>> {
        let columns = self.columns();
        let rows = self.rows.iter();
        rows.map(move |row| columns.iter().map(|&column| &row[column][..]).collect())
    }

    fn columns(&self) -> Vec<usize> {
        let is_used = |&column: &usize| self.rows[1..].iter().any(|row| !row[column].is_empty());
        (0..self.rows[0].len()).filter(is_used).collect()
    }
}

/// Replaces control characters, so that a user's text cannot send escape sequences to the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| {
            self.rows
                .iter()
                .map(|row| row[column].chars().count())
                .max()
        };
        let columns = self.columns().into_iter();
        let columns: Vec<_> = columns
            .map(|column| (column, width(column).unwrap_or(0)))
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
