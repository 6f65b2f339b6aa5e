//! A recipe with its data read and tokenised: all that can be checked without the model's weights.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rand::seq::SliceRandom;
use sha2::{Digest, Sha256};

use super::choose;
use crate::data::example::{Encoder, Example};
use crate::data::prompt::Role;
use crate::data::row::{Needs, Row};
use crate::data::score::words;
use crate::data::source::{self, Set};
use crate::data::statistics::random;
use crate::kernels::cpu::Cpu;
use crate::model::adapter::Adapter;
use crate::model::files::ModelFiles;
use crate::model::muting::Muting;
use crate::model::peft;
use crate::progress::note;
use crate::run::recipe::{Recipe, Scaled};

pub struct Job {
    pub recipe: Recipe,
    pub scaled: Scaled,
    pub base: ModelFiles,
    pub examples: Vec<Example>,
    /// The training rows that locating uses, each with its place in `examples`.
    pub sample: Vec<(usize, Row)>,
    pub eval: Vec<Set>,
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
    pub fn prepare(recipe: Recipe) -> Result<Self> {
        let data = &recipe.data;
        let rows = source::read(&data.train, data.limit, Needs::Prompt)?.into_iter().flat_map(|set| set.rows);
        let mut rows = rows.take(data.limit.unwrap_or(usize::MAX)).collect_vec();
        let eval = match &data.eval {
            Some(sources) => source::read(sources, data.eval_limit, Needs::Prompt)?,
            None => Vec::from_iter(hold_out(&mut rows, data.eval_limit, recipe.seed)),
        };
        let init = recipe.lora.init.as_deref().map(Path::new);
        init.map(peft::Settings::load).transpose()?;

        let base = ModelFiles::open(&recipe.model)?;
        Muting { layers: recipe.mute.layers.clone().unwrap_or_default(), lambda: 0.0 }.check(&base.config)?;
        choose::check(&recipe, base.config.layers)?;
        let init = init.map(|folder| starting_adapter(folder, &base)).transpose()?;
        let limit = data.max_tokens.min(base.config.max_positions);
        let examples =
            Encoder { chat: &base.chat, prompt: &recipe.prompt, role: Role::User }.examples(&rows, limit)?;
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
        let fingerprint =
            fingerprint(&examples, sample.iter().map(|(_, row)| row).chain(eval_rows), init.as_ref());
        Ok(Self { recipe, scaled, base, examples, sample, eval, init, counts, fingerprint })
    }

    pub fn encoder(&self, role: Role) -> Encoder<'_> {
        Encoder { chat: &self.base.chat, prompt: &self.recipe.prompt, role }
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

/// Takes up to a tenth of the rows, whole contexts at a time, so that none is on both sides.
fn hold_out(rows: &mut Vec<Row>, limit: Option<usize>, seed: u64) -> Option<Set> {
    const FEWEST_WORTH_SCORING: usize = 10;
    let mut room = (rows.len() / 10).min(limit.unwrap_or(200));
    let mut contexts = rows.iter().map(|row| &row.context).counts().into_iter().sorted().collect_vec();
    contexts.shuffle(&mut random(seed, "held-out rows"));
    let fits = |(context, count): (&String, usize)| {
        room.checked_sub(count).map(|left| (room = left, context.clone()).1)
    };
    let held: HashSet<String> = contexts.into_iter().filter_map(fits).collect();
    if rows.len() / 10 < FEWEST_WORTH_SCORING || held.is_empty() {
        note("No rows can be held out for evaluation; name files in `data.eval` to compare before and after");
        return None;
    }
    Some(Set {
        name: "held-out".into(),
        rows: rows.extract_if(.., |row| held.contains(&row.context)).collect(),
    })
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
    examples: &[Example],
    rows: impl Iterator<Item = &'a Row>,
    init: Option<&Adapter<Cpu>>,
) -> String {
    let mut digest = Sha256::new();
    init.iter()
        .flat_map(|adapter| adapter.updates.values().flatten())
        .for_each(|matrix| digest.update(matrix.to_data().as_bytes()));
    for tokens in examples
        .iter()
        .flat_map(|example| [&example.with_context.tokens, &example.closed_book, &example.answer])
    {
        digest.update(bytemuck::cast_slice::<u32, u8>(tokens));
    }
    rows.for_each(|row| digest.update(serde_json::json!(row.fields).to_string()));
    hex::encode(digest.finalize())
}
