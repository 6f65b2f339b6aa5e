//! From a file's bytes to its records, whatever its format.

mod json;
mod literal;
mod parquet;
mod table;

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use super::columns::Columns;
use crate::files;

pub type Fields = Map<String, Value>;

#[derive(Default)]
pub struct Record {
    /// Where it starts, in a format that has lines.
    pub line: Option<usize>,
    pub fields: Fields,
    /// Those fields that hold a fraction, with the numbers as the file spells them.
    pub spelt: Fields,
}

/// Takes a record, and says whether it wants another.
pub type Take<'a> = &'a mut dyn FnMut(Record) -> Result<bool>;

/// The suffixes of the files that a folder is searched for.
const SUFFIXES: [&str; 6] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet"];

/// Whether a file that is come across holds rows.
pub fn is_data(path: &Path) -> bool {
    let (name, suffix) = split_name(path);
    suffix.is_some()
        && !name.starts_with(['.', '~'])
        && !["dataset_info", "dataset_infos", "dataset_dict", "state"].contains(&&*name)
}

/// A file's name, apart from its format's suffix if it has one.
pub fn split_name(path: &Path) -> (String, Option<&'static str>) {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let plain = Path::new(name.strip_suffix(".gz").unwrap_or(&name));
    let suffix = SUFFIXES
        .into_iter()
        .find(|suffix| plain.extension().is_some_and(|own| own.eq_ignore_ascii_case(suffix)));
    (plain.file_stem().unwrap_or_default().to_string_lossy().into(), suffix)
}

pub fn read(path: &Path, bytes: Vec<u8>, columns: &Columns, take: Take) -> Result<()> {
    let suffix = split_name(path).1;
    if bytes.starts_with(b"PAR1") || suffix == Some("parquet") {
        return parquet::read(path, bytes, take);
    }
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        bail!("{} is a workbook or an archive; save its rows as CSV (UTF-8)", path.display());
    }
    let text = files::decode(path, &bytes)?;
    match suffix {
        Some("csv" | "tsv") => table::read(path, &text, columns, take),
        None if !text.trim_start().starts_with(['{', '[']) => table::read(path, &text, columns, take),
        _ => json::read(path, &text, take),
    }
}

/// Counts the lines before places that come in order.
struct Lines<'a> {
    text: &'a str,
    byte: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    fn of(text: &'a str) -> Self {
        Self { text, byte: 0, line: 1 }
    }

    fn at(&mut self, byte: usize) -> usize {
        self.line += self.text.as_bytes()[self.byte..byte].iter().filter(|&&byte| byte == b'\n').count();
        self.byte = byte;
        self.line
    }
}
