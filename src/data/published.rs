//! The files of a data set on the Hub: `[hf://datasets/]OWNER/NAME[@REVISION][/PATH][:SPLIT]`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::Pattern;
use itertools::Itertools;
use serde_json::Value;

use super::formats::is_data;
use crate::hub::{Hub, Kind, Repository, Snapshot};

pub const PREFIX: &str = "hf://datasets/";

/// The words in a file's path that say which split it is. The first is the split's name.
const SPLITS: [&[&str]; 3] = [
    &["train", "training"],
    &["validation", "valid", "dev", "val"],
    &["test", "testing", "eval", "evaluation"],
];

pub struct Address<'a> {
    repository: Repository,
    /// A file, a folder or a pattern.
    path: &'a str,
    split: Option<&'a str>,
}

impl<'a> Address<'a> {
    pub fn parse(source: &'a str) -> Option<Self> {
        let rest = source.strip_prefix(PREFIX).unwrap_or(source);
        let (rest, split) = rest.rsplit_once(':').map_or((rest, None), |(rest, split)| (rest, Some(split)));
        let (id, path) = rest.split_at(rest.match_indices('/').nth(1).map_or(rest.len(), |(at, _)| at));
        Some(Self { repository: Repository::parse(Kind::Dataset, id)?, path: path.trim_matches('/'), split })
    }

    /// Downloads its files. Without a split of its own it takes the first `usual` one there is, or else all.
    pub fn fetch(&self, hub: &Hub, usual: &[&str]) -> Result<Vec<PathBuf>> {
        let (snapshot, id) = (hub.snapshot(self.repository.clone())?, &self.repository.id);
        let pattern = Pattern::new(self.path)?;
        let is_meant = |file: &&String| {
            is_data(file.as_ref()) && (Path::new(file).starts_with(self.path) || pattern.matches(file))
        };
        let files =
            snapshot.files.iter().filter(|file| *file == self.path || is_meant(file)).sorted().collect_vec();
        ensure!(
            !files.is_empty(),
            "{id} has no JSON, CSV or Parquet file at `/{}`; it has: {}",
            self.path,
            snapshot.files.iter().take(20).format(", ")
        );
        let of = |split: &str| {
            let own = files.iter().filter(|file| splits(&snapshot, file).contains(&usual_name(split)));
            Some(own.copied().collect_vec()).filter(|own| !own.is_empty())
        };
        let chosen = match self.split {
            Some(split) => of(split).with_context(|| {
                format!("{id} has no split `{split}`; its files are: {}", files.iter().take(20).format(", "))
            })?,
            None if self.path.contains('*') => files,
            None => usual.iter().find_map(|split| of(split)).unwrap_or(files),
        };
        snapshot.fetch(&chosen)?;
        Ok(chosen.iter().map(|file| snapshot.folder.join(file)).collect())
    }
}

fn usual_name(word: &str) -> String {
    SPLITS.iter().find(|words| words.contains(&word)).map_or(word, |words| words[0]).into()
}

/// The splits that the data set's card puts a file in, or else the words of its path.
fn splits(snapshot: &Snapshot, file: &str) -> Vec<String> {
    let items = |value: &Value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
    let holds = |entry: &Value| {
        items(&entry["path"])
            .iter()
            .filter_map(Value::as_str)
            .any(|path| Pattern::new(path).is_ok_and(|path| path.matches(file)))
    };
    let entries =
        items(&snapshot.card["configs"]).into_iter().flat_map(|config| items(&config["data_files"]));
    let declared =
        entries.filter(holds).filter_map(|entry| entry["split"].as_str().map(usual_name)).collect_vec();
    // A folder named for a split outweighs the words of a file's own name.
    let words =
        |part: &str| part.to_lowercase().split(|c: char| !c.is_alphabetic()).map(usual_name).collect_vec();
    let folder = file
        .rsplit('/')
        .skip(1)
        .map(words)
        .find(|words| words.len() == 1 && SPLITS.iter().any(|split| words[0] == split[0]));
    Some(declared).filter(|declared| !declared.is_empty()).or(folder).unwrap_or_else(|| words(file))
}
