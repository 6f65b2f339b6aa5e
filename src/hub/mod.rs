//! Models and data sets from the Hugging Face Hub, through its standard cache.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Result, anyhow, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, repository::RepoType};

use crate::progress::{self, Task};

#[derive(Clone, Copy)]
pub enum Kind {
    Model,
    Dataset,
}

/// Whether `name` has the form `owner/name`.
pub fn is_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

/// The cached folder of a repository, whichever of its files are there. Uses no network.
pub fn cached(kind: Kind, id: &str) -> Option<PathBuf> {
    let plural = match kind {
        Kind::Model => "models",
        Kind::Dataset => "datasets",
    };
    let repository = hf_hub::resolve_cache_dir().join(format!("{plural}--{}", id.replace('/', "--")));
    let commit = std::fs::read_to_string(repository.join("refs/main")).ok()?;
    Some(repository.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
}

/// Downloads the files that match `patterns`, and gives the folder that holds them.
pub fn download(kind: Kind, id: &str, patterns: &[&str]) -> Result<PathBuf> {
    ensure!(is_id(id), "{id} is not a Hub id, which has the form owner/name");
    if std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
    {
        return cached(kind, id)
            .ok_or_else(|| anyhow!("{id} is not in the cache; unset HF_HUB_OFFLINE to download it"));
    }
    let (owner, name) = hf_hub::split_id(id);
    let folder = HFClientSync::new().and_then(|client| match kind {
        Kind::Model => snapshot(&client.model(owner, name), patterns),
        Kind::Dataset => snapshot(&client.dataset(owner, name), patterns),
    });
    folder.map_err(|error| {
        let remedy = match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
                "check the name; if it is gated or private, ask for access on its page and set HF_TOKEN"
            }
            _ => "check the network, or give a local path instead",
        };
        anyhow!(error).context(format!("cannot download {id} from the Hub ({remedy})"))
    })
}

fn snapshot<T: RepoType>(repository: &HFRepositorySync<T>, patterns: &[&str]) -> Result<PathBuf, HFError> {
    let patterns = patterns.iter().map(ToString::to_string).collect();
    repository.snapshot_download().allow_patterns(patterns).progress(Downloads::default()).send()
}

/// A task for each large file, with the megabytes that it has been told of.
#[derive(Default)]
struct Downloads(Mutex<HashMap<String, Download>>);

struct Download {
    task: Box<dyn Task>,
    megabytes: u64,
}

impl Downloads {
    fn report(&self, name: &str, done: u64, total: u64) {
        const MEGABYTE: u64 = 1_000_000;
        if total < 20 * MEGABYTE {
            return;
        }
        let mut downloads = self.0.lock().expect("reporting does not panic");
        let download = downloads.entry(name.into()).or_insert_with(|| Download {
            task: progress::task(&format!("Downloading {name}"), (total / MEGABYTE) as usize, "MB"),
            megabytes: 0,
        });
        let news = (done / MEGABYTE).saturating_sub(download.megabytes);
        download.megabytes += news;
        download.task.advance(news);
    }
}

impl ProgressHandler for Downloads {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files
                    .iter()
                    .for_each(|file| self.report(&file.filename, file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => {
                self.report("all files", *bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
