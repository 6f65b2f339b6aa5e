//! Stage 1: is the model's response to a row faithful to its context?

use anyhow::Result;
use itertools::Itertools;

use super::evaluate::{Decoding, respond};
use super::job::Job;
use crate::data::example::Encoder;
use crate::data::prompt::{Prompt, Role};
use crate::data::row::{Label, Row};
use crate::data::score::{mentions, words};
use crate::kernels::Kernels;
use crate::model::decoder::Decoder;
use crate::model::generate::Sampling;
use crate::progress::note;
use crate::run::recipe::Labels;

/// The labels of the job's sample, each with its place in the job's examples.
/// A row that brings its own label keeps it. One on which the model has no settled belief gets none.
pub fn label<B: Kernels>(job: &Job, decoder: &Decoder<B>) -> Result<Vec<(usize, Label)>> {
    let unlabelled = job.sample.iter().filter(|(_, row)| row.label.is_none()).collect_vec();
    let responses = match job.recipe.locate.labels {
        Labels::Answer => answers(job, decoder, unlabelled.iter().map(|(example, _)| *example))?,
        Labels::Belief => beliefs(job, decoder, &unlabelled.iter().map(|(_, row)| row).collect_vec())?,
    };
    let made = unlabelled.iter().zip(responses).filter_map(|((example, row), response)| {
        response
            .map(|response| (*example, Label { is_faithful: mentions(&response, &row.answers), response }))
    });
    let brought = job.sample.iter().filter_map(|(example, row)| Some((*example, row.label.clone()?)));
    let labels = brought.chain(made).collect_vec();
    if labels.len() < job.sample.len() {
        note(format!(
            "{} rows dropped: the model has no settled belief about them",
            job.sample.len() - labels.len()
        ));
    }
    Ok(labels)
}

/// The model's greedy answers to these examples, with their context.
fn answers<B: Kernels>(
    job: &Job,
    decoder: &Decoder<B>,
    examples: impl Iterator<Item = usize>,
) -> Result<Vec<Option<String>>> {
    let prompts = examples.map(|index| job.examples[index].open().prompt).collect_vec();
    let decoding = Decoding { max_new_tokens: job.recipe.eval.max_new_tokens, sampling: Sampling::default() };
    Ok(respond(decoder, &job.base.chat, &prompts, decoding, "Labelling")?.into_iter().map(Some).collect())
}

fn beliefs<B: Kernels>(job: &Job, decoder: &Decoder<B>, rows: &[&Row]) -> Result<Vec<Option<String>>> {
    let settings = &job.recipe.locate;
    let prompt = Prompt { closed_book: settings.belief_prompt.clone(), ..job.recipe.prompt.clone() };
    let encoder = Encoder { chat: &job.base.chat, prompt: &prompt, role: Role::User };
    let prompts: Vec<_> = rows.iter().map(|row| encoder.encode(&row.question, None)).try_collect()?;
    let prompts = prompts
        .iter()
        .flat_map(|prompt| std::iter::repeat_n(prompt.as_slice(), settings.samples))
        .collect_vec();
    let sampling = Sampling { temperature: settings.temperature, seed: job.recipe.seed };
    let decoding = Decoding { max_new_tokens: job.recipe.eval.max_new_tokens, sampling };
    Ok(respond(decoder, &job.base.chat, &prompts, decoding, "Sampling beliefs")?
        .chunks(settings.samples)
        .map(majority)
        .collect())
}

/// The first of the commonest samples, if at least half agree with it once normalised.
fn majority(samples: &[String]) -> Option<String> {
    let normalised = samples.iter().map(|sample| words(sample)).collect_vec();
    let votes = normalised.iter().filter(|words| !words.is_empty()).counts();
    let (sample, votes) = samples
        .iter()
        .zip(&normalised)
        .filter_map(|(sample, words)| Some((sample, votes.get(words)?)))
        .rev()
        .max_by_key(|(_, votes)| **votes)?;
    (2 * votes >= samples.len()).then(|| sample.clone())
}

#[test]
fn equal_answers_vote_together_and_half_are_needed() {
    let vote = |samples: [&str; 5]| majority(&samples.map(String::from));
    assert_eq!(vote(["Lyon", "The Paris.", "paris", "Nice", "PARIS"]).as_deref(), Some("The Paris."));
    assert_eq!(vote(["Lyon", "Paris", "paris", "Nice", "Lyon"]), None);
    assert_eq!(vote(["", ".", "the", "Nice", "Lyon"]), None);
}
