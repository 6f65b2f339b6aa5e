//! Where a model's or an adapter's files are: in a folder, or on the Hub until they are asked for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::hub::{Hub, Kind, Repository, Snapshot};

pub struct Location {
    /// A Hub id, or the absolute path of a folder.
    pub name: String,
    pub folder: PathBuf,
    pub snapshot: Option<Snapshot>,
}

impl Location {
    pub fn open(name: &str, hub: &Hub) -> Result<Self> {
        if Path::new(name).is_dir() {
            let folder = std::fs::canonicalize(name)?;
            return Ok(Self { name: folder.display().to_string(), folder, snapshot: None });
        }
        let repository = Repository::parse(Kind::Model, name).with_context(|| {
            format!("the model {name} is neither a folder nor a Hub id of the form OWNER/NAME[@REVISION]")
        })?;
        let snapshot = hub
            .snapshot(repository)
            .with_context(|| format!("there is no folder {name}, so it was taken as a Hub id"))?;
        Ok(Self {
            name: snapshot.repository.id.clone(),
            folder: snapshot.folder.clone(),
            snapshot: Some(snapshot),
        })
    }

    pub fn has(&self, file: &str) -> bool {
        self.snapshot.as_ref().map_or_else(|| self.folder.join(file).exists(), |snapshot| snapshot.has(file))
    }

    /// The folder, with those of these files that there are.
    pub fn fetch(&self, files: &[impl AsRef<str>]) -> Result<&Path> {
        self.snapshot.iter().try_for_each(|snapshot| snapshot.fetch(files)).map(|()| &*self.folder)
    }

    /// A name that is fit to publish: a folder's says nothing of where it lies.
    pub fn public_name(&self) -> String {
        match self.snapshot {
            Some(_) => self.name.clone(),
            None => self.folder.file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }
}
