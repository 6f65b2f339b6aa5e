//! What a model believes the answer to be, asked without the context.

use anyhow::Result;
use itertools::Itertools;

use super::workshop::Respondent;
use crate::data::example::Encoder;
use crate::data::gist::gist;
use crate::data::prompt::{Prompt, Role};
use crate::data::row::{Row, Set};
use crate::data::score::{mentions, overlap, words};
use crate::kernels::Kernels;
use crate::model::rule::Rule;
use crate::progress::note;
use crate::run::recipe::Recipe;

#[derive(Debug, PartialEq)]
pub struct Belief {
    /// The first sample that gave it.
    pub response: String,
    /// The gist of that.
    pub answer: String,
    pub votes: usize,
}

/// How a belief stands to the gold answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Agreement {
    Correct,
    Partly,
    Incorrect,
}

/// By string match, of a response and the `answer` that is its gist.
pub fn agreement(response: &str, answer: &str, row: &Row) -> Agreement {
    let is_near =
        |gold: &String| mentions(gold, &[answer.into()]) || overlap(&words(answer), &words(gold)) > 0.5;
    match () {
        _ if mentions(response, &row.answers) => Agreement::Correct,
        _ if row.answers.iter().any(is_near) => Agreement::Partly,
        _ => Agreement::Incorrect,
    }
}

impl Belief {
    pub fn agreement(&self, row: &Row) -> Agreement {
        agreement(&self.response, &self.answer, row)
    }
}

/// Each row's belief, if the model has a settled one. They are drawn as `recipe.locate` says.
pub fn beliefs<B: Kernels>(
    respondent: &Respondent<B>,
    recipe: &Recipe,
    rows: &[&Row],
) -> Result<Vec<Option<Belief>>> {
    let (settings, model) = (&recipe.locate, respondent.model);
    let prompt = Prompt { closed_book: settings.belief_prompt.clone(), ..model.origin.prompt.clone() };
    let encoder = Encoder { prompt: &prompt, ..model.encoder(Role::User) };
    let prompts: Vec<_> = rows.iter().map(|row| encoder.encode(&row.question, None)).try_collect()?;
    anyhow::ensure!(
        prompts.iter().all(|prompt| prompt.len() < model.base.config.max_positions),
        "a question is too long for this model; remove its row"
    );
    let prompts =
        prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, settings.samples)).collect_vec();
    let samples = respondent.answers(
        &prompts,
        &Rule::sampling(settings.temperature, recipe.seed),
        recipe.eval.max_new_tokens,
        "Sampling beliefs",
    )?;
    Ok(rows
        .iter()
        .zip(samples.chunks(settings.samples))
        .map(|(row, samples)| majority(&row.question, samples))
        .collect())
}

/// The commonest gist, if at least half of the samples have it once normalised.
fn majority(question: &str, samples: &[String]) -> Option<Belief> {
    let gists = samples.iter().filter_map(|sample| Some((sample, gist(question, sample)?))).collect_vec();
    let counts = gists.iter().map(|(_, answer)| words(answer)).counts();
    let beliefs = gists.into_iter().map(|(sample, answer)| Belief {
        response: sample.clone(),
        votes: counts[&words(&answer)],
        answer,
    });
    beliefs.rev().max_by_key(|belief| belief.votes).filter(|belief| 2 * belief.votes >= samples.len())
}

/// Gives the rows that have no memory answer the model's belief, where that conflicts with the gold one.
pub fn elicit<B: Kernels>(base: &Respondent<B>, recipe: &Recipe, sets: &mut [Set]) -> Result<()> {
    let rows = sets.iter_mut().flat_map(|set| &mut set.rows);
    let lacking = rows
        .filter(|row| row.choices.is_empty() && row.memory.iter().all(|answer| answer.trim().is_empty()))
        .collect_vec();
    let (beliefs, mut found) = (beliefs(base, recipe, &lacking.iter().map(|row| &**row).collect_vec())?, 0);
    let asked = lacking.len();
    for (row, belief) in lacking.into_iter().zip(beliefs) {
        if let Some(belief) = belief.filter(|belief| belief.agreement(row) == Agreement::Incorrect) {
            row.fields.insert("parametric_answer".into(), belief.answer.clone().into());
            (row.memory, found) = (vec![belief.answer], found + 1);
        }
    }
    if asked > 0 {
        note(format!(
            "Of {asked} rows without a memory answer, the base model holds a conflicting belief on {found}"
        ));
    }
    Ok(())
}

#[test]
fn equal_answers_vote_together_and_half_are_needed() {
    let vote = |samples: [&str; 5]| {
        majority("Which city?", &samples.map(String::from)).map(|belief| (belief.response, belief.votes))
    };
    assert_eq!(
        vote(["Lyon", "The city is Paris.", "paris", "Nice", "PARIS"]),
        Some(("The city is Paris.".into(), 3))
    );
    assert_eq!(vote(["Lyon", "Paris", "paris", "Nice", "Lyon"]), None);
    assert_eq!(vote(["", ".", "the", "Nice", "Lyon"]), None);
}
