//! The stages in a run folder. Each keeps its result there, and is not done again.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::belief::elicit;
use super::evaluate::findings::{Findings, Performance};
use super::export::{self, Exported};
use super::job::Job;
use super::locate::choose::{choose, needs_gaps};
use super::locate::{FEWEST_OF_A_LABEL, Located, locate, saliency};
use super::open::Model;
use super::train::anchor::{self, Anchored};
use super::train::preference::{self, Preference};
use super::train::{loss::Margin, train};
use super::workshop::{Respondent, Workshop};
use crate::kernels::{Kernels, cpu};
use crate::model::adapter::Adapter;
use crate::model::decoder::Decoder;
use crate::model::mask::Mask;
use crate::model::memory::{Plan, Training};
use crate::model::muting::Muting;
use crate::progress::note;
use crate::run::checkpoint::Checkpoint;
use crate::run::folder::{CHECKPOINT, FORMAT, Identity, LAYERS, MASK, RECIPE, RunFolder};
use crate::run::output::{CACHE, EVAL};
use crate::run::recipe::{Objective, Recipe};
use crate::{files, team};

/// A job on a device, in a folder.
pub struct Pipeline<'a, B: Kernels> {
    job: &'a Job,
    workshop: &'a Workshop<B>,
    folder: &'a Path,
    /// A sweep's runs share one.
    pub cache: PathBuf,
    base: Model,
}

pub struct Finished {
    /// Keeps other runs out for as long as this lives.
    pub run: RunFolder,
    pub located: Located,
    /// Of the base model and of the tuned one.
    pub performances: [Performance; 2],
    pub findings: Findings,
    pub exports: Vec<Exported>,
}

impl<'a, B: Kernels> Pipeline<'a, B> {
    pub fn new(job: &'a Job, workshop: &'a Workshop<B>, folder: &'a Path) -> Self {
        Self {
            job,
            workshop,
            folder,
            cache: folder.join(CACHE),
            base: Model::plain(job.base.clone(), job.recipe.prompt.clone()),
        }
    }

    /// Every stage. `on_located` hears of the muting before training starts.
    pub fn run(&self, on_located: impl FnOnce(&Located)) -> Result<Finished> {
        self.run_evaluating_into(&self.folder.join(EVAL), on_located)
    }

    pub fn run_evaluating_into(&self, results: &Path, on_located: impl FnOnce(&Located)) -> Result<Finished> {
        self.plan(None)?;
        let run = self.claim()?;
        let located = self.locate(&run, false)?;
        on_located(&located);
        self.train(&run, &located.choice.muting)?;
        let tuned = self.base.tuned(&run.join(CHECKPOINT))?;
        let mut recipe = self.job.recipe.clone();
        recipe.eval.lambda.take_if(|_| tuned.muting.layers.is_empty());
        let performances = self.evaluate(&tuned, &recipe)?;
        let findings = Findings::record(&performances, &recipe, results)?;
        let exports = team::lead(|| {
            export::into_run(
                &tuned,
                &self.job.recipe.export.formats,
                self.workshop.engine.precision,
                self.folder,
            )
        })?;
        Ok(Finished { run, located, performances, findings, exports })
    }

    fn respondent<'b>(&'b self, model: &'b Model) -> Respondent<'b, B> {
        self.workshop.respondent(model, Some(&self.cache))
    }

    /// On the CPU, loading reads no more than the names and the shapes.
    fn check_model(&self) -> Result<()> {
        let (base, engine) = (&self.job.base, cpu::open(self.workshop.engine.precision));
        self.job.recipe.export.formats.iter().try_for_each(|&format| export::check(&self.base, format))?;
        Decoder::load(&base.config, base.weights()?, &Muting::default(), &engine).map(drop)
    }

    fn identity(&self) -> Result<Identity> {
        let Job { recipe, started, commits, base, fingerprint, .. } = self.job;
        Ok(Identity {
            format: FORMAT,
            recipe: recipe.clone(),
            precision: self.workshop.engine.precision,
            started: *started,
            model: self.workshop.fingerprint(base)?,
            data: fingerprint.clone(),
            commits: commits.clone(),
        })
    }

    /// The memory that training will take. Layers that are yet to be chosen count as the recipe implies.
    pub fn plan(&self, muting: Option<&Muting>) -> Result<Plan> {
        let Job { recipe, base, examples, scaled, .. } = self.job;
        let layers =
            recipe.mute.layers.clone().unwrap_or_else(|| (0..recipe.mute.count.unwrap_or(0)).collect());
        let expected = Muting { layers, lambda: recipe.mute.lambda.unwrap_or(1.0), part: recipe.mute.part };
        let longest = examples
            .iter()
            .map(|example| {
                example.open().tokens() + example.closed().tokens() + anchor::room(recipe, example)
            })
            .max()
            .unwrap_or(0);
        let (muting, rank, batch_size) = (muting.unwrap_or(&expected), scaled.rank, scaled.batch_size);
        Training { config: &base.config, muting, engine: &self.workshop.engine, rank, longest, batch_size }
            .plan()
    }

    /// Checks what needs the weights, unless they are still to be downloaded. Writes nothing.
    pub fn rehearse(&self) -> Result<()> {
        let rows = self.job.sample.len();
        ensure!(
            rows >= 2 * FEWEST_OF_A_LABEL || !needs_gaps(&self.job.recipe),
            "locating needs at least {FEWEST_OF_A_LABEL} rows of each label, and has {rows} in all; give more, or pin `mute.layers`"
        );
        if self.job.base.needs_download() {
            note("The weights are not downloaded yet, so they and the run folder were not checked");
            return Ok(());
        }
        self.check_model()?;
        RunFolder::check(self.folder, &self.identity()?)
    }

    pub fn claim(&self) -> Result<RunFolder> {
        self.check_model()?;
        RunFolder::claim(self.folder, || self.identity())
    }

    /// Measures the gaps if the layers depend on them, or if `with_gaps` asks for them anyway.
    pub fn locate(&self, run: &RunFolder, with_gaps: bool) -> Result<Located> {
        let (recipe, base) = (&self.job.recipe, self.respondent(&self.base));
        let with_gaps = with_gaps || needs_gaps(recipe);
        let located = match files::read_json_if_present::<Located>(&run.join(LAYERS))? {
            Some(located) if located.evidence.is_some() || !with_gaps => located,
            _ if with_gaps => locate(self.job, &base)?,
            _ => Located { choice: choose(self.job, &base, &[])?, evidence: None },
        };
        let muting = &located.choice.muting;
        muting.check(&self.job.base.config)?;
        if !muting.fits_an_adapter() && !run.join(MASK).exists() {
            let packed = saliency::salient(
                self.job,
                base.decoder()?,
                &muting.layers,
                &self.plan(Some(muting))?.division,
            )?;
            team::lead(|| Mask::write(&run.join(MASK), &packed))?;
        }
        team::lead(|| {
            files::write_json(&run.join(LAYERS), &located)?;
            files::write(&run.join(RECIPE), toml::to_string(&recipe.resolved(self.job.scaled, muting))?)
        })?;
        Ok(located)
    }

    fn first_state(&self, muting: &Muting) -> Checkpoint<B> {
        let (Job { base, scaled, recipe, init, .. }, device) = (self.job, &self.workshop.engine.device);
        let mut adapter = Adapter::empty(scaled.rank, scaled.alpha);
        if scaled.steps > 0 || init.is_some() {
            adapter = Adapter::new(&base.config, muting, scaled.rank, scaled.alpha, recipe.seed, device);
        }
        init.iter().for_each(|init| adapter.start_from(&init.to(device), &base.config));
        Checkpoint::start(adapter, muting.clone())
    }

    fn train(&self, run: &RunFolder, muting: &Muting) -> Result<()> {
        let (job, path) = (self.job, run.join(CHECKPOINT));
        let state = if path.exists() {
            let state = Checkpoint::load(&path, &job.base.config, &self.workshop.engine.device)?;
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
            ensure!(
                state.step < job.scaled.steps,
                "{} is past this run's last step, so it is another run's",
                path.display()
            );
            note(format!("Resuming after step {} of {}", state.step, job.scaled.steps));
            state
        } else {
            self.first_state(muting)
        };
        let (division, frozen) =
            (self.plan(Some(muting))?.division, self.base.muted(muting.clone(), self.folder)?);
        let pairs = match job.recipe.loss.kind {
            Objective::Parammute => {
                let loss = Margin { examples: &job.examples, settings: &job.recipe.loss };
                let loss = Anchored::new(loss, job, &self.respondent(&self.base))?;
                return train(job, &self.workshop.frozen(&frozen)?, &loss, &division, state, self.folder);
            }
            Objective::CDpo => preference::against_belief(job, &self.respondent(&self.base))?,
            Objective::Ddr => preference::sampled(job, &self.respondent(&self.base))?,
        };
        // The key of a cached result does not cover a mask.
        let reference = self.workshop.respondent(&frozen, frozen.mask.is_none().then_some(&self.cache));
        let loss =
            Anchored::new(Preference::new(job, pairs, &reference)?, job, &self.respondent(&self.base))?;
        train(job, reference.decoder()?, &loss, &division, state, self.folder)
    }

    fn evaluate(&self, tuned: &Model, recipe: &Recipe) -> Result<[Performance; 2]> {
        let (Job { eval, questions, tasks, .. }, mut tuned) = (self.job, tuned.clone());
        tuned.mute(None, recipe.eval.lambda)?;
        let (base, mut sets) = (self.respondent(&self.base), eval.clone());
        if recipe.eval.elicit {
            elicit(&base, recipe, &mut sets)?;
        }
        let perform = |respondent: Respondent<B>, side: usize| {
            let task = ["Evaluating before", "Evaluating after"][side];
            let sets = questions[side].ask(&respondent, sets.clone(), task)?;
            let progress = crate::progress::task(
                ["Side effects before", "Side effects after"][side],
                tasks.len(),
                "tasks",
            );
            let tasks = tasks.iter().map(|task| task.measure(&respondent)).inspect(|_| progress.advance(1));
            anyhow::Ok(Performance { sets, tasks: tasks.try_collect()? })
        };
        Ok([perform(base, 0)?, perform(self.respondent(&tuned), 1)?])
    }
}
