//! One table for the terminal, Markdown and HTML; and CSV that is safe to open in a spreadsheet.

use anyhow::Result;
use comfy_table::{CellAlignment, presets};
use itertools::Itertools;
use serde::Serialize;
use serde_json::Value;

use crate::data::statistics::Estimate;

/// Text that cannot drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}")
}

/// Text that is no markup, on one line.
pub fn markdown_text(text: &str) -> String {
    printable(text)
        .split_whitespace()
        .join(" ")
        .chars()
        .flat_map(|c| r"\`*_|<>[]&~$".contains(c).then_some('\\').into_iter().chain([c]))
        .collect()
}

#[derive(Clone, Default, Serialize)]
pub struct Cell {
    pub text: String,
    pub interval: Option<String>,
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self { text: text.into(), interval: None }
    }
}

/// A figure too small to show has no sign to show either.
fn unsigned_if_zero(value: f64, digits: usize) -> f64 {
    if value.abs() < 0.5 / 10f64.powi(digits as i32) { 0.0 } else { value }
}

impl Cell {
    fn of(estimate: Option<Estimate>, number: impl Fn(f64) -> String) -> Self {
        let Some(Estimate { value, interval }) = estimate else { return "–".into() };
        Self {
            text: number(value),
            interval: interval.map(|[low, high]| format!("[{}, {}]", number(low), number(high))),
        }
    }

    pub fn estimate(estimate: Option<Estimate>, digits: usize) -> Self {
        Self::of(estimate, |value| format!("{:.digits$}", unsigned_if_zero(value, digits)))
    }

    pub fn change(estimate: Option<Estimate>, digits: usize) -> Self {
        Self::of(estimate, |value| format!("{:+.digits$}", unsigned_if_zero(value, digits)))
    }

    pub fn number(value: Option<f64>) -> Self {
        Self::estimate(value.map(Estimate::from), 1)
    }
}

impl std::fmt::Display for Cell {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}", [&self.text].into_iter().chain(&self.interval).format(" "))
    }
}

/// Its first column names the rows, and the others are figures.
#[derive(Clone, Serialize)]
pub struct Table {
    pub title: String,
    header: Vec<String>,
    rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new(
        title: impl Into<String>,
        header: impl IntoIterator<Item = impl Into<String>>,
        rows: impl IntoIterator<Item = Vec<Cell>>,
    ) -> Self {
        Self {
            title: title.into(),
            header: header.into_iter().map(Into::into).collect(),
            rows: rows.into_iter().collect(),
        }
    }

    fn lines(&self, text: impl Fn(&str) -> String) -> impl Iterator<Item = Vec<String>> {
        let cell = |cell: &Cell| Cell { text: text(&cell.text), ..cell.clone() }.to_string();
        let rows = self.rows.iter().map(|row| row.iter().map(cell).collect_vec()).collect_vec();
        [self.header.iter().map(|name| text(name)).collect()].into_iter().chain(rows)
    }

    pub fn terminal(&self) -> String {
        let (mut table, mut lines) = (comfy_table::Table::new(), self.lines(printable));
        table
            .load_style(presets::UTF8_FULL_CONDENSED)
            .set_header(lines.next().unwrap_or_default())
            .add_rows(lines);
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        format!("{}\n{table}", printable(&self.title)).trim_start().into()
    }

    pub fn markdown(&self) -> String {
        let mut lines =
            self.lines(markdown_text).map(|cells| format!("| {} |", cells.join(" | "))).collect_vec();
        lines.insert(1, format!("|---|{}", "--:|".repeat(self.header.len() - 1)));
        format!("**{}**\n\n{}\n", markdown_text(&self.title), lines.join("\n"))
    }
}

/// A text that a spreadsheet would run as a formula gets an apostrophe before it.
pub fn csv(header: &[impl AsRef<[u8]>], rows: impl IntoIterator<Item = Vec<Value>>) -> Result<Vec<u8>> {
    let cell = |value: Value| match value {
        Value::Null => String::new(),
        Value::String(text)
            if text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text,
        other => other.to_string(),
    };
    // Every text is quoted, since some spreadsheets also split at semicolons.
    let mut writer =
        ::csv::WriterBuilder::new().quote_style(::csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    writer.write_record(header)?;
    rows.into_iter().try_for_each(|row| writer.write_record(row.into_iter().map(cell)))?;
    Ok(writer.into_inner()?)
}

#[test]
fn users_text_is_neither_a_formula_nor_markup() {
    let written = csv(&["a", "b", "c"], [vec!["=1+1".into(), " @x;=y".into(), (-1.5).into()]]).unwrap();
    assert_eq!(String::from_utf8(written).unwrap(), "\"a\",\"b\",\"c\"\n\"'=1+1\",\"' @x;=y\",-1.5\n");
    assert_eq!(markdown_text("a|b\n<i>[x]"), r"a\|b \<i\>\[x\]");
}

#[test]
fn no_figure_is_minus_zero() {
    let estimate = Some(Estimate { value: -0.0004, interval: Some([-0.0006, 0.0]) });
    assert_eq!(Cell::estimate(estimate, 3).to_string(), "0.000 [-0.001, 0.000]");
    assert_eq!(Cell::change(estimate, 3).to_string(), "+0.000 [-0.001, +0.000]");
}
