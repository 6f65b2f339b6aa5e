//! A repository at one commit, in the cache that the Hub's own clients use.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::client::{self, Client, escaped};
use super::download::download;
use super::{Kind, Repository};
use crate::files;
use crate::http::Refusal;

#[derive(Clone)]
pub struct Snapshot {
    pub repository: Repository,
    pub commit: String,
    /// Holds those of the files that have been fetched.
    pub folder: PathBuf,
    /// All the files; or those cached, if another program filled the cache and the Hub is out of reach.
    pub files: Vec<String>,
    /// The header of its README.
    pub card: serde_json::Value,
}

/// What the Hub says of a revision. A copy is kept, so that a commit is asked about only once.
#[derive(Serialize, Deserialize)]
struct Info {
    sha: String,
    siblings: Vec<Sibling>,
    #[serde(default, rename = "cardData")]
    card: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
struct Sibling {
    rfilename: String,
}

fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

impl Repository {
    pub(super) fn cache(&self) -> PathBuf {
        client::cache().join(format!("{}--{}", self.plural(), self.id.replace('/', "--")))
    }

    fn listing(&self, commit: &str) -> PathBuf {
        self.cache().join(format!(".listings/{commit}.json"))
    }

    /// What the cache knows of this revision, and whether that came from the Hub's own listing.
    fn cached(&self) -> Option<(Info, bool)> {
        let noted = std::fs::read_to_string(self.cache().join("refs").join(&self.revision));
        let commit = noted.map_or(self.revision.clone(), |commit| commit.trim().into());
        if let Ok(info) = files::read_json(&self.listing(&commit)) {
            return Some((info, true));
        }
        let folder = self.cache().join("snapshots").join(&commit);
        let name = |path: PathBuf| {
            Some(Sibling { rfilename: path.strip_prefix(&folder).ok()?.to_str()?.replace('\\', "/") })
        };
        let siblings = files::walk(&folder).ok()?.into_iter().filter_map(name).collect();
        Some((Info { sha: commit, siblings, card: Default::default() }, false))
    }

    fn ask(&self, client: Client) -> Result<Info> {
        let info: Info = client.get(&self.api(&format!("revision/{}", escaped(&self.revision))))?;
        let stays_inside = |file: &Sibling| {
            Path::new(&file.rfilename).components().all(|part| matches!(part, Component::Normal(_)))
        };
        ensure!(is_hash(&info.sha) && info.siblings.iter().all(stays_inside), "its listing is malformed");
        Ok(info)
    }

    fn remember(&self, info: &Info) -> Result<()> {
        files::write_json(&self.listing(&info.sha), info)?;
        if is_hash(&self.revision) {
            Ok(())
        } else {
            files::write(&self.cache().join("refs").join(&self.revision), &info.sha)
        }
    }

    /// `error` with what to do about it.
    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let (Self { id, revision, .. }, client) = (self, Client::new());
        let page =
            format!("{}/{}{id}", client.endpoint, if self.kind == Kind::Dataset { "datasets/" } else { "" });
        let log_in = if client.has_token() {
            "check that your token may read it"
        } else {
            "set HF_TOKEN or run `hf auth login`"
        };
        let remedy = match Refusal::lasting(&error).map(|refusal| &*refusal.code) {
            Some("GatedRepo") => format!("it is gated: accept its terms at {page}, and {log_in}"),
            Some("RevisionNotFound") => format!("it has no revision {revision}"),
            Some(_) => format!("check the name; if it is private or gated, {log_in}"),
            None => "check the network and the disk; the same command goes on from here".into(),
        };
        error.context(format!("cannot download {id} from the Hub ({remedy})"))
    }
}

impl Snapshot {
    pub(super) fn open(repository: Repository, prefers_cache: bool) -> Result<Self> {
        let asked = |client| repository.ask(client).map_err(|error| repository.explain(error));
        let info = match repository.cached() {
            Some((info, _)) if client::is_offline() => info,
            Some((info, true)) if prefers_cache || info.sha == repository.revision => info,
            // A cache that cannot be written still serves what it has.
            Some((cached, _)) => asked(Client::impatient())
                .and_then(|info| repository.remember(&info).map(|()| info))
                .unwrap_or(cached),
            None => {
                ensure!(
                    !client::is_offline(),
                    "{} is not in the cache; unset HF_HUB_OFFLINE to download it",
                    repository.id
                );
                asked(Client::new()).and_then(|info| repository.remember(&info).map(|()| info))?
            }
        };
        Ok(Self {
            folder: repository.cache().join("snapshots").join(&info.sha),
            commit: info.sha,
            files: info.siblings.into_iter().map(|file| file.rfilename).collect(),
            card: info.card,
            repository,
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    /// Those of these files that the repository has and the cache lacks.
    pub fn missing<'a>(&self, names: &'a [impl AsRef<str>]) -> Vec<&'a str> {
        names
            .iter()
            .map(AsRef::as_ref)
            .filter(|name| self.has(name) && !self.folder.join(name).exists())
            .collect()
    }

    /// Brings those of these files that the repository has into the folder.
    pub fn fetch(&self, names: &[impl AsRef<str>]) -> Result<()> {
        let missing = self.missing(names);
        let Some(first) = missing.first() else { return Ok(()) };
        ensure!(
            !client::is_offline(),
            "{first} of {} is not in the cache; unset HF_HUB_OFFLINE to download it",
            self.repository.id
        );
        let client = Client::new();
        let fetched = missing
            .par_iter()
            .try_for_each(|name| download(&client, self, name).with_context(|| name.to_string()));
        fetched.map_err(|error| self.repository.explain(error))
    }
}
