//! DPO, and the pairs that the paper's two baselines give it.

use anyhow::{Result, ensure};
use burn::tensor::{TensorData, activation::log_sigmoid};
use itertools::Itertools;

use super::loss::Loss;
use crate::data::example::Exchange;
use crate::data::score::Scoring;
use crate::kernels::Kernels;
use crate::kernels::autodiff::Var;
use crate::model::rule::Rule;
use crate::progress::note;
use crate::stages::belief::{Agreement, agreement, beliefs};
use crate::stages::job::Job;
use crate::stages::workshop::Respondent;

const DDR_TEMPERATURES: [f64; 5] = [0.5, 0.6, 0.7, 0.8, 0.9];

/// One of a job's examples, with the preferred response to it and the other.
type Pair = (usize, [Vec<u32>; 2]);

pub struct Preference<'a> {
    job: &'a Job,
    pairs: Vec<Pair>,
    /// The mean NLL of each response, with the adapter off.
    reference: Vec<f64>,
}

impl<'a> Preference<'a> {
    pub fn new<B: Kernels>(job: &'a Job, pairs: Vec<Pair>, frozen: &Respondent<B>) -> Result<Self> {
        ensure!(
            !pairs.is_empty(),
            "no training row gives DPO a better and a worse answer; give more rows, or another `loss.kind`"
        );
        note(format!("{} of the {} rows give a pair of answers", pairs.len(), job.examples.len()));
        let loss = Self { job, pairs, reference: Vec::new() };
        let reference = frozen
            .nll(&(0..loss.rows()).flat_map(|row| loss.exchanges(row)).collect_vec(), "Reading the pairs")?;
        Ok(Self { reference, ..loss })
    }
}

impl Loss for Preference<'_> {
    fn rows(&self) -> usize {
        self.pairs.len()
    }

    fn exchanges(&self, row: usize) -> Vec<Exchange<'_>> {
        let (example, responses) = &self.pairs[row];
        responses.iter().map(|response| Exchange { response, ..self.job.examples[*example].open() }).collect()
    }

    fn terms<B: Kernels>(&self, nll: Var<B>, rows: &[usize], _: f64) -> [Var<B>; 3] {
        let table =
            |values: Vec<f32>| Var::<B>::from_data(TensorData::new(values, [rows.len(), 2]), &nll.device());
        let reference = table(
            rows.iter().flat_map(|row| &self.reference[2 * row..][..2]).map(|&nll| nll as f32).collect(),
        );
        // DPO sums over a response's tokens.
        let lengths = table(
            rows.iter()
                .map(|&row| &self.pairs[row].1)
                .flat_map(|[better, worse]| [better.len() as f32, -(worse.len() as f32)])
                .collect(),
        );
        let loss =
            -log_sigmoid(((reference - nll.clone()) * lengths).sum_dim(1) * self.job.recipe.loss.dpo_beta);
        [loss.clone(), nll.narrow(1, 0, 1), loss]
    }
}

/// C-DPO's pairs: the gold answer, and the row's memory answer or else the model's belief, if it conflicts.
pub fn against_belief<B: Kernels>(job: &Job, base: &Respondent<B>) -> Result<Vec<Pair>> {
    let given = |example: usize| {
        let row = job.row(example);
        let conflicts = |answer: &&String| agreement(answer, answer, row) == Agreement::Incorrect;
        row.memory.iter().filter(|answer| !answer.trim().is_empty()).find(conflicts).cloned()
    };
    // A small model's samples seldom agree, so its greedy answer is taken.
    let mut greedy = job.recipe.clone();
    (greedy.locate.samples, greedy.locate.temperature) = (1, 0.0);
    let asked = (0..job.examples.len()).filter(|&example| given(example).is_none());
    let mut beliefs =
        beliefs(base, &greedy, &asked.map(|example| job.row(example)).collect_vec())?.into_iter();
    let mut elicited = |example| {
        Some(
            beliefs
                .next()?
                .filter(|belief| belief.agreement(job.row(example)) == Agreement::Incorrect)?
                .answer,
        )
    };
    let wrong = (0..job.examples.len())
        .filter_map(|example| Some((example, given(example).or_else(|| elicited(example))?)));
    wrong
        .map(|(example, wrong)| {
            let (chat, gold) = (&job.base.chat, &job.examples[example].answer);
            // Or a quoted answer's space alone would tell the two apart.
            let is_spaced = job.recipe.prompt.quote && chat.spelling(gold)?.starts_with(' ');
            let wrong = if is_spaced { format!(" {}", wrong.trim_start()) } else { wrong };
            Ok((example, [gold.clone(), chat.answer(&wrong)?]))
        })
        .collect()
}

/// DDR's pairs: the best and the worst of ten samples, where one is right and the other is not.
pub fn sampled<B: Kernels>(job: &Job, base: &Respondent<B>) -> Result<Vec<Pair>> {
    let (chat, limit) = (&job.base.chat, job.recipe.eval.max_new_tokens);
    let prompts = job.examples.iter().flat_map(|example| [example.open(), example.closed()]);
    let prompts = prompts.flat_map(|exchange| DDR_TEMPERATURES.map(|_| exchange.prompt)).collect_vec();
    let rule = Rule { temperatures: DDR_TEMPERATURES.into(), seed: job.recipe.seed, contrast: None };
    let mut pairs = Vec::new();
    for (example, samples) in base
        .tokens(&prompts, &rule, limit, "Sampling answers")?
        .chunks(2 * DDR_TEMPERATURES.len())
        .enumerate()
    {
        let judged = samples.iter().map(|tokens| {
            anyhow::Ok((Scoring::Standard.judge(job.row(example), &chat.text(tokens)?), tokens))
        });
        let mut judged: Vec<_> = judged.try_collect()?;
        judged
            .sort_by(|(a, _), (b, _)| a.follows_context.cmp(&b.follows_context).then(a.f1.total_cmp(&b.f1)));
        let (worst, best) = (judged[0], judged[judged.len() - 1]);
        if best.0.follows_context && !worst.0.follows_context {
            pairs.push((example, [best, worst].map(|(_, tokens)| chat.closed(tokens.clone(), limit))));
        }
    }
    Ok(pairs)
}
