//! Reading and writing files, with errors that name them. What is written appears whole or not at all.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use rayon::prelude::*;
use serde::{Serialize, de::DeserializeOwned};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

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
    write_with(path, |draft| Ok(File::create(draft)?.write_all(bytes.as_ref())?))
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
            File::options().write(true).open(&draft)?.sync_all()?;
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

/// Fails unless files can be made in `folder`, which need not exist yet. Leaves nothing behind.
pub fn check_writable(folder: &Path) -> Result<()> {
    let absolute = std::path::absolute(folder)?;
    let nearest = absolute.ancestors().find(|path| path.exists()).unwrap_or(&absolute);
    tempfile::tempfile_in(nearest)
        .map(drop)
        .map_err(|error| anyhow!("cannot write to the folder {}: {}", folder.display(), error.kind()))
}

/// A hash of these files' contents. They are streamed, so none becomes resident.
pub fn fingerprint(paths: &[PathBuf]) -> Result<String> {
    let of_file = |path: &PathBuf| {
        let mut hash = Xxh3::new();
        let copied = File::open(path)
            .and_then(|file| std::io::copy(&mut BufReader::with_capacity(1 << 18, file), &mut hash));
        copied
            .map(|_| hash.digest128().to_le_bytes())
            .with_context(|| format!("cannot read {}", path.display()))
    };
    Ok(format!("{:032x}", xxh3_128(&paths.par_iter().map(of_file).collect::<Result<Vec<_>>>()?.concat())))
}
