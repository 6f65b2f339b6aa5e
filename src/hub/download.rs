//! One file into the cache. A download that is cut short goes on from where it was, also in a later run.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::client::{Client, escaped};
use super::{Kind, Snapshot};
use crate::files;
use crate::http::{TRIES, header, pause};
use crate::progress::Transfer;

pub fn download(client: &Client, snapshot: &Snapshot, name: &str) -> Result<()> {
    let (repository, cache) = (&snapshot.repository, snapshot.repository.cache());
    let prefix = if repository.kind == Kind::Dataset { "datasets/" } else { "" };
    let target = format!(
        "{prefix}{}/resolve/{}/{}",
        repository.id,
        snapshot.commit,
        name.split('/').map(escaped).format("/")
    );
    let (hash, size) = describe(client, target.clone())?;

    let locks = super::client::cache().join(".locks").join(cache.file_name().unwrap_or_default());
    let (blob, pointer) = (cache.join("blobs").join(&hash), snapshot.folder.join(name));
    for folder in [&locks, &cache.join("blobs"), pointer.parent().unwrap_or(&cache)] {
        fs::create_dir_all(folder).with_context(|| format!("cannot write to {}", folder.display()))?;
    }
    let lock = File::create(locks.join(format!("{hash}.lock")))?;
    lock.lock()?;
    if pointer.exists() {
        return Ok(());
    }
    if !blob.exists() {
        let partial = blob.with_extension("incomplete");
        complete(client, &target, &partial, size, Transfer::start(&format!("Downloading {name}"), size))?;
        // A large file is named by its SHA-256.
        if fs::metadata(&partial)?.len() != size || hash.len() == 64 && files::sha256(&partial)? != hash {
            fs::remove_file(&partial)?;
            bail!("it arrived damaged");
        }
        fs::rename(partial, &blob)?;
    }
    let _ = fs::remove_file(&pointer); // It may point at a blob that was deleted.
    let relative = PathBuf::from("../".repeat(name.split('/').count() + 1)).join("blobs").join(hash);
    Ok(symlink(&relative, &pointer).or_else(|_| fs::rename(blob, pointer))?)
}

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

/// A file's hash and size. The Hub gives those of a large file with its redirect to the storage.
fn describe(client: &Client, mut target: String) -> Result<(String, u64)> {
    for _ in 0..10 {
        let response = client
            .http
            .send(|| Ok(client.request("HEAD", &target).header("accept-encoding", "identity").body(())?))?;
        let get = |name| header(&response, name);
        match get("location").filter(|_| response.status().is_redirection() && get("x-linked-size").is_none())
        {
            Some(location) => target = location.trim_start_matches('/').into(),
            None => {
                let hash = get("x-linked-etag")
                    .or(get("etag"))
                    .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
                let size = get("x-linked-size").or(get("content-length")).and_then(|size| size.parse().ok());
                let hash = hash.filter(|hash| {
                    !hash.is_empty() && hash.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
                });
                return hash.map(Into::into).zip(size).context("the Hub does not give its hash and size");
            }
        }
    }
    bail!("the Hub redirects in a circle")
}

/// Appends to `partial` until it has `size` bytes. Only tries that bring nothing new are counted.
fn complete(client: &Client, target: &str, partial: &Path, size: u64, transfer: Transfer) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(partial)?;
    let (mut buffer, mut furthest, mut failures) = (vec![0; 1 << 20], 0, 0);
    while let mut done = file.metadata()?.len()
        && done < size
    {
        (furthest, failures) = if done > furthest { (done, 0) } else { (furthest, failures + 1) };
        ensure!(failures <= TRIES, "the connection keeps breaking");
        std::thread::sleep(pause(failures) * u32::from(failures > 1));
        let response = client.http.send(|| {
            Ok(client.request("GET", target).header("range", format!("bytes={done}-")).body(())?)
        })?;
        if response.status() != 206 {
            file.set_len(0)?;
            done = 0;
        }
        let mut body = response.into_body().into_reader().take(size - done);
        while let Ok(read @ 1..) = body.read(&mut buffer) {
            file.write_all(&buffer[..read]).with_context(|| format!("cannot write {}", partial.display()))?;
            done += read as u64;
            transfer.reach(done);
        }
    }
    Ok(file.sync_all()?)
}
