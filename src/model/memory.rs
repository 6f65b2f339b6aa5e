//! How much memory a job takes, and how to make it fit.

use std::ops::Range;

use anyhow::{Result, ensure};
use burn::tensor::backend::Backend;
use bytesize::ByteSize;
use itertools::Itertools;

use super::adapter::Adapter;
use super::config::{Config, Family, Site};
use super::muting::Muting;
use crate::kernels::Engine;

/// Passes are not made shorter than this to save memory.
const SHORTEST_PASS: usize = 1024;

/// How many tokens the KV cache holds at once.
pub fn cache_slots<B: Backend>(config: &Config, engine: &Engine<B>) -> usize {
    let per_slot = config.layers * 2 * config.heads.key_width() * engine.operand.size();
    (engine.cache.0 as usize / per_slot).clamp(8192, 32 * engine.pass_tokens)
}

/// What decides the memory of a training run.
pub struct Training<'a, B: Backend> {
    pub config: &'a Config,
    pub muting: &'a Muting,
    pub engine: &'a Engine<B>,
    pub rank: usize,
    /// The most tokens of any row.
    pub longest: usize,
    pub batch_size: usize,
}

/// How a batch is divided. Neither division changes the result, beyond the order of sums.
#[derive(Clone, Debug)]
pub struct Division {
    pub pass_tokens: usize,
    /// The backward goes through these layers one stretch at a time, last first, and computes all
    /// but the last one's activations again.
    pub stretches: Vec<Range<usize>>,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub division: Division,
    pub bytes: ByteSize,
}

impl<B: Backend> Training<'_, B> {
    /// The fastest plan that leaves some memory free, or else the smallest. Other programs need more
    /// of the CPU's than of a GPU's.
    pub fn plan(&self) -> Result<Plan> {
        let (layers, available) = (self.config.layers, self.engine.memory);
        let with = |(pass_tokens, length): (usize, usize)| {
            let ends = (1..=layers).rev().step_by(length).sorted();
            let tokens = self.longest.saturating_mul(self.batch_size).min(pass_tokens).max(self.longest);
            Plan {
                division: Division {
                    pass_tokens,
                    stretches: ends.map(|end| end.saturating_sub(length)..end).collect(),
                },
                bytes: ByteSize(self.bytes(tokens, length) as u64),
            }
        };
        let shorter = (0..)
            .map(|halvings| self.engine.pass_length(self.config.hidden) >> halvings)
            .take_while(|&tokens| tokens > SHORTEST_PASS);
        let passes = shorter.chain([SHORTEST_PASS]);
        let plans =
            passes.clone().map(|tokens| (tokens, layers)).chain(passes.cartesian_product((1..layers).rev()));
        let room = available.0 / 20 * if self.engine.maps_weights { 16 } else { 19 };
        let roomy = plans.map(with).find(|plan| plan.bytes.0 <= room);
        let plan = roomy.unwrap_or_else(|| with((SHORTEST_PASS, layers.isqrt().div_ceil(2))));
        ensure!(
            plan.bytes <= available,
            "this run needs about {}, but there is only {available}; lower lora.rank or data.max_tokens, \
             or use a smaller model or a device with more memory",
            plan.bytes
        );
        Ok(plan)
    }

    fn bytes(&self, tokens: usize, stretch: usize) -> usize {
        let (config, operand) = (self.config, self.engine.operand.size());
        let (mut weights, mut trained, mut activations) =
            (config.vocabulary * config.hidden, 0, vec![0; config.layers]);
        for (layer, site) in Adapter::<B>::sites(config, self.muting) {
            let projections = config.projections(layer, site);
            let (inputs, outputs) =
                (projections[0].inputs, projections.iter().map(|each| each.outputs).sum::<usize>());
            weights += inputs * outputs;
            trained += self.rank * (projections.len() * inputs + outputs);
            let low = projections.len() * self.rank;
            let outputs = outputs * if site == Site::Qkv && config.family == Family::Qwen3 { 2 } else { 1 };
            activations[layer] += match site {
                Site::Qkv | Site::GateUp => (low + outputs) * operand + 4 * config.hidden,
                Site::Output => (low + inputs) * operand,
                Site::Down => low * operand,
            };
        }
        let kept = activations.windows(stretch).map(|window| window.iter().sum::<usize>()).max().unwrap_or(0);
        let per_token =
            kept + 3 * activations.iter().max().unwrap_or(&0) + config.layers / stretch * 4 * config.hidden;
        // Besides the weights: the program, or the driver, and the allocator's slack.
        let fixed = match self.engine.maps_weights {
            true => weights * config.weight_size + (250 << 20),
            false => {
                (weights + usize::from(!config.tied) * config.vocabulary * config.hidden) * operand
                    + (1 << 30)
            }
        };
        // The adapter, its two moments, the batch's gradient and that of one pass are f32. A GPU's
        // allocator wastes a fifth on activations.
        fixed + trained * 5 * 4 + tokens * per_token * if self.engine.maps_weights { 5 } else { 6 } / 5
    }
}

#[test]
fn a_large_model_recomputes_before_it_is_refused() {
    let llama3_8b = serde_json::json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    });
    let (config, muting) = (Config::new(&llama3_8b).unwrap(), Muting::of_ffns((19..27).collect(), 0.0));
    let cpu = crate::kernels::cpu::open(crate::kernels::Precision::Bf16);
    let plan = |gibibytes| {
        let engine = &Engine {
            memory: ByteSize::gib(gibibytes),
            operand: burn::tensor::DType::BF16,
            pass_tokens: 4096,
            ..cpu.clone()
        };
        Training { config: &config, muting: &muting, engine, rank: 64, longest: 1024, batch_size: 32 }.plan()
    };
    let [roomy, snug, tight] = [64, 24, 18].map(|gibibytes| plan(gibibytes).unwrap().division);
    assert_eq!([&roomy, &snug].map(|each| (each.pass_tokens, each.stretches.len())), [(4096, 1), (1024, 1)]);
    assert!(tight.stretches.len() > 1 && tight.stretches.into_iter().flatten().eq(0..32));
    // The weights that are read take 11.4 GiB alone.
    let refusal = plan(12).unwrap_err().to_string();
    assert!(refusal.contains("only 12.0 GiB") && refusal.contains("lora.rank"), "{refusal}");
}
