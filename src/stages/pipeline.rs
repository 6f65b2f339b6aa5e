//! The stages in a run folder. Each keeps its result there, and is not done again.

use std::path::Path;

use anyhow::{Result, ensure};

use super::choose::{choose, given};
use super::compare::{Comparison, compare};
use super::evaluate::{Decoding, PREDICTIONS, respond, with_predictions, write_predictions};
use super::export::{Exported, export};

use super::job::Job;
use super::locate::{FEWEST_OF_A_LABEL, Located, locate};
use super::open::{Model, ORIGIN, Origin};
use super::train::train;
use crate::data::row::Needs;
use crate::data::source::{self, Set};
use crate::kernels::{Engine, Kernels, cpu};
use crate::model::adapter::Adapter;
use crate::model::decoder::Decoder;
use crate::model::generate::Sampling;
use crate::model::memory::{Plan, Training};
use crate::model::muting::Muting;
use crate::progress::note;
use crate::run::checkpoint::Checkpoint;
use crate::run::folder::{ADAPTER, CHECKPOINT, EVAL, FORMAT, Identity, LAYERS, MERGED, RECIPE, RunFolder};
use crate::run::recipe::Format;
use crate::{files, team};

/// A job on a device.
pub struct Pipeline<'a, B: Kernels> {
    pub job: &'a Job,
    pub engine: &'a Engine<B>,
}

impl<B: Kernels> Pipeline<'_, B> {
    /// Each stage loads the weights anew, so that it holds only those that it reads.
    fn decoder(&self, muting: &Muting) -> Result<Decoder<B>> {
        Decoder::load(&self.job.base.config, self.job.base.weights()?, muting, self.engine)
    }

    /// On the CPU, loading reads no more than the names and the shapes.
    fn check_weights(&self) -> Result<()> {
        let (base, engine) = (&self.job.base, cpu::open(self.engine.precision));
        Decoder::load(&base.config, base.weights()?, &Muting::default(), &engine).map(drop)
    }

    fn identity(&self) -> Result<Identity> {
        let (recipe, data) = (self.job.recipe.clone(), self.job.fingerprint.clone());
        Ok(Identity {
            format: FORMAT,
            recipe,
            precision: self.engine.precision,
            started: self.job.started,
            model: self.job.base.fingerprint()?,
            data,
        })
    }

    /// The memory that training will take. Layers that are yet to be chosen count as the recipe implies.
    pub fn plan(&self, muting: Option<&Muting>) -> Result<Plan> {
        let Job { recipe, base, examples, scaled, .. } = self.job;
        let layers =
            recipe.mute.layers.clone().unwrap_or_else(|| (0..recipe.mute.count.unwrap_or(0)).collect());
        let expected = Muting { layers, lambda: recipe.mute.lambda.unwrap_or(1.0) };
        let longest = examples
            .iter()
            .map(|example| example.open().tokens() + example.closed().tokens())
            .max()
            .unwrap_or(0);
        let (muting, rank, batch_size) = (muting.unwrap_or(&expected), scaled.rank, scaled.batch_size);
        Training { config: &base.config, muting, engine: self.engine, rank, longest, batch_size }.plan()
    }

    fn needs_gaps(&self) -> bool {
        self.job.recipe.mute.layers.is_none() && given(&self.job.recipe).is_none()
    }

    /// Checks what needs the weights, unless they are still to be downloaded. Writes nothing.
    pub fn rehearse(&self, folder: &Path) -> Result<()> {
        let rows = self.job.sample.len();
        ensure!(
            rows >= 2 * FEWEST_OF_A_LABEL || !self.needs_gaps(),
            "locating needs at least {FEWEST_OF_A_LABEL} rows of each label, and has {rows} in all; give more, or pin `mute.layers`"
        );
        if self.job.base.needs_download() {
            note("The weights are not downloaded yet, so they and the run folder were not checked");
            return Ok(());
        }
        self.check_weights()?;
        RunFolder::check(folder, &self.identity()?)
    }

    pub fn claim(&self, folder: &Path) -> Result<RunFolder> {
        self.check_weights()?;
        RunFolder::claim(folder, || self.identity())
    }

    /// Measures the gaps if the layers depend on them, or if `with_gaps` asks for them anyway.
    pub fn locate(&self, run: &RunFolder, with_gaps: bool) -> Result<Located> {
        let recipe = &self.job.recipe;
        let with_gaps = with_gaps || self.needs_gaps();
        let located = match files::read_json_if_present::<Located>(&run.join(LAYERS))? {
            Some(located) if located.evidence.is_some() || !with_gaps => located,
            _ if with_gaps => locate(self.job, &self.decoder(&Muting::default())?)?,
            _ => {
                let measured = || choose(self.job, &self.decoder(&Muting::default())?, &[]);
                Located { choice: given(recipe).map_or_else(measured, Ok)?, evidence: None }
            }
        };
        located.choice.muting.check(&self.job.base.config)?;
        team::lead(|| {
            files::write_json(&run.join(LAYERS), &located)?;
            files::write(
                &run.join(RECIPE),
                toml::to_string(&recipe.resolved(self.job.scaled, &located.choice.muting))?,
            )
        })?;
        Ok(located)
    }

    pub fn train(&self, run: &RunFolder, muting: &Muting) -> Result<()> {
        let (job, path) = (self.job, run.join(CHECKPOINT));
        let state = if path.exists() {
            let state = Checkpoint::load(&path, &job.base.config, &self.engine.device)?;
            ensure!(
                state.muting == *muting,
                "{} was trained muting {}; undo the change to its {LAYERS}",
                run.path.display(),
                state.muting
            );
            if state.is_finished() {
                note("Training has already finished");
                return Ok(());
            }
            note(format!("Resuming after step {} of {}", state.step, job.scaled.steps));
            state
        } else {
            let mut adapter = Adapter::new(
                &job.base.config,
                muting,
                job.scaled.rank,
                job.scaled.alpha,
                job.recipe.seed,
                &self.engine.device,
            );
            job.init
                .iter()
                .for_each(|init| adapter.start_from(&init.to(&self.engine.device), &job.base.config));
            Checkpoint::start(adapter, muting.clone())
        };
        let division = self.plan(Some(muting))?.division;
        train(job, &self.decoder(muting)?, &job.recipe.loss, &division, state, &run.path).map(drop)
    }

    /// Compares the base model with the run's on each evaluation set.
    pub fn evaluate(&self, run: &RunFolder, tuned: &Model) -> Result<Vec<Comparison>> {
        if self.job.eval.is_empty() {
            return Ok(Vec::new());
        }
        let folder = run.join(EVAL);
        let before =
            self.predictions(&folder.join(format!("base-{PREDICTIONS}")), "Evaluating before", || {
                self.decoder(&Muting::default())
            })?;
        let after =
            self.predictions(&folder.join(PREDICTIONS), "Evaluating after", || tuned.decoder(self.engine))?;
        let recipe = &self.job.recipe;
        let comparisons: Vec<_> = before
            .iter()
            .zip(&after)
            .map(|(before, after)| compare(before, after, recipe.eval.scoring, recipe.seed))
            .collect();
        team::lead(|| files::write_json(&folder.join("results.json"), &comparisons))?;
        Ok(comparisons)
    }

    fn predictions(
        &self,
        path: &Path,
        task: &str,
        decoder: impl FnOnce() -> Result<Decoder<B>>,
    ) -> Result<Vec<Set>> {
        let (sets, settings) = (&self.job.eval, &self.job.recipe.eval);
        if path.exists() {
            let mut rows = source::read(&[path.display().to_string()], None, Needs::Prediction)?
                .remove(0)
                .rows
                .into_iter();
            let stored: Vec<_> = sets
                .iter()
                .map(|set| Set { name: set.name.clone(), rows: rows.by_ref().take(set.rows.len()).collect() })
                .collect();
            if stored.iter().zip(sets).all(|(stored, set)| stored.rows.len() == set.rows.len()) {
                return Ok(stored);
            }
        }
        let sampling = Sampling { temperature: settings.temperature, seed: self.job.recipe.seed };
        let decoding = Decoding { max_new_tokens: settings.max_new_tokens, sampling };
        let answers = respond(&decoder()?, &self.job.base.chat, &self.job.eval_prompts, decoding, task)?;
        let sets = with_predictions(sets.clone(), answers);
        team::lead(|| write_predictions(path, &sets)).map(|()| sets)
    }

    pub fn export(&self, run: &RunFolder, tuned: &Model) -> Result<Vec<Exported>> {
        let export = |&format: &Format| {
            let path = run.join(if format == Format::Adapter { ADAPTER } else { MERGED });
            match files::read_json_if_present::<Origin>(&path.join(ORIGIN))? {
                Some(origin) if origin == tuned.origin => return Ok(Exported { format, path, drift: None }),
                // Of an earlier checkpoint.
                Some(_) => std::fs::remove_dir_all(&path)?,
                None => {}
            }
            export(tuned, format, self.engine.precision, &path)
        };
        team::lead(|| self.job.recipe.export.formats.iter().map(export).collect())
    }
}
