//! A recipe with its data read and tokenised: all that can be checked without the model's weights.

use std::collections::HashSet;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rand::seq::SliceRandom;
use sha2::{Digest, Sha256};

use super::corpus::Corpus;
use super::evaluate::Questions;
use super::evaluate::side_effects::Task;
use crate::data::example::{Encoder, Example};
use crate::data::prompt::{Method, Role};
use crate::data::row::{Row, Set};
use crate::data::score::words;
use crate::data::statistics::random;
use crate::data::template::Time;
use crate::hub::{Commits, Hub};
use crate::kernels::cpu::Cpu;
use crate::model::adapter::Adapter;
use crate::model::files::ModelFiles;
use crate::model::location::Location;
use crate::model::peft;
use crate::progress::note;
use crate::run::folder::Identity;
use crate::run::recipe::{Recipe, Scaled};
use crate::team;

/// The characters that are kept of a training row's context.
const OPENING: usize = 100;

pub struct Job {
    pub recipe: Recipe,
    pub started: Time,
    pub commits: Commits,
    pub scaled: Scaled,
    pub base: Rc<ModelFiles>,
    rows: Vec<Row>,
    pub examples: Vec<Example>,
    /// The places in `examples` of those that locating uses.
    pub sample: Vec<usize>,
    pub validation: (Vec<Row>, Vec<Example>),
    pub eval: Vec<Set>,
    /// For the base model, which is always asked plainly, and for the tuned one.
    pub questions: [Questions; 2],
    pub tasks: Vec<Task>,
    pub init: Option<Adapter<Cpu>>,
    pub counts: Counts,
    /// Of all the rows, as this model tokenises them, and of `init`.
    pub fingerprint: String,
}

#[derive(Clone, Copy, serde::Serialize)]
pub struct Counts {
    pub rows: usize,
    pub tokens: usize,
    pub cut: usize,
    pub skipped: usize,
    pub validation_rows: usize,
    pub eval_rows: usize,
    /// Evaluation rows whose question is also trained on.
    pub shared_questions: usize,
}

impl Job {
    /// A run that `folder` already holds keeps its commits of the Hub, and the date that its prompts were
    /// made with.
    pub fn prepare(recipe: Recipe, folder: &Path) -> Result<Self> {
        let earlier = Identity::of_work_in(folder)?;
        let recipe = earlier.iter().fold(recipe, |recipe, run| run.as_asked(recipe, folder));
        let (started, commits) = earlier
            .map_or_else(|| (chrono::Local::now().into(), Commits::new()), |run| (run.started, run.commits));
        let (started, hub) = (team::gather(&started)?[0], Hub::at(commits));
        let Corpus { train: mut rows, validation, eval, tasks } = Corpus::read(&recipe, &hub)?;
        let init = recipe
            .lora
            .init
            .as_deref()
            .map(|name| Location::open(name, &hub))
            .transpose()
            .context("cannot open `lora.init`")?;
        let init = init.as_ref().map(|location| location.fetch(&peft::FILES)).transpose()?;
        init.map(peft::Settings::load).transpose()?;

        let mut base = ModelFiles::open(Location::open(&recipe.model, &hub)?)?;
        base.chat.set_time(started);
        recipe.check_muting(&base.config)?;
        let init = init.map(|folder| starting_adapter(folder, &base)).transpose()?;
        let limit = recipe.data.max_tokens.min(base.config.max_positions);
        let encoder = |role| Encoder { chat: &base.chat, prompt: &recipe.prompt, role };
        let examples = encoder(Role::User).examples(&rows, limit)?;
        ensure!(
            !examples.is_empty(),
            "none of the {} training rows is usable: each has a blank answer, or a question and answer that leave \
             no room for its context in {limit} tokens; raise `data.max_tokens`",
            rows.len()
        );
        // Made now, so that a bad row does not come to light only after training.
        let validating = encoder(Role::User).examples(&validation, limit)?;
        let questions = |method| {
            let mut questions = Questions::new(
                encoder(recipe.eval.role),
                &base.config,
                &eval,
                method,
                recipe.eval.max_new_tokens,
            )?;
            (questions.rule.temperatures, questions.rule.seed) =
                (vec![recipe.eval.temperature], if recipe.eval.temperature > 0.0 { recipe.seed } else { 0 });
            anyhow::Ok(questions)
        };
        let questions = [questions(Method::Vanilla)?, questions(recipe.eval.method)?];
        let tasks = tasks.into_iter().map(|set| Task::new(set, &base)).try_collect()?;
        let scaled = recipe.scale(
            &base.config,
            examples.len(),
            init.as_ref().map(|adapter| (adapter.rank, adapter.alpha)),
        )?;

        let mut sample = (0..examples.len()).collect_vec();
        sample.shuffle(&mut random(recipe.seed, "locating sample"));
        sample.truncate(recipe.locate.rows);
        let eval_rows = eval.iter().flat_map(|set| &set.rows);
        let asked: HashSet<_> = examples.iter().map(|example| words(&rows[example.row].question)).collect();
        let counts = Counts {
            rows: examples.len(),
            tokens: examples
                .iter()
                .map(|each| {
                    each.open().tokens() + if recipe.loss.beta > 0.0 { each.closed().tokens() } else { 0 }
                })
                .sum(),
            cut: examples.iter().filter(|example| example.with_context.is_cut).count(),
            skipped: rows.len() - examples.len(),
            validation_rows: validating.len(),
            eval_rows: eval_rows.clone().count(),
            shared_questions: eval_rows.clone().filter(|row| asked.contains(&words(&row.question))).count(),
        };
        counts.tell(limit);
        let tokens =
            examples.iter().flat_map(|each| [&each.with_context.tokens, &each.closed_book, &each.answer]);
        let whole =
            sample.iter().map(|&index| &rows[examples[index].row]).chain(eval_rows).chain(&validation);
        let fingerprint = fingerprint(tokens.chain([&base.chat.stops]), whole, init.as_ref());
        // From here on, the tokens stand for a training row's context.
        for row in &mut rows {
            (row.context, row.fields) = (row.context.chars().take(OPENING).collect(), Default::default());
        }
        let (commits, base, validation) = (hub.commits(), base.into(), (validation, validating));
        Ok(Self {
            recipe,
            started,
            commits,
            scaled,
            base,
            rows,
            examples,
            sample,
            validation,
            eval,
            questions,
            tasks,
            init,
            counts,
            fingerprint,
        })
    }

    /// The row that an example was made from, with just the opening of its context.
    pub fn row(&self, example: usize) -> &Row {
        &self.rows[self.examples[example].row]
    }
}

impl Counts {
    fn tell(&self, limit: usize) {
        let Self { rows, tokens, cut, skipped, validation_rows, eval_rows, shared_questions } = self;
        note(format!(
            "Training data: {rows} rows, {tokens} tokens; {cut} contexts cut to fit {limit} tokens, {skipped} rows skipped"
        ));
        if *validation_rows > 0 {
            note(format!("Validation data: {validation_rows} rows, whose contexts are not trained on"));
        }
        if *eval_rows > 0 {
            note(format!(
                "Evaluation data: {eval_rows} rows; {shared_questions} ask a question that training also asks"
            ));
        }
    }
}

fn starting_adapter(folder: &Path, base: &ModelFiles) -> Result<Adapter<Cpu>> {
    let (adapter, _) = peft::read(folder, base).context("cannot start from `lora.init`")?;
    ensure!(
        adapter.gains.is_empty(),
        "`lora.init` has use_dora, and training is plain LoRA; merge it with PEFT and train that model"
    );
    Ok(adapter)
}

fn fingerprint<'a>(
    tokens: impl Iterator<Item = &'a Vec<u32>>,
    rows: impl Iterator<Item = &'a Row>,
    init: Option<&Adapter<Cpu>>,
) -> String {
    let mut digest = Sha256::new();
    init.iter()
        .flat_map(|adapter| adapter.updates.values().flatten())
        .for_each(|matrix| digest.update(matrix.to_data().as_bytes()));
    tokens.for_each(|tokens| digest.update(bytemuck::cast_slice::<u32, u8>(tokens)));
    rows.for_each(|row| digest.update(serde_json::json!(row.fields).to_string()));
    hex::encode(digest.finalize())
}
