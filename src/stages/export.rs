//! Stage 6: a run as files that stock tools load.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::open::{Model, ORIGIN};
use crate::files;
use crate::kernels::Precision;
use crate::model::{merge, peft};
use crate::run::recipe::Format;

#[derive(Serialize)]
pub struct Exported {
    pub format: Format,
    pub path: PathBuf,
    /// Of a merged model: the size of its rounding error as a share of its weights' size.
    pub drift: Option<f64>,
}

/// The folder appears whole or not at all. In the exact mode, merged weights stay f32.
pub fn export(model: &Model, format: Format, precision: Precision, path: &Path) -> Result<Exported> {
    let is_free = !path.exists() || path.is_dir() && files::list(path)?.is_empty();
    ensure!(is_free, "{} already exists; give another --out, or delete it", path.display());
    let adapter = model.adapter.as_ref().context("this model has no adapter to export")?;
    let drift = files::write_with(path, |draft| {
        files::write_json(&draft.join(ORIGIN), &model.origin)?;
        match format {
            Format::Adapter => peft::write(&model.base, adapter, &model.muting, draft).map(|()| None),
            Format::Merged => {
                merge::write(&model.base, adapter, &model.muting, precision == Precision::F32, draft)
                    .map(Some)
            }
        }
    })?;
    Ok(Exported { format, path: path.into(), drift })
}
