//! What a run is to do. A key that is left out has the paper's value, scaled where size matters.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::data::columns::Columns;
use crate::data::prompt::{Method, Prompt, Role};
use crate::data::score::Scoring;
use crate::model::config::Config;
use crate::model::muting::{Muting, Part};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    pub model: String,
    pub seed: u64,
    pub data: Data,
    pub prompt: Prompt,
    pub locate: Locate,
    pub mute: Mute,
    pub lora: Lora,
    pub loss: Loss,
    pub train: Train,
    pub eval: Eval,
    pub export: Export,
}

/// A table of a recipe, with each key's default beside it.
macro_rules! table {
    ($name:ident { $($(#[$doc:meta])* $key:ident: $type:ty = $default:expr,)* }) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($(#[$doc])* pub $key: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
}

table! {
    Data {
        train: Vec<String> = Vec::new(),
        /// Left out, some of the training rows are held back for evaluation.
        eval: Option<Vec<String>> = None,
        limit: Option<usize> = None,
        eval_limit: Option<usize> = None,
        /// How many training rows are held back for validation.
        validation: Option<usize> = None,
        /// The share of the training rows whose answer is swapped for another.
        counterfactual: f64 = 0.0,
        /// Whether to add rows in which the true answer has changed places with a rival.
        distractors: bool = false,
        shuffle: bool = true,
        max_tokens: usize = 1024,
        columns: Columns = Columns::default(),
    }
}

table! {
    Locate {
        labels: Labels = Labels::Answer,
        rows: usize = 1000,
        belief_prompt: String = "Answer in a few words.\nQ: {question}\nA: ".into(),
        samples: usize = 5,
        temperature: f64 = 0.7,
        ratio: Ratio = Ratio::PerToken,
        rule: Rule = Rule::Safe,
        /// The depths that candidates lie between, as shares of the layers.
        band: [f64; 2] = [0.59, 0.9],
    }
}

table! {
    Mute {
        layers: Option<Vec<usize>> = None,
        count: Option<usize> = None,
        lambda: Option<f64> = None,
        /// The damage that a model is taken to bear, in nats a token.
        tolerance: f64 = 0.1,
        part: Part = Part::Ffn,
        place: Place = Place::Located,
    }
}

table! {
    Lora {
        rank: Option<usize> = None,
        alpha: Option<f64> = None,
        init: Option<String> = None,
    }
}

table! {
    Loss {
        kind: Objective = Objective::Parammute,
        alpha: f64 = 0.5,
        beta: f64 = 0.5,
        margin: [f64; 2] = [1.0, 5.0],
        dpo_beta: f64 = 0.1,
        /// The weight of the divergence from the base model on ordinary prompts.
        anchor: f64 = 0.0,
    }
}

table! {
    Train {
        batch_size: Option<usize> = None,
        epochs: Option<usize> = None,
        steps: Option<usize> = None,
        learning_rate: Option<f64> = None,
        schedule: Schedule = Schedule::Cosine,
        /// The steps that the schedule spans, if that is more than are taken.
        schedule_steps: Option<usize> = None,
        warmup: f64 = 0.1,
        weight_decay: f64 = 1e-5,
        max_grad_norm: f64 = 1.0,
        save_every: usize = 100,
        validate_every: Option<usize> = None,
    }
}

table! {
    Eval {
        max_new_tokens: usize = 32,
        scoring: Scoring = Scoring::Standard,
        role: Role = Role::User,
        temperature: f64 = 0.0,
        method: Method = Method::Vanilla,
        /// Replaces the λ of training.
        lambda: Option<f64> = None,
        /// The unrelated passages around each context.
        noise: usize = 0,
        elicit: bool = true,
        side_effects: bool = true,
        /// The user's own sets for side effects.
        tasks: Vec<String> = Vec::new(),
    }
}

table! {
    Export {
        formats: Vec<Format> = vec![Format::Adapter, Format::Merged],
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Labels {
    Answer,
    Belief,
}

/// Where the muted layers lie. Their number and λ stay those that locating chose.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Located,
    Bottom,
    Middle,
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Objective {
    Parammute,
    /// DPO: the gold answer against the model's conflicting belief.
    CDpo,
    /// DPO: the model's best sample against its worst.
    Ddr,
}

/// How the share of active units is taken over a response.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ratio {
    PerToken,
    /// The authors' code: sum each unit over the tokens, then count the sums above zero.
    Summed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rule {
    Safe,
    /// The largest gaps, wherever they lie and whatever muting them does.
    Unrestricted,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    Constant,
    Cosine,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// A PEFT adapter that carries the muting
    Adapter,
    /// Stock weights, for transformers, vLLM and llama.cpp's converter
    Merged,
    /// One file with f16 weights, for llama.cpp and Ollama
    Gguf,
    /// The same with 8-bit weights
    #[serde(rename = "gguf-q8_0")]
    #[value(name = "gguf-q8_0")]
    GgufQ8,
}

impl Format {
    /// Its place in a run folder.
    pub fn folder(self) -> &'static str {
        ["adapter", "merged", "gguf", "gguf-q8_0"][self as usize]
    }
}

/// The values that depend on the model and the data.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Scaled {
    pub rank: usize,
    pub alpha: f64,
    pub batch_size: usize,
    pub steps: usize,
    pub learning_rate: f64,
}

impl Locate {
    /// Which of so many layers may be muted.
    pub fn candidates(&self, layers: usize) -> Range<usize> {
        let [start, end] = self.band.map(|depth| (depth * layers as f64).round() as usize);
        match self.rule {
            Rule::Safe => start.min(layers - 1)..end.clamp(start.min(layers - 1) + 1, layers),
            Rule::Unrestricted => 0..layers,
        }
    }
}

impl Eval {
    /// How the tuned model is evaluated, unless it is as it stands and is asked plainly.
    pub fn conditions(&self) -> Option<String> {
        let method =
            (self.method != Method::Vanilla).then(|| format!("after: method {}", self.method.name()));
        let lambda = self.lambda.map(|lambda| format!("after: λ = {lambda}"));
        let noise = (self.noise > 0).then(|| format!("noise {}", self.noise));
        Some([method, lambda, noise].into_iter().flatten().join("; ")).filter(|text| !text.is_empty())
    }
}

impl Recipe {
    /// The paper trains a model 4,096 wide for two epochs of 32,580 rows, in 2,100 steps of 32.
    /// `init` is the rank and alpha of the adapter that training starts from.
    pub fn scale(&self, config: &Config, rows: usize, init: Option<(usize, f64)>) -> Result<Scaled> {
        let rank = self.lora.rank.or(init.map(|(rank, _)| rank)).unwrap_or(64);
        let alpha = self.lora.alpha.or(init.map(|(_, alpha)| alpha)).unwrap_or(rank as f64);
        if let Some((its_rank, its_alpha)) = init {
            ensure!(
                (rank, alpha) == (its_rank, its_alpha),
                "`lora.init` has rank {its_rank} and alpha {its_alpha}; make `lora.rank` and `lora.alpha` agree, or leave them out"
            );
        }
        let batch_size = self.train.batch_size.unwrap_or((rows / 128).next_power_of_two().clamp(8, 32));
        let epoch = rows.div_ceil(batch_size);
        let steps = self
            .train
            .steps
            .or(self.train.epochs.map(|epochs| epochs * epoch))
            .unwrap_or((2 * epoch).min(2100));
        ensure!(
            self.train.schedule_steps.is_none_or(|span| span >= steps),
            "`train.schedule_steps` must be at least the run's {steps} steps"
        );
        let narrowness = (4096.0 / config.hidden as f64).sqrt().round().clamp(1.0, 3.0);
        Ok(Scaled {
            rank,
            alpha,
            batch_size,
            steps,
            learning_rate: self.train.learning_rate.unwrap_or(narrowness / 1e4),
        })
    }

    /// `data.eval = []` switches off all that measures a run.
    pub fn evaluates(&self) -> bool {
        self.data.eval.as_ref().is_none_or(|sources| !sources.is_empty())
    }

    /// This recipe without the keys that only say how a finished run is measured and exported.
    pub fn for_training(&self) -> Self {
        Self {
            eval: Eval { max_new_tokens: self.eval.max_new_tokens, ..Eval::default() },
            export: Export::default(),
            ..self.clone()
        }
    }

    /// This recipe with nothing left open.
    pub fn resolved(&self, scaled: Scaled, muting: &Muting) -> Self {
        let Scaled { rank, alpha, batch_size, steps, learning_rate } = scaled;
        let mut recipe = self.clone();
        recipe.mute = Mute {
            layers: Some(muting.layers.clone()),
            count: None,
            place: Place::Located,
            lambda: Some(muting.lambda),
            ..recipe.mute
        };
        recipe.lora = Lora { rank: Some(rank), alpha: Some(alpha), ..recipe.lora };
        let (batch_size, steps, learning_rate) = (Some(batch_size), Some(steps), Some(learning_rate));
        recipe.train = Train { batch_size, epochs: None, steps, learning_rate, ..recipe.train };
        recipe
    }
}
