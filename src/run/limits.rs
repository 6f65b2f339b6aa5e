//! What a recipe's values must keep to.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::recipe::Recipe;
use crate::model::config::Config;
use crate::model::muting::Muting;

pub const MAX_NEW_TOKENS: usize = 32_768;
pub const MAX_NOISE: usize = 100;
pub const TOO_FEW_CANDIDATES: &str =
    "lower `mute.count`, widen `locate.band`, or set `locate.rule = \"unrestricted\"`";

impl Recipe {
    /// Refuses what is wrong whatever the model and the data.
    pub fn check(&self) -> Result<()> {
        let Self { data, prompt, locate, mute, lora, loss, train, eval, .. } = self;
        ensure!(!self.model.is_empty(), "`model` is missing; give a Hub id or a folder");
        ensure!(!data.train.is_empty(), "`data.train` is missing; give a list of files");

        ensure!(mute.layers.iter().flatten().all_unique(), "`mute.layers` names a layer twice");

        for (key, count, most) in [
            ("data.limit", data.limit, usize::MAX),
            ("data.eval_limit", data.eval_limit, usize::MAX),
            ("data.max_tokens", Some(data.max_tokens), usize::MAX),
            ("locate.rows", Some(locate.rows), usize::MAX),
            ("locate.samples", Some(locate.samples), 100),
            ("lora.rank", lora.rank, 4096),
            ("train.batch_size", train.batch_size, usize::MAX),
            ("train.epochs", train.epochs, 1_000_000),
            ("train.schedule_steps", train.schedule_steps, usize::MAX),
            ("train.save_every", Some(train.save_every), usize::MAX),
            ("train.validate_every", train.validate_every, usize::MAX),
            ("eval.max_new_tokens", Some(eval.max_new_tokens), MAX_NEW_TOKENS),
        ] {
            ensure!(count != Some(0), "`{key}` must be at least 1");
            ensure!(count <= Some(most), "`{key}` must be at most {most}");
        }
        for (key, number, may_be_zero, most) in [
            ("locate.temperature", Some(locate.temperature), true, f64::MAX),
            ("locate.band", Some(locate.band[0]), true, 1.0),
            ("locate.band", Some(locate.band[1]), false, 1.0),
            ("data.counterfactual", Some(data.counterfactual), true, 1.0),
            ("loss.dpo_beta", Some(loss.dpo_beta), false, f64::MAX),
            ("loss.anchor", Some(loss.anchor), true, f64::MAX),
            ("eval.lambda", eval.lambda, true, f64::MAX),
            ("mute.lambda", mute.lambda, true, f64::MAX),
            ("mute.tolerance", Some(mute.tolerance), true, f64::MAX),
            ("lora.alpha", lora.alpha, false, f64::MAX),
            ("loss.alpha", Some(loss.alpha), true, f64::MAX),
            ("loss.beta", Some(loss.beta), true, f64::MAX),
            ("loss.margin", Some(loss.margin[0]), true, f64::MAX),
            ("loss.margin", Some(loss.margin[1]), true, f64::MAX),
            ("train.learning_rate", train.learning_rate, true, f64::MAX),
            ("train.warmup", Some(train.warmup), true, 1.0),
            ("train.weight_decay", Some(train.weight_decay), true, f64::MAX),
            ("train.max_grad_norm", Some(train.max_grad_norm), false, f64::MAX),
            ("eval.temperature", Some(eval.temperature), true, f64::MAX),
        ] {
            let Some(number) = number else { continue };
            ensure!(number.is_finite() && number >= 0.0, "`{key}` must be a number from 0 up, not {number}");
            ensure!(number > 0.0 || may_be_zero, "`{key}` must be above 0");
            ensure!(number <= most, "`{key}` must be at most {most}, not {number}");
        }
        ensure!(eval.noise <= MAX_NOISE, "`eval.noise` must be at most {MAX_NOISE}");
        ensure!(locate.band[0] < locate.band[1], "`locate.band` must give the shallower depth first");
        ensure!(
            loss.alpha + loss.beta > 0.0,
            "`loss.alpha` and `loss.beta` are both 0, so nothing would be learnt"
        );
        for (key, text, with_context) in [
            ("prompt.with_context", &prompt.with_context, true),
            ("prompt.closed_book", &prompt.closed_book, false),
            ("locate.belief_prompt", &locate.belief_prompt, false),
        ] {
            ensure!(text.contains("{question}"), "`{key}` must hold {{question}}");
            let must = if with_context { "must" } else { "must not" };
            ensure!(text.contains("{context}") == with_context, "`{key}` {must} hold {{context}}");
        }
        Ok(())
    }

    /// Refuses a muting that this model has no layers for.
    pub fn check_muting(&self, config: &Config) -> Result<()> {
        config.check_fork(self.mute.layers.is_some())?;
        Muting::of_ffns(self.mute.layers.clone().unwrap_or_default(), 0.0).check(config)?;
        let (band, count) = (self.locate.candidates(config.layers), self.mute.count.unwrap_or(0));
        ensure!(
            count <= band.len(),
            "`mute.count` is {count}, but the candidates are layers {} to {}; {TOO_FEW_CANDIDATES}",
            band.start,
            band.end - 1
        );
        Ok(())
    }
}
