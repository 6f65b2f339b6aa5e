//! A random sample of a built benchmark, for a person to check in a spreadsheet.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use rand::seq::IndexedRandom;
use serde_json::Value;

use super::table::csv;
use crate::data::statistics::random;
use crate::files;

pub const SAMPLE: &str = "sample.csv";
const ROWS: usize = 50;
const COLUMNS: [&str; 7] =
    ["question", "answers", "pred", "parametric_answer", "is_faithful", "model_labelled", "context"];

pub fn write(rows: &[Value], seed: u64, folder: &Path) -> Result<()> {
    let drawn = rows
        .sample(&mut random(seed, "rows to check"), ROWS)
        .map(|row| COLUMNS.iter().map(|name| row[name].clone()).collect_vec());
    // Without the byte-order mark, Excel would not read it as UTF-8.
    files::write(&folder.join(SAMPLE), ["\u{feff}".as_bytes(), &csv(&COLUMNS, drawn)?].concat())
}
