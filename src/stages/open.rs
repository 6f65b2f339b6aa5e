//! A model as a command names it: a Hub id, a model folder, an adapter folder or a run folder.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::data::example::Encoder;
use crate::data::prompt::{Prompt, Role};
use crate::files;
use crate::kernels::{Engine, Kernels, cpu::Cpu};
use crate::model::adapter::Adapter;
use crate::model::decoder::Decoder;
use crate::model::files::ModelFiles;
use crate::model::muting::Muting;
use crate::model::peft;
use crate::progress::note;
use crate::run::checkpoint::Checkpoint;
use crate::run::folder::{CHECKPOINT, IDENTITY, Identity};

/// What an export says of the run that it came from.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub prompt: Prompt,
    pub muting: Muting,
    /// The fingerprint of the run's checkpoint.
    pub checkpoint: String,
}

pub const ORIGIN: &str = "parammute.json";

pub struct Model {
    pub base: ModelFiles,
    pub adapter: Option<Adapter<Cpu>>,
    /// What is still to be applied to the base model's weights.
    pub muting: Muting,
    pub origin: Origin,
}

impl Model {
    pub fn open(name: &str) -> Result<Self> {
        let folder = Path::new(name);
        if folder.join(IDENTITY).exists() {
            return Self::of_run(folder);
        }
        let origin = files::read_json_if_present(&folder.join(ORIGIN))?.unwrap_or_default();
        if !folder.join(peft::CONFIG).exists() {
            return Ok(Self {
                base: ModelFiles::open(name)?,
                adapter: None,
                muting: Muting::default(),
                origin,
            });
        }
        let base = peft::Settings::load(folder)?
            .base_model_name_or_path
            .context("it is not set")
            .and_then(|base| ModelFiles::open(&base));
        let base = base.with_context(|| {
            format!("cannot open the base_model_name_or_path of {}", folder.join(peft::CONFIG).display())
        })?;
        let (adapter, muting) = peft::read(folder, &base)?;
        Ok(Self { base, adapter: Some(adapter), muting, origin })
    }

    pub fn of_run(folder: &Path) -> Result<Self> {
        let identity = Identity::load_if_present(folder)?;
        let identity = identity
            .with_context(|| format!("{} is not a run folder: it has no {IDENTITY}", folder.display()))?;
        ensure!(
            folder.join(CHECKPOINT).exists(),
            "{} has no checkpoint yet; run `parammute train` on it first",
            folder.display()
        );
        let base = ModelFiles::open(&identity.recipe.model).with_context(|| {
            format!(
                "cannot open the run's base model (if it has moved, correct `model` in {})",
                folder.join(IDENTITY).display()
            )
        })?;
        ensure!(
            base.fingerprint()? == identity.model,
            "the weights or config of {} are not those that {} was trained on; put those back, or train again",
            base.name,
            folder.display()
        );
        let checkpoint = Checkpoint::load(&folder.join(CHECKPOINT), &base.config, &Default::default())?;
        if !checkpoint.is_finished() {
            note(format!(
                "{} is unfinished; using its checkpoint of step {}",
                folder.display(),
                checkpoint.step
            ));
        }
        let Checkpoint { adapter, muting, .. } = checkpoint;
        let checkpoint = files::fingerprint(&[folder.join(CHECKPOINT)])?;
        let origin = Origin { prompt: identity.recipe.prompt, muting: muting.clone(), checkpoint };
        Ok(Self { base, adapter: Some(adapter), muting, origin })
    }

    /// Replaces the layers or the λ that the model came with. New layers are silenced by default.
    pub fn mute(&mut self, layers: Option<Vec<usize>>, lambda: Option<f64>) -> Result<()> {
        let is_merged = self.adapter.is_none() && !self.origin.muting.changes_nothing();
        ensure!(
            !is_merged || layers.is_none() && lambda.is_none(),
            "this model's weights already mute {}; for another muting, give its run or its adapter",
            self.origin.muting
        );
        let own = (!self.muting.layers.is_empty()).then_some(self.muting.lambda);
        ensure!(
            lambda.is_none() || layers.is_some() || own.is_some(),
            "--lambda needs --mute, since this model brings no muted layers"
        );
        self.muting.lambda = lambda.or(own).unwrap_or(0.0);
        if let Some(layers) = layers {
            self.muting.layers = layers;
        }
        self.muting.check(&self.base.config)
    }

    pub fn decoder<B: Kernels>(&self, engine: &Engine<B>) -> Result<Decoder<B>> {
        let decoder = Decoder::load(&self.base.config, self.base.weights()?, &self.muting, engine)?;
        let adapt = |decoder: Decoder<B>, adapter: &Adapter<Cpu>| {
            decoder.adapted(&adapter.to(&engine.device)).for_inference()
        };
        Ok(self.adapter.iter().fold(decoder, adapt))
    }

    pub fn encoder(&self, role: Role) -> Encoder<'_> {
        Encoder { chat: &self.base.chat, prompt: &self.origin.prompt, role }
    }
}
