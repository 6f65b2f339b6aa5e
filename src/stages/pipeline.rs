//! The stages in a run folder. Each keeps its result there, and is not done again.

use std::path::Path;

use anyhow::{Result, ensure};

use super::choose::{choose, given};
use super::compare::{Comparison, compare};
use super::evaluate::{Decoding, PREDICTIONS, respond, with_predictions, write_predictions};
use super::export::{Exported, export};
use super::gradient::Division;
use super::job::Job;
use super::locate::{FEWEST_OF_A_LABEL, Located, locate};
use super::open::{Model, ORIGIN, Origin};
use super::train::train;
use crate::data::row::Needs;
use crate::data::source::{self, Set};
use crate::files;
use crate::kernels::{Kernels, Precision};
use crate::model::adapter::Adapter;
use crate::model::decoder::Decoder;
use crate::model::generate::Sampling;
use crate::model::memory::{Plan, Training};
use crate::model::muting::Muting;
use crate::progress::note;
use crate::run::checkpoint::Checkpoint;
use crate::run::folder::{ADAPTER, CHECKPOINT, EVAL, FORMAT, Identity, LAYERS, MERGED, RECIPE, RunFolder};
use crate::run::recipe::Format;

/// A job on a device.
pub struct Pipeline<'a, B: Kernels> {
    pub job: &'a Job,
    pub precision: Precision,
    pub device: B::Device,
}

impl<B: Kernels> Pipeline<'_, B> {
    /// Each stage maps the weights anew, so that what one has read does not stay resident in the next.
    fn decoder(&self) -> Result<Decoder<B>> {
        Decoder::load(&self.job.base.config, self.job.base.weights()?, self.precision, &self.device)
    }

    fn identity(&self) -> Result<Identity> {
        let (recipe, data) = (self.job.recipe.clone(), self.job.fingerprint.clone());
        Ok(Identity {
            format: FORMAT,
            recipe,
            precision: self.precision,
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
        let tokens =
            B::pass_tokens(base.config.hidden).min(longest.saturating_mul(scaled.batch_size)).max(longest);
        let (muting, operand) = (muting.unwrap_or(&expected), B::operand_type(self.precision));
        Training { config: &base.config, muting, rank: scaled.rank, operand, tokens }
            .plan(B::memory(&self.device))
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
        self.decoder()?;
        RunFolder::check(folder, &self.identity()?)
    }

    pub fn claim(&self, folder: &Path) -> Result<RunFolder> {
        self.decoder()?;
        RunFolder::claim(folder, &self.identity()?)
    }

    /// Measures the gaps if the layers depend on them, or if `with_gaps` asks for them anyway.
    pub fn locate(&self, run: &RunFolder, with_gaps: bool) -> Result<Located> {
        let recipe = &self.job.recipe;
        let with_gaps = with_gaps || self.needs_gaps();
        let located = match files::read_json_if_present::<Located>(&run.join(LAYERS))? {
            Some(located) if located.evidence.is_some() || !with_gaps => located,
            _ if with_gaps => locate(self.job, &self.decoder()?)?,
            _ => Located { choice: choose(self.job, &self.decoder()?, &[])?, evidence: None },
        };
        located.choice.muting.check(&self.job.base.config)?;
        files::write_json(&run.join(LAYERS), &located)?;
        files::write(
            &run.join(RECIPE),
            toml::to_string(&recipe.resolved(self.job.scaled, &located.choice.muting))?,
        )?;
        Ok(located)
    }

    pub fn train(&self, run: &RunFolder, muting: &Muting) -> Result<()> {
        let (job, path) = (self.job, run.join(CHECKPOINT));
        let state = if path.exists() {
            let state = Checkpoint::load(&path, &job.base.config, &self.device)?;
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
                &self.device,
            );
            job.init.iter().for_each(|init| adapter.start_from(&init.to(&self.device), &job.base.config));
            Checkpoint::start(adapter, muting.clone())
        };
        let division = Division {
            pass_tokens: B::pass_tokens(job.base.config.hidden),
            stretches: self.plan(Some(muting))?.stretches,
        };
        train(job, &self.decoder()?.muted(muting), &job.recipe.loss, &division, state, &run.path).map(drop)
    }

    /// Compares the base model with the run's on each evaluation set.
    pub fn evaluate(&self, run: &RunFolder, tuned: &Model) -> Result<Vec<Comparison>> {
        if self.job.eval.is_empty() {
            return Ok(Vec::new());
        }
        let folder = run.join(EVAL);
        let before =
            self.predictions(&folder.join(format!("base-{PREDICTIONS}")), "Evaluating before", || {
                self.decoder()
            })?;
        let after = self.predictions(&folder.join(PREDICTIONS), "Evaluating after", || {
            tuned.decoder(self.precision, &self.device)
        })?;
        let recipe = &self.job.recipe;
        let comparisons: Vec<_> = before
            .iter()
            .zip(&after)
            .map(|(before, after)| compare(before, after, recipe.eval.scoring, recipe.seed))
            .collect();
        files::write_json(&folder.join("results.json"), &comparisons)?;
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
        write_predictions(path, &sets).map(|()| sets)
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
            export(tuned, format, self.precision, &path)
        };
        self.job.recipe.export.formats.iter().map(export).collect()
    }
}
