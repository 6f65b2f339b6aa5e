//! The Hugging Face Hub: downloads through its standard cache, and uploads.
//!
//! This speaks the Hub's HTTP API itself, since the `hf-hub` crate neither resumes a download nor
//! uploads large files through LFS.

mod client;
mod download;
mod snapshot;
pub mod upload;

use std::collections::BTreeMap;
use std::sync::Mutex;

pub use snapshot::Snapshot;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Model,
    Dataset,
}

#[derive(Clone, Debug)]
pub struct Repository {
    pub kind: Kind,
    /// `owner/name`
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: String,
}

impl Repository {
    /// From `owner/name` or `owner/name@revision`.
    pub fn parse(kind: Kind, address: &str) -> Option<Self> {
        let (id, revision) = address.split_once('@').unwrap_or((address, "main"));
        let revision = percent_encoding::percent_decode_str(revision).decode_utf8().ok()?;
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
        };
        (id.split('/').count() == 2 && id.split('/').chain(revision.split('/')).all(is_part)).then(|| Self {
            kind,
            id: id.into(),
            revision: revision.into(),
        })
    }

    fn plural(&self) -> &'static str {
        if self.kind == Kind::Model { "models" } else { "datasets" }
    }

    /// The path of an API call about this repository.
    fn api(&self, call: &str) -> String {
        format!("api/{}/{}/{call}", self.plural(), self.id)
    }
}

/// The commit of each repository, by `models/owner/name@revision`.
pub type Commits = BTreeMap<String, String>;

/// Decides which commit a revision means, once, and remembers that.
#[derive(Default)]
pub struct Hub {
    commits: Mutex<Commits>,
    prefers_cache: bool,
}

impl Hub {
    /// Keeps to the commits that a run has recorded.
    pub fn at(commits: Commits) -> Self {
        Self { commits: commits.into(), prefers_cache: false }
    }

    /// Does not ask whether what is cached has a newer commit.
    pub fn preferring_cache() -> Self {
        Self { prefers_cache: true, ..Self::default() }
    }

    pub fn commits(&self) -> Commits {
        self.commits.lock().expect("no panic holds it").clone()
    }

    pub fn snapshot(&self, mut repository: Repository) -> anyhow::Result<Snapshot> {
        let key = format!("{}/{}@{}", repository.plural(), repository.id, repository.revision);
        let mut commits = self.commits.lock().expect("no panic holds it");
        repository.revision = commits.get(&key).unwrap_or(&repository.revision).clone();
        let snapshot = Snapshot::open(repository, self.prefers_cache)?;
        commits.insert(key, snapshot.commit.clone());
        Ok(snapshot)
    }
}
