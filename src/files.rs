//! Reading and writing files, with errors that name them. What is written appears whole or not at all.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use rayon::prelude::*;
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

/// Of a recipe, a config, a tokenizer or a log.
const LARGEST_TEXT: ByteSize = ByteSize::mib(256);

pub fn expand_home(path: &str) -> PathBuf {
    path.strip_prefix("~/").zip(dirs::home_dir()).map_or(path.into(), |(rest, home)| home.join(rest))
}

/// The words of a title, as the name of a file.
pub fn name_after(title: &str) -> String {
    let title = title.to_lowercase();
    let name =
        itertools::join(title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()), "-");
    name[..name.floor_char_boundary(200)].into()
}

/// A file's bytes, unzipped if it is gzipped, and no more than `limit`.
pub fn read(path: &Path, limit: ByteSize) -> Result<Vec<u8>> {
    let read = || {
        let too_large =
            || format!("it holds more than the limit of {limit}; if it is the right file, split it");
        let (mut file, mut bytes) = (BufReader::new(File::open(path)?), Vec::new());
        ensure!(file.get_ref().metadata()?.len() <= limit.0, too_large());
        if file.fill_buf()?.starts_with(b"\x1f\x8b") {
            let unzipped =
                flate2::bufread::MultiGzDecoder::new(file).take(limit.0 + 1).read_to_end(&mut bytes);
            unzipped.context("its gzip is truncated or damaged; fetch it again")?;
        } else {
            file.take(limit.0 + 1).read_to_end(&mut bytes)?;
        }
        ensure!(bytes.len() as u64 <= limit.0, too_large());
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// UTF-8, or UTF-16 with a byte-order mark.
pub fn decode<'a>(path: &Path, bytes: &'a [u8]) -> Result<std::borrow::Cow<'a, str>> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        let line = text.split('\u{fffd}').next().unwrap_or_default().split('\n').count();
        bail!("{}, line {line}: this is not UTF-8 text; save the file as UTF-8", path.display());
    }
    Ok(text)
}

pub fn read_text(path: &Path) -> Result<String> {
    Ok(decode(path, &read(path, LARGEST_TEXT)?)?.into_owned())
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

/// Every draft that this process has begun.
static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A hidden folder that goes when it is dropped, or when the user stops the program.
pub fn scratch_in(parent: &Path) -> Result<tempfile::TempDir> {
    let mut drafts = DRAFTS.lock().expect("no panic holds it");
    let folder = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempdir_in(parent)?;
    drafts.retain(|draft| draft.exists());
    drafts.push(folder.path().into());
    Ok(folder)
}

/// Removes this process's drafts before it ends, and holds up any new one.
pub fn discard_drafts() {
    let drafts = DRAFTS.lock().expect("no panic holds it");
    drafts.iter().for_each(|draft| drop(std::fs::remove_dir_all(draft)));
    std::mem::forget(drafts);
}

/// Lets `fill` make a file or a folder at a draft path, which then takes the place of `path`.
/// A folder can only take the place of an empty one.
pub fn write_with<T>(path: &Path, fill: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let attempt = || {
        let path = std::path::absolute(path)?;
        let parent = path.parent().context("it has no parent folder")?;
        std::fs::create_dir_all(parent)?;
        let drafts = scratch_in(parent)?;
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

/// The files in a folder and in those below it, other than hidden ones.
pub fn walk(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in list(folder)? {
        match path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")) {
            false if path.is_file() => files.push(path),
            false if path.is_dir() && !path.is_symlink() => files.extend(walk(&path)?),
            _ => {}
        }
    }
    Ok(files)
}

/// Fails unless files can be made in `folder`, which need not exist yet. Leaves nothing behind.
pub fn check_writable(folder: &Path) -> Result<()> {
    let absolute = std::path::absolute(folder)?;
    let nearest = absolute.ancestors().find(|path| path.exists()).unwrap_or(&absolute);
    tempfile::tempfile_in(nearest)
        .map(drop)
        .map_err(|error| anyhow!("cannot write to the folder {}: {}", folder.display(), error.kind()))
}

/// Streams a file through `take`, so that it does not become resident.
fn stream(path: &Path, mut take: impl FnMut(&[u8])) -> Result<()> {
    let mut read = || {
        let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 18]);
        while let read @ 1.. = file.read(&mut buffer)? {
            take(&buffer[..read]);
        }
        std::io::Result::Ok(())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// A quick hash of these files' contents.
pub fn fingerprint(paths: &[PathBuf]) -> Result<String> {
    let of_file = |path: &PathBuf| {
        let mut hash = Xxh3::new();
        stream(path, |bytes| hash.update(bytes)).map(|()| hash.digest128().to_le_bytes())
    };
    Ok(format!("{:032x}", xxh3_128(&paths.par_iter().map(of_file).collect::<Result<Vec<_>>>()?.concat())))
}

pub fn sha256(path: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    stream(path, |bytes| hash.update(bytes)).map(|()| hex::encode(hash.finalize()))
}
