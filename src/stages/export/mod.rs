//! A run as files that stock tools load.

pub mod push;
mod verify;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::evaluate::findings::Findings;
use super::open::{Model, ORIGIN, Origin};
use crate::files;
use crate::hub::Hub;
use crate::kernels::Precision;
use crate::model::gguf::{self, modelfile};
use crate::model::{merge::Merged, peft};
use crate::progress::note;
use crate::run::folder::{CHECKPOINT, Identity};
use crate::run::output::EVAL;
use crate::run::recipe::Format;

const GGUF: &str = "model.gguf";
const MODELFILE: &str = "Modelfile";

#[derive(Serialize)]
pub struct Exported {
    pub format: Format,
    pub path: PathBuf,
    /// Of a merged model: the size of its rounding error as a share of its weights' size.
    pub drift: Option<f64>,
    /// The KL divergence of the export, loaded back, from the run. None for one that was already there.
    pub divergence: Option<f64>,
}

/// What an export's `parammute.json` holds. It has no row and no path.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    #[serde(flatten)]
    pub origin: Origin,
    /// A Hub id, or the bare name of a folder.
    pub base: String,
    #[serde(flatten)]
    pub findings: Findings,
}

impl Manifest {
    /// The results of the `run` count only if they were measured on this very model, asked plainly.
    fn new(model: &Model, run: &Path) -> Result<Self> {
        let is_measured = model.muting == model.origin.muting
            && run.join(CHECKPOINT).exists()
            && Identity::load_if_present(run)?
                .is_some_and(|identity| identity.recipe.eval.conditions().is_none());
        let findings = if is_measured { Findings::load(&run.join(EVAL))? } else { Findings::default() };
        Ok(Self {
            origin: Origin { muting: model.muting.clone(), ..model.origin.clone() },
            base: model.base.location.public_name(),
            findings,
        })
    }
}

/// Refuses a format that cannot hold this model faithfully.
pub fn check(model: &Model, format: Format) -> Result<()> {
    match format {
        Format::Adapter => ensure!(
            model.muting.fits_an_adapter(),
            "an adapter cannot mute single parameters; export this run as a merged model"
        ),
        Format::Merged => {}
        Format::Gguf | Format::GgufQ8 => gguf::check(&model.base)?,
    }
    Ok(())
}

/// Writes `model`, which came from `run`, to a folder, or to a `.gguf` file with a `.Modelfile` beside
/// it. That appears whole and checked, or not at all. In the exact mode, merged weights stay f32.
pub fn export(
    model: &Model,
    run: &Path,
    format: Format,
    precision: Precision,
    path: &Path,
) -> Result<Exported> {
    check(model, format)?;
    let is_gguf = matches!(format, Format::Gguf | Format::GgufQ8);
    let beside = (is_gguf && path.extension().is_some_and(|suffix| suffix.eq_ignore_ascii_case("gguf")))
        .then(|| path.with_extension(MODELFILE));
    for path in beside.as_deref().into_iter().chain([path]) {
        let is_free = !path.exists() || beside.is_none() && path.is_dir() && files::list(path)?.is_empty();
        ensure!(is_free, "{} already exists; give another --out, or delete it", path.display());
    }
    let (base, as_f32) = (&model.base, precision == Precision::F32);
    let is_rounded = is_gguf || format == Format::Merged && !as_f32;
    let untuned = Model::plain(base.clone(), model.origin.prompt.clone());
    let merged = || anyhow::Ok(Merged::new(base, model.weights()?, &model.adapter, &model.muting));
    let (drift, divergence) = files::write_with(path, |draft| {
        if beside.is_none() {
            files::write_json(&draft.join(ORIGIN), &Manifest::new(model, run)?)?;
        }
        match format {
            Format::Adapter => {
                peft::write(base, &model.adapter, &model.muting, draft)?;
                let stock = peft::read_as_peft_does(draft, base)?;
                Ok((
                    None,
                    verify::against(model, is_rounded, || Ok((Model { adapter: stock, ..untuned }, None)))?,
                ))
            }
            Format::Merged => {
                let drift = merged()?.write(as_f32, draft)?;
                Ok((
                    Some(drift),
                    verify::against(model, is_rounded, || {
                        Ok((Model::open(&draft.to_string_lossy(), None, &Hub::default())?, None))
                    })?,
                ))
            }
            Format::Gguf | Format::GgufQ8 => {
                let (file, name) = if beside.is_some() {
                    (draft.into(), path.file_name().unwrap_or_default().to_string_lossy())
                } else {
                    (draft.join(GGUF), GGUF.into())
                };
                gguf::write(&merged()?, format == Format::GgufQ8, &file)?;
                let read_back = || {
                    Ok((untuned, Some(gguf::read_back(&file, &merged()?, &draft.with_file_name("copy"))?)))
                };
                let divergence = verify::against(model, is_rounded, read_back)?;
                files::write(
                    &beside.clone().unwrap_or(draft.join(MODELFILE)),
                    modelfile::text(base, model.origin.prompt.system.as_deref(), &name)?,
                )?;
                Ok((None, divergence))
            }
        }
    })?;
    Ok(Exported { format, path: path.into(), drift, divergence: Some(divergence) })
}

/// Exports into the run's own folder. What is there of the same checkpoint stays.
pub fn into_run(
    model: &Model,
    formats: &[Format],
    precision: Precision,
    run: &Path,
) -> Result<Vec<Exported>> {
    let mut exports = Vec::new();
    for &format in formats {
        let path = run.join(format.folder());
        if let Err(error) = check(model, format) {
            note(format!("Not exported: {error}"));
            continue;
        }
        match files::read_json_if_present::<Origin>(&path.join(ORIGIN))? {
            Some(origin) if origin == model.origin => {
                files::write_json(&path.join(ORIGIN), &Manifest::new(model, run)?)?;
                exports.push(Exported { format, path, drift: None, divergence: None });
                continue;
            }
            Some(origin) if origin.checkpoint == model.origin.checkpoint => {
                note(format!("Not exported: {} holds this run muting {}", path.display(), origin.muting));
                continue;
            }
            // Of an earlier checkpoint. It goes at once, so that a kill leaves no half of it.
            Some(_) => std::fs::rename(&path, files::scratch_in(run)?.path().join("stale"))?,
            None => {}
        }
        exports.push(export(model, run, format, precision, &path)?);
    }
    Ok(exports)
}
