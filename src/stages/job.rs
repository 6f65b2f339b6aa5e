//! A recipe with its data read and tokenised: all that can be checked without the model's weights.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rand::seq::SliceRandom;
use sha2::{Digest, Sha256};

use super::choose;
use super::evaluate::{self, Method};
use crate::data::example::{Encoder, Example};
use crate::data::prompt::Role;
use crate::data::row::{Needs, Row};
use crate::data::score::words;
use crate::data::source::{self, Set};
use crate::data::split::hold_out;
use crate::data::statistics::random;
use crate::data::template::Time;
use crate::kernels::cpu::Cpu;
use crate::model::adapter::Adapter;
use crate::model::files::ModelFiles;
use crate::model::muting::Muting;
use crate::model::peft;
use crate::progress::note;
use crate::run::folder::Identity;
use crate::run::recipe::{Recipe, Scaled};
use crate::team;

pub struct Job {
    pub recipe: Recipe,
    pub started: Time,
    pub scaled: Scaled,
    pub base: ModelFiles,
    pub examples: Vec<Example>,
    /// The training rows that locating uses, each with its place in `examples`.
    pub sample: Vec<(usize, Row)>,
    pub eval: Vec<Set>,
    pub eval_prompts: Vec<Vec<u32>>,
    pub init: Option<Adapter<Cpu>>,
    pub counts: Counts,
    /// Of the training and evaluation rows, as this model tokenises them, and of `init`.
    pub fingerprint: String,
}

#[derive(Clone, Copy, serde::Serialize)]
pub struct Counts {
    pub rows: usize,
    pub tokens: usize,
    pub cut: usize,
    pub skipped: usize,
    pub eval_rows: usize,
    /// Evaluation rows whose question is also trained on.
    pub shared_questions: usize,
}

impl Job {
    /// A run that `folder` already holds keeps the date that its prompts were made with.
    pub fn prepare(recipe: Recipe, folder: &Path) -> Result<Self> {
        let started =
            Identity::load_if_present(folder)?.map_or_else(|| chrono::Local::now().into(), |run| run.started);
        let (started, data) = (team::gather(&started)?[0], &recipe.data);
        let rows = source::read(&data.train, data.limit, Needs::Prompt)?.into_iter().flat_map(|set| set.rows);
        let mut rows = rows.take(data.limit.unwrap_or(usize::MAX)).collect_vec();
        let eval = match &data.eval {
            Some(sources) => source::read(sources, data.eval_limit, Needs::Prompt)?,
            None => Vec::from_iter(hold_out(&mut rows, data.eval_limit.unwrap_or(200), recipe.seed)),
        };
        if data.eval.is_none() && eval.is_empty() {
            note("Too few rows to hold any out; name files in `data.eval` to compare before and after");
        }
        let init = recipe.lora.init.as_deref().map(Path::new);
        init.map(peft::Settings::load).transpose()?;

        let mut base = ModelFiles::open(&recipe.model)?;
        base.chat.set_time(started);
        Muting { layers: recipe.mute.layers.clone().unwrap_or_default(), lambda: 0.0 }.check(&base.config)?;
        choose::check(&recipe, base.config.layers)?;
        let init = init.map(|folder| starting_adapter(folder, &base)).transpose()?;
        let limit = data.max_tokens.min(base.config.max_positions);
        let encoder = |role| Encoder { chat: &base.chat, prompt: &recipe.prompt, role };
        let examples = encoder(Role::User).examples(&rows, limit)?;
        // Made now, so that a bad row does not come to light only after training.
        let eval_prompts = evaluate::prompts(
            encoder(recipe.eval.role),
            &base.config,
            &eval,
            Method::Vanilla,
            recipe.eval.max_new_tokens,
        )?;
        ensure!(
            !examples.is_empty(),
            "none of the {} training rows is usable: each has a blank answer, or a question and answer that leave \
             no room for its context in {limit} tokens; raise `data.max_tokens`",
            rows.len()
        );
        let scaled = recipe.scale(
            &base.config,
            examples.len(),
            init.as_ref().map(|adapter| (adapter.rank, adapter.alpha)),
        )?;

        let mut sample = (0..examples.len()).collect_vec();
        sample.shuffle(&mut random(recipe.seed, "locating sample"));
        let sample = sample
            .into_iter()
            .take(recipe.locate.rows)
            .map(|index| (index, rows[examples[index].row].clone()))
            .collect_vec();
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
            eval_rows: eval_rows.clone().count(),
            shared_questions: eval_rows.clone().filter(|row| asked.contains(&words(&row.question))).count(),
        };
        counts.tell(limit);
        let tokens =
            examples.iter().flat_map(|each| [&each.with_context.tokens, &each.closed_book, &each.answer]);
        let fingerprint = fingerprint(
            tokens.chain([&base.chat.stops]),
            sample.iter().map(|(_, row)| row).chain(eval_rows),
            init.as_ref(),
        );
        Ok(Self {
            recipe,
            started,
            scaled,
            base,
            examples,
            sample,
            eval,
            eval_prompts,
            init,
            counts,
            fingerprint,
        })
    }
}

impl Counts {
    fn tell(&self, limit: usize) {
        let Self { rows, tokens, cut, skipped, eval_rows, shared_questions } = self;
        note(format!(
            "Training data: {rows} rows, {tokens} tokens; {cut} contexts cut to fit {limit} tokens, {skipped} rows skipped"
        ));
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
