//! How much memory a job takes, and how to make it fit.

use std::ops::Range;

use anyhow::{Result, ensure};
use burn::tensor::DType;
use bytesize::ByteSize;

use super::config::{Config, Site};
use super::muting::Muting;

/// The program, its tokenizer and the allocator's slack.
const OVERHEAD: usize = 250 << 20;

fn cache_bytes_per_slot(config: &Config, operand: DType) -> usize {
    config.layers * 2 * config.heads.key_width() * operand.size()
}

/// How many tokens the KV cache holds at once.
pub fn cache_slots(config: &Config, operand: DType) -> usize {
    ((512 << 20) / cache_bytes_per_slot(config, operand)).clamp(8192, 32768)
}

/// What decides the memory of a training run.
pub struct Training<'a> {
    pub config: &'a Config,
    pub muting: &'a Muting,
    pub rank: usize,
    pub operand: DType,
    /// The most tokens of any pass.
    pub tokens: usize,
}

#[derive(Clone, Debug)]
pub struct Plan {
    /// The backward pass goes through these one at a time, last first, and computes all but the
    /// last one's activations again. The result is the same for any such division.
    pub stretches: Vec<Range<usize>>,
    pub bytes: ByteSize,
}

impl Training<'_> {
    /// The fastest plan that leaves a fifth of `available` free, or else the smallest.
    pub fn plan(&self, available: ByteSize) -> Result<Plan> {
        let layers = self.config.layers;
        let with = |length: usize| {
            let ends = (1..=layers).rev().step_by(length).collect::<Vec<_>>().into_iter().rev();
            Plan {
                stretches: ends.map(|end| end.saturating_sub(length)..end).collect(),
                bytes: ByteSize(self.bytes(length) as u64),
            }
        };
        let roomy = |plan: &Plan| plan.bytes.0 <= available.0 / 5 * 4;
        let plan =
            (1..=layers).rev().map(with).find(roomy).unwrap_or_else(|| with(layers.isqrt().div_ceil(2)));
        ensure!(
            plan.bytes <= available,
            "this run needs about {}, but there is only {available}; lower lora.rank or data.max_tokens, \
             or use a smaller model or a larger machine",
            plan.bytes
        );
        Ok(plan)
    }

    fn bytes(&self, stretch: usize) -> usize {
        let config = self.config;
        let (mut weights, mut trained, mut activations) =
            (config.vocabulary * config.hidden, 0, vec![0; config.layers]);
        for (layer, site) in
            config.sites().filter(|&(layer, site)| !(site.is_ffn() && self.muting.silences(layer)))
        {
            let projections = config.projections(layer, site);
            let (inputs, outputs) =
                (projections[0].inputs, projections.iter().map(|each| each.outputs).sum::<usize>());
            weights += inputs * outputs;
            trained += self.rank * (projections.len() * inputs + outputs);
            let low = projections.len() * self.rank;
            activations[layer] += match site {
                Site::Qkv | Site::GateUp => (low + outputs) * self.operand.size() + 4 * config.hidden,
                Site::Output => (low + inputs) * self.operand.size(),
                Site::Down => low * self.operand.size(),
            };
        }
        let kept = activations.windows(stretch).map(|window| window.iter().sum::<usize>()).max().unwrap_or(0);
        let per_token =
            kept + 3 * activations.iter().max().unwrap_or(&0) + config.layers / stretch * 4 * config.hidden;
        // The adapter, its two moments, the batch's gradient and that of one pass, all in f32.
        OVERHEAD + weights * config.weight_size + trained * 5 * 4 + self.tokens * per_token
    }
}

#[test]
fn a_large_model_recomputes_before_it_is_refused() {
    let llama3_8b = serde_json::json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    });
    let (config, muting) =
        (Config::new(&llama3_8b).unwrap(), Muting { layers: (19..27).collect(), lambda: 0.0 });
    let training =
        Training { config: &config, muting: &muting, rank: 64, operand: DType::BF16, tokens: 1024 };
    let [roomy, tight] = [64, 18].map(|gibibytes| training.plan(ByteSize::gib(gibibytes)).unwrap());
    assert_eq!(roomy.stretches.len(), 1);
    assert!(tight.stretches.len() > 1 && tight.bytes < roomy.bytes);
    assert!(tight.stretches.into_iter().flatten().eq(0..32));
    // The weights that are read take 11.4 GiB alone.
    let refusal = training.plan(ByteSize::gib(12)).unwrap_err().to_string();
    assert!(refusal.contains("only 12.0 GiB") && refusal.contains("lora.rank"), "{refusal}");
}
