//! A model as a command names it: a Hub id, a model folder, an adapter folder, a run folder or a
//! run's checkpoint.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::data::example::Encoder;
use crate::data::prompt::{Prompt, Role};
use crate::files;
use crate::hub::Hub;
use crate::kernels::cpu::Cpu;
use crate::model::adapter::Adapter;
use crate::model::files::ModelFiles;
use crate::model::location::Location;
use crate::model::mask::Mask;
use crate::model::muting::{Muting, Part};
use crate::model::peft;
use crate::model::tensors::Tensors;
use crate::progress::note;
use crate::run::checkpoint::Checkpoint;
use crate::run::folder::{CHECKPOINT, IDENTITY, Identity, MASK};

/// What an export says of the run that it came from.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub prompt: Prompt,
    pub muting: Muting,
    /// The fingerprint of the run's checkpoint, or of the adapter's files.
    pub checkpoint: String,
}

pub const ORIGIN: &str = "parammute.json";

#[derive(Clone)]
pub struct Model {
    pub base: Rc<ModelFiles>,
    /// It may be empty.
    pub adapter: Adapter<Cpu>,
    /// What is still to be applied to the base model's weights.
    pub muting: Muting,
    pub mask: Option<Mask>,
    pub origin: Origin,
}

impl Model {
    pub fn plain(base: Rc<ModelFiles>, prompt: Prompt) -> Self {
        Self {
            base,
            adapter: Adapter::empty(1, 1.0),
            muting: Muting::default(),
            mask: None,
            origin: Origin { prompt, ..Origin::default() },
        }
    }

    /// `base` replaces the base model that an adapter or a run names.
    pub fn open(name: &str, base: Option<&str>, hub: &Hub) -> Result<Self> {
        if Path::new(name).join(IDENTITY).exists() || Path::new(name).is_file() {
            return Self::of_run(name.as_ref(), base);
        }
        let location = Location::open(name, hub)?;
        let origin: Origin =
            files::read_json_if_present(&location.fetch(&[ORIGIN])?.join(ORIGIN))?.unwrap_or_default();
        if !location.has(peft::CONFIG) {
            ensure!(base.is_none(), "--base is for an adapter or a run, and {name} is a whole model");
            return Ok(Self { origin, ..Self::plain(ModelFiles::open(location)?.into(), Prompt::default()) });
        }
        let folder = location.fetch(&peft::FILES)?;
        let base = base.map(Into::into).or(peft::Settings::load(folder)?.base()).context("it is not set");
        let base =
            base.and_then(|base| ModelFiles::open(Location::open(&base, hub)?)).with_context(|| {
                format!(
                    "cannot open the base_model_name_or_path of {} (give another with --base)",
                    folder.join(peft::CONFIG).display()
                )
            })?;
        let (adapter, muting) = peft::read(folder, &base)?;
        let origin = Origin {
            checkpoint: files::fingerprint(&[peft::CONFIG, peft::WEIGHTS].map(|name| folder.join(name)))?,
            ..origin
        };
        Ok(Self { base: base.into(), adapter, muting, mask: None, origin })
    }

    /// `path` is a run folder, or one of its checkpoints.
    pub fn of_run(path: &Path, base: Option<&str>) -> Result<Self> {
        let checkpoint = if path.is_file() { path.into() } else { path.join(CHECKPOINT) };
        let folder = checkpoint.parent().unwrap_or(path);
        let identity = Identity::load_if_present(folder)?.with_context(|| {
            format!("{} is not a run folder or a checkpoint in one: there is no {IDENTITY}", path.display())
        })?;
        ensure!(
            checkpoint.exists(),
            "{} has no checkpoint yet; run `parammute train` on it first",
            folder.display()
        );
        let base = Location::open(base.unwrap_or(&identity.recipe.model), &Hub::at(identity.commits))
            .and_then(ModelFiles::open);
        let base = base.context("cannot open the run's base model (if it has moved, give it with --base)")?;
        ensure!(
            base.fingerprint()? == identity.model,
            "the weights or config of {} are not those that {} was trained on; give those with --base, or train again",
            base.location.name,
            folder.display()
        );
        Self::plain(base.into(), identity.recipe.prompt).tuned(&checkpoint)
    }

    /// This base model with the muting of the run in `folder`.
    pub fn muted(&self, muting: Muting, folder: &Path) -> Result<Self> {
        let mask = (!muting.fits_an_adapter()).then(|| Mask::open(&folder.join(MASK))).transpose()?;
        Ok(Self { muting, mask, ..self.clone() })
    }

    /// This base model as a checkpoint has it.
    pub fn tuned(&self, path: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::load(path, &self.base.config, &Default::default())?;
        if !checkpoint.is_finished() {
            note(format!("The run is unfinished; using {}, of step {}", path.display(), checkpoint.step));
        }
        let Checkpoint { adapter, muting, .. } = checkpoint;
        let mut model = Self { adapter, ..self.muted(muting.clone(), path.parent().unwrap_or(path))? };
        let sources = [path.into()].into_iter().chain(model.mask.iter().map(|_| path.with_file_name(MASK)));
        model.origin =
            Origin { muting, checkpoint: files::fingerprint(&Vec::from_iter(sources))?, ..model.origin };
        Ok(model)
    }

    /// With what a merged model's weights already have.
    pub fn all_muting(&self) -> &Muting {
        if self.muting.layers.is_empty() { &self.origin.muting } else { &self.muting }
    }

    pub fn title(&self) -> String {
        self.base.location.public_name() + if self.adapter.updates.is_empty() { "" } else { ", tuned" }
    }

    pub fn is_base(&self) -> bool {
        self.adapter.updates.is_empty() && self.muting.changes_nothing()
    }

    pub fn is_merged(&self) -> bool {
        self.adapter.updates.is_empty()
            && self.muting.layers.is_empty()
            && !self.origin.checkpoint.is_empty()
            && self.base.location.has(ORIGIN)
    }

    /// The model that this one was made from.
    pub fn untuned(&self) -> Result<Self> {
        ensure!(
            !self.is_merged(),
            "beliefs and comparisons need the base model, which a merged model no longer has; give its run or its adapter"
        );
        Ok(Self::plain(self.base.clone(), Prompt { quote: false, ..self.origin.prompt.clone() }))
    }

    /// Replaces the layers or the λ that the model came with. New layers are silenced by default.
    pub fn mute(&mut self, layers: Option<Vec<usize>>, lambda: Option<f64>) -> Result<()> {
        ensure!(
            !self.is_merged() || self.origin.muting.changes_nothing() || layers.is_none() && lambda.is_none(),
            "this model's weights already mute {}; for another muting, give its run or its adapter",
            self.origin.muting
        );
        let own = (!self.muting.layers.is_empty()).then_some(self.muting.lambda);
        self.base
            .config
            .check_fork(layers.is_some() || self.origin.muting != Muting::default() || own.is_some())?;
        ensure!(
            lambda.is_none() || layers.is_some() || own.is_some(),
            "--lambda needs --mute, since this model brings no muted layers"
        );
        ensure!(
            self.muting.part != Part::Parameters
                || layers.is_none() && (lambda.is_none() || self.mask.is_some()),
            "this run mutes single parameters, which were chosen for its own layers and λ"
        );
        self.muting.lambda = lambda.or(own).unwrap_or(self.muting.lambda);
        if let Some(layers) = layers {
            self.muting = Muting { layers, lambda: lambda.or(own).unwrap_or(0.0), part: self.muting.part };
        }
        self.muting.check(&self.base.config)
    }

    /// The base model's, with any single parameters muted.
    pub fn weights(&self) -> Result<Tensors> {
        let mut weights = self.base.weights()?;
        self.mask
            .iter()
            .try_for_each(|mask| mask.apply(&mut weights, self.muting.lambda as f32))
            .map(|()| weights)
    }

    pub fn encoder(&self, role: Role) -> Encoder<'_> {
        Encoder { chat: &self.base.chat, prompt: &self.origin.prompt, role }
    }
}
