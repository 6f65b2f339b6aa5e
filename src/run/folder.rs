//! A run's folder. It belongs to one recipe, one model, one set of data, and one process at a time.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::output::{self, CACHE, EVAL, FIGURES, REPORT};
use super::recipe::{Format, Recipe};
use super::recipe_file::{differences, load};
use crate::data::template::Time;
use crate::hub::Commits;
use crate::kernels::Precision;
use crate::{files, team};

/// The version of the folder's layout and of its checkpoint.
pub const FORMAT: u32 = 2;

pub const IDENTITY: &str = "run.json";
pub const RECIPE: &str = "recipe.toml";
pub const LAYERS: &str = "layers.json";
pub const METRICS: &str = "metrics.jsonl";
pub const TENSORBOARD: &str = "tensorboard";
pub const CHECKPOINT: &str = "checkpoint.safetensors";
pub const BEST: &str = "best.safetensors";
pub const MASK: &str = "mask.safetensors";

/// All that a run's results depend on.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub format: u32,
    /// As it was asked for, before anything open was resolved.
    pub recipe: Recipe,
    pub precision: Precision,
    /// What a chat template takes to be now, for as long as the run lasts.
    pub started: Time,
    /// The fingerprint of the base model.
    pub model: String,
    /// The fingerprint of the tokenised rows and of `lora.init`.
    pub data: String,
    /// Of what the run has taken from the Hub.
    #[serde(default)]
    pub commits: Commits,
}

impl Identity {
    pub fn load_if_present(folder: &Path) -> Result<Option<Self>> {
        folder.join(IDENTITY).exists().then(|| Self::load(folder)).transpose()
    }

    fn load(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Versioned { format } = files::read_json(&folder.join(IDENTITY))?;
        ensure!(
            format <= FORMAT,
            "{} was written by a newer ParamMute (format {format}); upgrade to open it",
            folder.display()
        );
        let mut identity: Self = files::read_json(&folder.join(IDENTITY))?;
        if format == 1 {
            // Such a run trains on the rows that would now be held out for validation.
            identity.recipe.data.validation = Some(0);
        }
        Ok(identity)
    }

    /// Of the run that `folder` holds, if it has got far enough to be taken up again.
    pub fn of_work_in(folder: &Path) -> Result<Option<Self>> {
        Ok(Self::load_if_present(folder)?.filter(|_| holds_work(folder)))
    }

    /// `recipe` as this run has it: its resolved recipe stands for the one that it was asked with, and a
    /// run without a validation split keeps to that.
    pub fn as_asked(&self, mut recipe: Recipe, folder: &Path) -> Recipe {
        if load(&folder.join(RECIPE).to_string_lossy(), &[]).is_ok_and(|resolved| resolved == recipe) {
            return self.recipe.clone();
        }
        if self.recipe.data.validation == Some(0) {
            recipe.data.validation.get_or_insert(0);
        }
        recipe
    }

    fn differences(&self, new: &Self) -> Result<Vec<String>> {
        // These say where things are, which the fingerprints see through, or when to save.
        const FREE: [&str; 5] = ["model:", "data.train:", "data.eval:", "lora.init:", "train.save_every:"];
        let mut found = differences(&self.recipe.for_training(), &new.recipe.for_training())?;
        found.retain(|difference| !FREE.iter().any(|key| difference.starts_with(key)));
        found.extend((self.model != new.model).then(|| "the model's weights or config have changed".into()));
        if found.is_empty() && self.data != new.data {
            found.push("the data, their tokens or `lora.init` have changed".into());
        }
        found.extend(
            (self.precision != new.precision)
                .then(|| format!("--precision: {:?} → {:?}", self.precision, new.precision).to_lowercase()),
        );
        Ok(found)
    }
}

pub struct RunFolder {
    pub path: PathBuf,
    /// The leader's.
    _lock: Option<File>,
}

impl RunFolder {
    /// Refuses a folder that holds another run's work, or whose files this one would overwrite.
    pub fn check(path: &Path, identity: &Identity) -> Result<()> {
        files::check_writable(path)?;
        if let Some(old) = Identity::load_if_present(path)? {
            let differences = if holds_work(path) { old.differences(identity)? } else { Vec::new() };
            ensure!(
                differences.is_empty(),
                "{} holds a different run; give another --out, or delete that folder.\n  {}",
                path.display(),
                differences.join("\n  ")
            );
        } else if let Some(name) =
            [RECIPE, LAYERS, METRICS, TENSORBOARD, CHECKPOINT, BEST, MASK, EVAL, CACHE, REPORT, FIGURES]
                .into_iter()
                .chain(Format::value_variants().iter().map(|format| format.folder()))
                .find(|name| path.join(name).exists())
        {
            bail!(
                "{} is not a run folder, and a run would overwrite its {name}; give another --out",
                path.display()
            );
        }
        Ok(())
    }

    /// Starts a run in `path`, or takes up the same run there.
    pub fn claim(path: &Path, identity: impl FnOnce() -> Result<Identity>) -> Result<Self> {
        let lock = team::lead(|| Self::lock(path, &identity()?).map(Some))?;
        ensure!(
            path.join(IDENTITY).exists(),
            "{} must be on a file system that all processes share",
            path.display()
        );
        Ok(Self { path: path.into(), _lock: lock })
    }

    fn lock(path: &Path, identity: &Identity) -> Result<File> {
        Self::check(path, identity)?;
        let lock = output::lock(path)?;
        Self::check(path, identity)?;
        for left in [LAYERS, BEST, MASK]
            .map(|name| path.join(name))
            .iter()
            .filter(|left| left.exists() && !holds_work(path))
        {
            std::fs::remove_file(left)?;
        }
        files::write_json(&path.join(IDENTITY), identity)?;
        Ok(lock)
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }
}

/// Whether there is a checkpoint or measured gaps. A run that failed before either may be replaced.
fn holds_work(path: &Path) -> bool {
    let has_gaps = |layers: serde_json::Value| layers.get("gap").is_some();
    path.join(CHECKPOINT).exists() || files::read_json(&path.join(LAYERS)).is_ok_and(has_gaps)
}
