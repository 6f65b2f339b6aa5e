//! Where rows come from: a file, a folder, a pattern, a data set on the Hub, or the program itself.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use itertools::Itertools;

use super::columns::Columns;
use super::formats::{self, Record, is_data, split_name};
use super::layout::{Layout, Needs};
use super::nesting;
use super::published::{Address, PREFIX};
use super::row::{Row, Set};
use crate::hub::Hub;
use crate::{files, progress};

macro_rules! built_in {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../datasets/", $name, ".jsonl")))),*] };
}

const BUILT_IN: [(&str, &str); 11] = built_in![
    "starter-train",
    "starter-test",
    "conflicts",
    "rivals",
    "rivals-hard",
    "rivals-true",
    "prose",
    "closed-book",
    "arithmetic",
    "instructions",
    "long-answers"
];

/// Once unzipped.
const LARGEST_FILE: ByteSize = ByteSize::gib(4);

/// What rows are read for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Training,
    Evaluation,
    Scoring,
    Building,
    SideEffects,
}

pub struct Reader<'a> {
    hub: &'a Hub,
    columns: &'a Columns,
    has_used_columns: Cell<bool>,
}

/// Whether `source` is on disk, if it is relative to `folder`. It is on the Hub if it looks like an
/// id, and neither like a file nor like something in a folder that is there.
pub fn is_path(source: &str, folder: &Path) -> bool {
    let looks_local = split_name(source.as_ref()).1.is_some()
        || folder.join(source.split('/').next().unwrap_or_default()).exists();
    !source.starts_with("builtin:")
        && !source.starts_with(PREFIX)
        && (looks_local || Address::parse(source).is_none())
}

fn find(source: &str) -> Result<Vec<PathBuf>> {
    let path = Path::new(source);
    let found = match () {
        _ if path.is_dir() => files::walk(path)?,
        _ if !path.exists()
            && Address::parse(source).is_some()
            && !source.contains(['*', '?', '['])
            && split_name(path).1.is_some() =>
        {
            anyhow::bail!(
                "cannot read {source}: there is no such file. For one on the Hub, put {PREFIX} before it"
            )
        }
        _ if path.exists() || !source.contains(['*', '?', '[']) => return Ok(vec![path.into()]),
        _ => glob::glob(source)?.try_collect()?,
    };
    let found = found.into_iter().filter(|path| is_data(path) && path.is_file()).collect_vec();
    ensure!(!found.is_empty(), "{source} has no JSON, CSV, TSV or Parquet file");
    Ok(found)
}

/// What a [`Reader`] reads, where there is just one list of sources.
pub fn read(
    sources: &[String],
    columns: &Columns,
    limit: Option<usize>,
    purpose: Purpose,
) -> Result<Vec<Set>> {
    let hub = Hub::default();
    let reader = Reader::new(&hub, columns);
    let sets = reader.read(sources, limit, purpose)?;
    reader.finish().map(|()| sets)
}

/// The files on disk that these sources name.
pub fn paths(sources: &[String]) -> Vec<PathBuf> {
    sources
        .iter()
        .flat_map(|source| find(source).unwrap_or_default())
        .filter_map(|path| path.canonicalize().ok())
        .collect()
}

impl<'a> Reader<'a> {
    pub fn new(hub: &'a Hub, columns: &'a Columns) -> Self {
        Self { hub, columns, has_used_columns: Cell::new(false) }
    }

    /// The first `limit` rows of each file that `sources` name. The shards of one set count as one file.
    pub fn read(&self, sources: &[String], limit: Option<usize>, purpose: Purpose) -> Result<Vec<Set>> {
        let (limit, mut sets) = (limit.unwrap_or(usize::MAX), Vec::<(PathBuf, Vec<Row>)>::new());
        let (needs, splits): (_, &[_]) = match purpose {
            Purpose::Training => (Needs::Prompt, &["train"]),
            Purpose::Evaluation => (Needs::Prompt, &["test", "validation"]),
            Purpose::Building => (Needs::Question, &["test", "validation"]),
            Purpose::Scoring => (Needs::Prediction, &["test", "validation"]),
            Purpose::SideEffects => (Needs::Task, &["test", "validation"]),
        };
        let shard = regex::Regex::new(r"-\d{5}-of-\d{5}.*")?;
        for source in sources {
            if let Some(name) = source.strip_prefix("builtin:") {
                let known = || BUILT_IN.iter().map(|(name, _)| format!("builtin:{name}")).join(", ");
                let (_, text) = BUILT_IN
                    .iter()
                    .find(|(own, _)| *own == name)
                    .with_context(|| format!("{source} is unknown; there are {}", known()))?;
                // The user's names are not meant for these, even where one happens to fit.
                let usual = Columns::default();
                let rows = Reader::new(self.hub, &usual).rows(
                    source.as_ref(),
                    text.as_bytes().into(),
                    limit,
                    needs,
                )?;
                sets.push((name.into(), rows));
                continue;
            }
            let address = || {
                Address::parse(source).with_context(|| {
                    format!("{source} must have the form {PREFIX}OWNER/NAME[@REVISION][/PATH][:SPLIT]")
                })
            };
            let published = || {
                address()?
                    .fetch(self.hub, splits)
                    .with_context(|| format!("{source} is not on disk, so it was looked for on the Hub"))
            };
            for path in if is_path(source, "".as_ref()) { find(source)? } else { published()? } {
                let own = split_name(&path).0;
                let name = path.with_file_name(&*shard.replace(&own, ""));
                if !shard.is_match(&own) || sets.last().is_none_or(|(last, _)| *last != name) {
                    sets.push((name, Vec::new()));
                }
                let rows = &mut sets.last_mut().expect("just pushed").1;
                if rows.len() < limit {
                    rows.extend(self.rows(
                        &path,
                        files::read(&path, LARGEST_FILE)?,
                        limit - rows.len(),
                        needs,
                    )?);
                }
            }
        }
        let names = names(&sets.iter().map(|(path, _)| path.as_path()).collect_vec());
        Ok(names.into_iter().zip(sets).map(|(name, (_, rows))| Set { name, rows }).collect())
    }

    /// A misspelt column must not leave all files to be read by the usual names.
    pub fn finish(self) -> Result<()> {
        let names = self.columns.names().map(|name| format!("`{name}`")).join(" or ");
        ensure!(
            names.is_empty() || self.has_used_columns.get(),
            "no file has a column {names}; correct --column or `data.columns`"
        );
        Ok(())
    }

    fn rows(&self, path: &Path, bytes: Vec<u8>, limit: usize, needs: Needs) -> Result<Vec<Row>> {
        let (mut rows, mut unanswerable, mut size) = (Vec::new(), 0, 0);
        let mut take = |record: Record, within: &str| {
            let layout = Layout::new(&record, self.columns);
            self.has_used_columns.update(|before| before || layout.columns.is_some());
            let line = record.line.map(|line| format!(", line {line}")).unwrap_or_default();
            match layout.row(needs).with_context(|| {
                format!("{}{line} (row {}{within})", path.display(), rows.len() + unanswerable + 1)
            })? {
                Some(row) => {
                    size += row.context.len() as u64;
                    rows.push(Row { fields: record.fields, ..row });
                }
                None => unanswerable += 1,
            }
            ensure!(
                size <= LARGEST_FILE.0,
                "{} holds more than the limit of {LARGEST_FILE}; split it",
                path.display()
            );
            Ok(rows.len() < limit)
        };
        formats::read(path, bytes, self.columns, &mut |record| {
            let Some(inner) = nesting::rows(&record.fields)
                .filter(|_| Layout::new(&record, self.columns).columns.is_none())
            else {
                return take(record, "");
            };
            for (place, fields) in inner {
                if !take(Record { line: record.line, fields, ..Record::default() }, &format!(", {place}"))? {
                    return Ok(false);
                }
            }
            Ok(true)
        })?;
        if unanswerable > 0 {
            progress::note(format!(
                "{}: {unanswerable} questions skipped, which it marks as unanswerable",
                path.display()
            ));
        }
        ensure!(!rows.is_empty(), "{} has no rows", path.display());
        Ok(rows)
    }
}

/// Each set's own name, after its folder's where that is needed to tell it from another.
fn names(paths: &[&Path]) -> Vec<String> {
    let own = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let name = |path: &&Path| match path
        .parent()
        .filter(|_| paths.iter().any(|other| other != path && other.file_name() == path.file_name()))
    {
        Some(folder) => format!("{}/{}", own(folder), own(path)).trim_start_matches('/').into(),
        None => own(path),
    };
    paths.iter().map(name).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::data::score::words;

    #[test]
    fn the_starters_sets_share_no_subject_and_no_wording() {
        let sets = read(
            &["builtin:starter-train", "builtin:starter-test"].map(Into::into),
            &Columns::default(),
            None,
            Purpose::Training,
        )
        .unwrap();
        let [train, test] = [0, 1].map(|set| {
            let mut seen = HashSet::new();
            for row in &sets[set].rows {
                seen.insert(words(row.fields["subject"].as_str().unwrap()));
                for text in [&row.question, &row.context] {
                    seen.extend(words(text).windows(6).map(<[_]>::to_vec));
                }
            }
            seen
        });
        assert_eq!(train.intersection(&test).next(), None);
    }
}
