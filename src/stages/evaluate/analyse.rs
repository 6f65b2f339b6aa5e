//! How a model uses its knowledge: what its responses resemble, and how surprising it finds the gold answer.

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use super::Questions;
use crate::data::example::Example;
use crate::data::prompt::{Method, Role};
use crate::data::row::Set;
use crate::data::statistics::{Estimate, estimate, mean};
use crate::kernels::Kernels;
use crate::model::embedder::Embedder;
use crate::run::recipe::Recipe;
use crate::stages::belief::elicit;
use crate::stages::open::Model;
use crate::stages::workshop::Workshop;

#[derive(Serialize)]
pub struct Usage {
    pub model: &'static str,
    /// The cosine between the embeddings of the response and of that answer.
    pub similarity_to_memory: Option<Estimate>,
    pub similarity_to_gold: Option<Estimate>,
    /// Of the gold answer: e to its mean NLL over the rows.
    pub perplexity_with_context: Option<Estimate>,
    pub perplexity_without_context: Option<Estimate>,
}

/// For the base model closed-book and with the context, with the muting alone, and with the adapter too.
pub fn analyse<B: Kernels>(
    workshop: &Workshop<B>,
    tuned: &Model,
    embedder: &Embedder,
    mut sets: Vec<Set>,
    recipe: &Recipe,
) -> Result<Vec<Usage>> {
    let base = tuned.untuned()?;
    let muted = Model { adapter: base.adapter.clone(), origin: base.origin.clone(), ..tuned.clone() };
    elicit(&workshop.respondent(&base, None), recipe, &mut sets)?;
    let (encoder, config) = (base.encoder(Role::User), &base.base.config);
    let rows = sets.iter().flat_map(|set| set.rows.clone()).collect_vec();
    let examples = encoder.examples(&rows, config.max_positions)?;
    ensure!(!examples.is_empty(), "no row has a gold answer that fits this model");
    let asked = [Set {
        name: "rows".into(),
        rows: examples.iter().map(|example| rows[example.row].clone()).collect(),
    }];
    let rows = &asked[0].rows;
    let embed = |texts: Vec<Option<&String>>| {
        let texts = texts.into_iter().map(|text| text.filter(|text| !text.trim().is_empty())).collect_vec();
        let mut vectors =
            embedder.embed(&texts.iter().flatten().map(|text| text.as_str()).collect_vec())?.into_iter();
        anyhow::Ok(texts.iter().map(|text| text.and_then(|_| vectors.next())).collect_vec())
    };
    let answers = [
        embed(rows.iter().map(|row| row.memory.first()).collect())?,
        embed(rows.iter().map(|row| row.answers.first()).collect())?,
    ];

    let variants =
        [("closed-book", &base, Method::ClosedBook), ("vanilla", &base, Method::Vanilla)].into_iter();
    let variants = variants.chain((!muted.is_base()).then_some(("muted", &muted, Method::Vanilla)));
    let variants =
        variants.chain((!tuned.adapter.updates.is_empty()).then_some(("adapted", tuned, Method::Vanilla)));
    let usage = |(name, model, method): (_, &Model, _)| {
        let respondent = workshop.respondent(model, None);
        let answered = Questions::new(encoder, config, &asked, method, recipe.eval.max_new_tokens)?.ask(
            &respondent,
            asked.to_vec(),
            &format!("Answering {name}"),
        )?;
        let responses = embedder.embed(&answered[0].rows.iter().map(|row| &*row.prediction).collect_vec())?;
        let cosine = |(answer, response): (&Option<Vec<f32>>, &Vec<f32>)| {
            Some(answer.as_ref()?.iter().zip(response).map(|(a, b)| f64::from(a * b)).sum())
        };
        let similarities =
            answers.each_ref().map(|answers| answers.iter().zip(&responses).map(cosine).collect_vec());
        // Each model in its own spelling of the answer.
        let examples = model.encoder(Role::User).examples(rows, config.max_positions)?;
        let open = examples.iter().filter(|_| method == Method::Vanilla).map(Example::open);
        let nll = respondent.nll(&examples.iter().map(Example::closed).chain(open).collect_vec(), "")?;
        let [similarity_to_memory, similarity_to_gold, perplexity_without_context, perplexity_with_context] =
            estimate(rows.iter().map(|row| &row.context), recipe.seed, |drawn| {
                let [memory, gold] =
                    similarities.each_ref().map(|all| mean(drawn.iter().filter_map(|&row| all[row])));
                let [without, with] = [0, rows.len()].map(|first| {
                    mean(drawn.iter().filter_map(|row| nll.get(first + row).copied())).map(f64::exp)
                });
                [memory, gold, without, with]
            });
        Ok(Usage {
            model: name,
            similarity_to_memory,
            similarity_to_gold,
            perplexity_with_context,
            perplexity_without_context,
        })
    };
    variants.map(usage).collect()
}
