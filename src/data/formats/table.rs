//! CSV and TSV, as people and spreadsheets save them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use itertools::Itertools;
use regex::Regex;

use super::{Lines, Record, Take, literal};
use crate::data::columns::{Columns, key};

/// A title, a note and empty lines may stand above the header.
const LINES_ABOVE: usize = 50;

fn dialect(delimiter: u8) -> ReaderBuilder {
    let mut dialect = ReaderBuilder::new();
    dialect.delimiter(delimiter).has_headers(false).flexible(true);
    dialect
}

/// Where the header starts, and its delimiter: the first line with two names that mean something.
fn find_header(text: &str, columns: &Columns) -> Option<(usize, u8)> {
    text.split(['\n', '\r']).filter(|line| !line.is_empty()).take(LINES_ABOVE).find_map(|line| {
        let known = |&delimiter: &u8| {
            let cells = dialect(delimiter).from_reader(line.as_bytes()).into_records().flatten().next();
            cells.map_or(0, |cells| cells.iter().filter(|name| columns.knows(name)).count())
        };
        let delimiter =
            b"|\t;,".iter().copied().filter(|delimiter| known(delimiter) >= 2).max_by_key(known)?;
        Some((line.as_ptr().addr() - text.as_ptr().addr(), delimiter))
    })
}

/// Where a quoted cell first fails to end as one must. The library would read on as if it had.
fn stray_quote(text: &str, delimiter: u8) -> Result<Option<usize>> {
    let ends = format!(r"\x{delimiter:02x}\r\n");
    let cell = format!(r#"(?:"(?:[^"]|"")*" *|[^"{ends}][^{ends}]*)?"#);
    let end = Regex::new(&format!(r"^(?:{cell}(?:[{ends}]|$))*"))?.find(text).map_or(0, |found| found.end());
    Ok((end < text.len()).then_some(end))
}

pub fn read(path: &Path, text: &str, columns: &Columns, take: Take) -> Result<()> {
    let (name, mut lines) = (path.display(), Lines::of(text));
    let (start, delimiter) = find_header(text, columns).with_context(|| {
        let first: String =
            text.trim_start().chars().take_while(|&c| c != '\n' && c != '\r').take(200).collect();
        format!(
            "{name} has no header with columns such as question, context and answer; {}. It starts: {first}",
            Columns::ADVICE
        )
    })?;
    let (table, mut dialect) = (&text[start..], dialect(delimiter));
    match stray_quote(table, delimiter)? {
        // TSV is often written with no quoting at all.
        Some(_) if delimiter == b'\t' => drop(dialect.quoting(false)),
        Some(byte) => bail!(
            "{name}, line {}: a cell opens with a quotation mark but does not end with one; put the whole cell in quotes, and double those inside it",
            lines.at(start + byte)
        ),
        None => {}
    }
    let mut records = dialect.from_reader(table.as_bytes()).into_records();
    let header = records.next().context("the header was found")??;
    if let Some(twice) =
        header.iter().filter(|name| columns.knows(name)).duplicates_by(|name| key(name)).next()
    {
        bail!("{name}, line {}: there are two columns named `{}`; rename one", lines.at(start), twice.trim());
    }
    for record in records {
        let record = record?;
        let begins = start + record.position().map_or(0, |position| position.byte() as usize);
        let line = lines.at(text.len() - text[begins..].trim_start_matches(['\r', '\n']).len());
        let is_header = || record.iter().map(key).eq(header.iter().map(key));
        if record.iter().all(|cell| cell.trim().is_empty()) || is_header() {
            continue;
        }
        let fields = fields(&header, &record, columns).with_context(|| format!("{name}, line {line}"))?;
        if !take(Record { line: Some(line), fields, ..Record::default() })? {
            break;
        }
    }
    Ok(())
}

fn fields(header: &StringRecord, record: &StringRecord, columns: &Columns) -> Result<super::Fields> {
    let named = header
        .iter()
        .collect_vec()
        .iter()
        .rposition(|name| !name.trim().is_empty())
        .map_or(0, |last| last + 1);
    ensure!(
        record.iter().skip(named).all(|cell| cell.trim().is_empty()),
        "it has {} cells, but the header has {named}; put quotes around a cell that holds the delimiter, with no space before them",
        record.len()
    );
    // A space after each delimiter is layout, where one in a single cell may be part of its text.
    let is_padded = [header, record]
        .iter()
        .all(|cells| cells.iter().skip(1).all(|cell| cell.is_empty() || cell.starts_with(' ')));
    let field = |(name, cell): (&str, &str)| {
        let cell = if is_padded { cell.trim() } else { cell };
        (
            name.trim().into(),
            literal::list(cell).filter(|_| columns.may_list(name)).unwrap_or_else(|| cell.into()),
        )
    };
    Ok(header.iter().zip(record).filter(|(name, _)| !name.trim().is_empty()).map(field).collect())
}
