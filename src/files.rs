//! Reading and writing files, with errors that name them. What is written appears whole or not at all.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Serialize, de::DeserializeOwned};

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text.split('\u{fffd}').next().unwrap_or_default().split('\n').count();
        bail!("{}, line {line}: this is not UTF-8 text; save the file as UTF-8", path.display());
    }
    Ok(text.into_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&read_text(path)?))
        .with_context(|| format!("cannot understand {}", path.display()))
}

pub fn read_json_if_present<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    path.exists().then(|| read_json(path)).transpose()
}

pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |draft| Ok(std::fs::File::create(draft)?.write_all(bytes.as_ref())?))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, serde_json::to_string_pretty(value)? + "\n")
}

pub fn write_json_lines<T: Serialize>(path: &Path, values: impl IntoIterator<Item = T>) -> Result<()> {
    let lines = values.into_iter().map(|value| Ok(serde_json::to_string(&value)? + "\n"));
    write(path, lines.collect::<Result<String>>()?)
}

const DRAFT_PREFIX: &str = ".parammute-draft";

/// Lets `fill` make a file or a folder at a draft path, which then takes the place of `path`.
/// A folder can only take the place of an empty one.
pub fn write_with<T>(path: &Path, fill: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let attempt = || {
        let path = std::path::absolute(path)?;
        let parent = path.parent().context("it has no parent folder")?;
        std::fs::create_dir_all(parent)?;
        let drafts = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempdir_in(parent)?;
        let draft = drafts.path().join("draft");
        let result = fill(&draft)?;
        if draft.is_file() {
            std::fs::File::options().write(true).open(&draft)?.sync_all()?;
        }
        std::fs::rename(draft, path)?;
        anyhow::Ok(result)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes the drafts that a killed process left in `folder`.
pub fn remove_drafts(folder: &Path) -> Result<()> {
    for entry in list(folder)? {
        if entry.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DRAFT_PREFIX)) {
            std::fs::remove_dir_all(&entry).with_context(|| format!("cannot remove {}", entry.display()))?;
        }
    }
    Ok(())
}

/// What a folder holds, by name.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}
