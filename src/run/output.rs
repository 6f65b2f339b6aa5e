//! A folder that a command writes its results to. It overwrites only what that command has made.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::{files, team};

pub const REPORT: &str = "report.html";
pub const FIGURES: &str = "figures";
pub const EVAL: &str = "eval";
pub const CACHE: &str = "cache";

/// Keeps other processes out of `folder`, and clears away what a killed one left there.
pub(super) fn lock(folder: &Path) -> Result<File> {
    let lock = std::fs::create_dir_all(folder).and_then(|()| File::create(folder.join(".lock")));
    let lock = lock.with_context(|| format!("cannot write to {}", folder.display()))?;
    if let Err(std::fs::TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another run is using {}; wait for it, or give another --out", folder.display());
    }
    let written = ["", CACHE, EVAL, FIGURES].map(|name| folder.join(name));
    written
        .iter()
        .filter(|folder| folder.is_dir())
        .try_for_each(|folder| files::remove_drafts(folder))
        .map(|()| lock)
}

pub struct Output {
    pub path: PathBuf,
    /// The leader's.
    _claim: Option<Claim>,
}

struct Claim {
    /// A file that says whose the `outputs` are.
    mark: PathBuf,
    outputs: Vec<PathBuf>,
    _lock: File,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.outputs.iter().any(|output| output.exists()) {
            drop(std::fs::remove_file(&self.mark));
        }
    }
}

impl Output {
    /// `names` are what `command` will write, and `inputs` the files that it reads.
    pub fn claim(path: &Path, command: &str, names: &[&str], inputs: &[PathBuf]) -> Result<Self> {
        let claim = || {
            files::check_writable(path)?;
            let mark = path.join(format!(".parammute-{command}"));
            for existing in names.iter().filter_map(|name| path.join(name).canonicalize().ok()) {
                ensure!(
                    mark.exists() && !inputs.contains(&existing),
                    "{} holds data that would be lost; give another --out",
                    existing.display()
                );
            }
            let _lock = lock(path)?;
            files::write(&mark, "")?;
            Ok(Some(Claim { mark, outputs: names.iter().map(|name| path.join(name)).collect(), _lock }))
        };
        Ok(Self { path: path.into(), _claim: team::lead(claim)? })
    }
}
