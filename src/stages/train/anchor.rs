//! Keeping a model's other skills, by a penalty on its KL divergence from the base model on ordinary prompts.

use anyhow::Result;
use burn::tensor::TensorData;
use itertools::{Itertools, izip};

use super::loss::Loss;
use crate::data::example::{Encoder, Example, Exchange};
use crate::data::prompt::{Prompt, Role};
use crate::kernels::autodiff::Var;
use crate::kernels::{Kernels, Matrix};
use crate::model::decoder::Decoder;
use crate::model::responses::{Reading, Responses};
use crate::model::rule::Rule;
use crate::run::recipe::{self, Recipe};
use crate::stages::job::Job;
use crate::stages::workshop::Respondent;

/// Rows beyond these use the same samples again.
const MOST_SAMPLES: usize = 1024;
const OPENING_TOKENS: usize = 6;
const SAMPLE_TOKENS: usize = 24;

/// An ordinary prompt, with a response that the base model has drawn and its slopes on that.
struct Sample {
    prompt: Vec<u32>,
    response: Vec<u32>,
    slopes: TensorData,
}

/// A loss, with a sample added to each row.
pub struct Anchored<L> {
    loss: L,
    /// Empty where the weight is 0.
    samples: Vec<Sample>,
    weight: f64,
}

/// In turn, a row's question as it stands, and the opening of its context outside any chat.
fn ordinary_prompt(job: &Job, example: usize, turn: usize) -> Result<Vec<u32>> {
    let (chat, row) = (&job.base.chat, job.row(example));
    match chat.plain(&row.context)?.get(..OPENING_TOKENS) {
        Some(opening) if turn % 2 == 1 => Ok(opening.into()),
        _ => Encoder { chat, prompt: &Prompt::bare(), role: Role::User }.encode(&row.question, None),
    }
}

/// About how many tokens the penalty adds to a row.
pub fn room(recipe: &Recipe, example: &Example) -> usize {
    if recipe.loss.anchor > 0.0 { example.closed_book.len() + SAMPLE_TOKENS } else { 0 }
}

/// Every process needs them all, and computes them faster than it could be sent them.
fn slopes<B: Kernels>(decoder: &Decoder<B>, exchanges: &[Exchange]) -> Vec<TensorData> {
    let longest = exchanges.iter().map(Exchange::tokens).max().unwrap_or(1);
    let read = |some: &[Exchange]| {
        let slopes = Responses::new(some, Reading::Before, &decoder.engine.device).slopes(decoder);
        slopes.split_with_sizes(some.iter().map(|each| each.response.len()).collect(), 0)
    };
    exchanges.chunks(decoder.pass_tokens().div_ceil(longest)).flat_map(read).map(Matrix::into_data).collect()
}

impl<L> Anchored<L> {
    pub fn new<B: Kernels>(loss: L, job: &Job, base: &Respondent<B>) -> Result<Self> {
        let Recipe { loss: recipe::Loss { anchor: weight, .. }, seed, .. } = job.recipe;
        let count = job.scaled.steps.saturating_mul(job.scaled.batch_size).min(MOST_SAMPLES);
        if weight == 0.0 || count == 0 {
            return Ok(Self { loss, samples: Vec::new(), weight });
        }
        let examples = (0..job.examples.len()).step_by(job.examples.len().div_ceil(count));
        let prompts: Vec<_> =
            examples.enumerate().map(|(turn, example)| ordinary_prompt(job, example, turn)).try_collect()?;
        let drawn =
            base.tokens(&prompts, &Rule::sampling(1.0, seed), SAMPLE_TOKENS, "Sampling the base model")?;
        let responses =
            drawn.into_iter().map(|tokens| job.base.chat.closed(tokens, SAMPLE_TOKENS)).collect_vec();
        let exchanges = izip!(&prompts, &responses).map(|(prompt, response)| Exchange { prompt, response });
        let slopes = slopes(base.decoder()?, &exchanges.collect_vec());
        let samples = izip!(prompts, responses, slopes).map(|(prompt, response, slopes)| Sample {
            prompt,
            response,
            slopes,
        });
        Ok(Self { loss, samples: samples.collect(), weight })
    }

    fn sample(&self, row: usize) -> Option<&Sample> {
        self.samples.get(row.checked_rem(self.samples.len())?)
    }
}

impl<L: Loss> Loss for Anchored<L> {
    fn rows(&self) -> usize {
        self.loss.rows()
    }

    fn exchanges(&self, row: usize) -> Vec<Exchange<'_>> {
        let sample = self.sample(row).map(|Sample { prompt, response, .. }| Exchange { prompt, response });
        self.loss.exchanges(row).into_iter().chain(sample).collect()
    }

    fn teacher(&self, row: usize) -> Option<&TensorData> {
        self.sample(row).map(|sample| &sample.slopes)
    }

    /// The sample's NLL stands for the divergence. It is noisy and larger by the base model's entropy, but
    /// its gradient is exact.
    fn terms<B: Kernels>(&self, nll: Var<B>, rows: &[usize], progress: f64) -> [Var<B>; 3] {
        if self.samples.is_empty() {
            return self.loss.terms(nll, rows, progress);
        }
        let last = nll.dims()[1] - 1;
        let [loss, kat, kpo] = self.loss.terms(nll.clone().narrow(1, 0, last), rows, progress);
        [loss + nll.narrow(1, last, 1) * self.weight, kat, kpo]
    }
}
