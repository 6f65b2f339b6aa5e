//! A model's shape, from its `config.json`. Whatever would change the maths is read or refused.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::rope::Rope;
use crate::files;
use crate::kernels::Heads;

#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    /// An architecture name of a fork of transformers, whose code mutes what these weights do not.
    pub forked_as: Option<String>,
    pub layers: usize,
    pub hidden: usize,
    pub ffn: usize,
    pub vocabulary: usize,
    pub heads: Heads,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub tied: bool,
    /// Bytes of a stored weight.
    pub weight_size: usize,
    biased: Vec<Site>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Llama,
    /// Llama, with a sliding window.
    Mistral,
    /// Llama, with biased Q, K and V.
    Qwen2,
    /// Llama, with a norm on each query and key head.
    Qwen3,
    /// LayerNorm, biases, an ungated GELU FFN beside attention, and RoPE on part of a head.
    Phi,
}

impl Family {
    /// From the `model_type` and the architecture, with the latter's name if it is a fork's.
    fn of(json: &Value) -> Result<(Self, Option<String>)> {
        let named = json["architectures"][0].as_str();
        let is_forked = named.is_some_and(|name| {
            name.starts_with("Llama")
                && !name.ends_with("Classification")
                && !["LlamaForCausalLM", "LlamaModel", "LlamaForQuestionAnswering"].contains(&name)
        });
        let family = match json["model_type"].as_str() {
            Some(kind) if kind.starts_with("llama") && is_forked => {
                return Ok((Self::Llama, named.map(Into::into)));
            }
            Some("llama") => Self::Llama,
            Some("mistral") => Self::Mistral,
            Some("qwen2") => Self::Qwen2,
            Some("qwen3") => Self::Qwen3,
            Some("phi") => Self::Phi,
            _ => bail!(
                "the model_type {} is not supported; llama, mistral, qwen2, qwen3 and phi are",
                json["model_type"]
            ),
        };
        let stock = family.architecture();
        ensure!(
            named.is_none_or(|name| name == stock),
            "the architecture {} is not supported; {stock} is",
            json["architectures"][0]
        );
        Ok((family, None))
    }

    pub fn architecture(self) -> String {
        format!("{self:?}ForCausalLM")
    }
}

const MOST_LAYERS: usize = 1000;

/// The four linears of a layer. Each stands for the projections that read one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Site {
    Qkv,
    Output,
    GateUp,
    Down,
}

impl Site {
    pub const ALL: [Self; 4] = [Self::Qkv, Self::Output, Self::GateUp, Self::Down];

    pub fn is_ffn(self) -> bool {
        matches!(self, Self::GateUp | Self::Down)
    }
}

/// One of a layer's projections.
pub struct Projection {
    /// As transformers names the module.
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
}

#[derive(Deserialize)]
struct Published {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    vocab_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
}

impl Config {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::new(&files::read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn new(json: &Value) -> Result<Self> {
        let (family, forked_as) = Family::of(json)?;
        ensure!(
            json["quantization_config"].is_null(),
            "quantization_config is not supported; use the unquantised model"
        );
        ensure!(json["use_sliding_window"] != true, "use_sliding_window is not supported");
        ensure!(json["rope_interleaved"] != true, "rope_interleaved is not supported");

        let published: Published = serde_path_to_error::deserialize(json)?;
        let is_phi = family == Family::Phi;
        let known = if is_phi { ["gelu_new", "gelu_pytorch_tanh"] } else { ["silu", "swish"] };
        let activation = published.hidden_act.as_deref().unwrap_or(known[0]);
        ensure!(
            known.contains(&activation),
            "the hidden_act \"{activation}\" is not supported; \"{}\" is",
            known[0]
        );
        ensure!(json["qk_layernorm"] != true, "qk_layernorm is not supported");
        let (query, hidden) = (published.num_attention_heads, published.hidden_size);
        let key_value = published.num_key_value_heads.unwrap_or(query);
        let sizes = [
            published.num_hidden_layers,
            hidden,
            published.intermediate_size,
            published.vocab_size,
            query,
            key_value,
        ];
        ensure!(sizes.iter().all(|size| (1..1 << 24).contains(size)), "a size is zero or absurdly large");
        ensure!(
            published.num_hidden_layers <= MOST_LAYERS,
            "num_hidden_layers is past the limit of {MOST_LAYERS}"
        );
        let size = published.head_dim.unwrap_or(if family == Family::Qwen3 { 128 } else { hidden / query });
        // transformers gives Mistral a window unless the config says null.
        let window = json
            .get("sliding_window")
            .map_or(Some(4096), Value::as_u64)
            .filter(|_| family == Family::Mistral);
        ensure!(window != Some(0), "sliding_window must be at least 1");
        ensure!(
            query.is_multiple_of(key_value),
            "num_attention_heads must be a multiple of num_key_value_heads"
        );
        ensure!((2..1 << 16).contains(&size) && size.is_multiple_of(2), "head_dim must be even, not {size}");

        let has_bias = |site: &Site| match site {
            _ if is_phi => true,
            _ if family == Family::Qwen2 => *site == Site::Qkv,
            Site::Qkv | Site::Output => published.attention_bias == Some(true),
            Site::GateUp | Site::Down => published.mlp_bias == Some(true),
        };
        Ok(Self {
            family,
            forked_as,
            layers: published.num_hidden_layers,
            hidden,
            ffn: published.intermediate_size,
            vocabulary: published.vocab_size,
            heads: Heads {
                query,
                key_value,
                size,
                window: window.map_or(usize::MAX, |window| window as usize),
            },
            max_positions: published
                .max_position_embeddings
                .unwrap_or(if is_phi || family == Family::Llama { 2048 } else { 32768 }),
            norm_epsilon: if is_phi {
                published.layer_norm_eps.unwrap_or(1e-5)
            } else {
                published.rms_norm_eps.unwrap_or(1e-6)
            },
            rope: Rope::new(json, size, is_phi)?,
            tied: published.tie_word_embeddings == Some(true),
            weight_size: if json["dtype"] == "float32" || json["torch_dtype"] == "float32" { 4 } else { 2 },
            biased: Site::ALL.into_iter().filter(has_bias).collect(),
        })
    }

    /// Without its muting, such a model would silently be another one.
    pub fn check_fork(&self, is_muting_given: bool) -> Result<()> {
        let Some(name) = self.forked_as.as_ref().filter(|_| !is_muting_given) else { return Ok(()) };
        bail!(
            "the architecture {name} is not a stock one. If it is Llama with muted FFNs, as the ParamMute authors' \
             checkpoints are, give their layers with --mute or `mute.layers` (for their 8B model, 19 to 26)"
        )
    }

    pub fn has_bias(&self, site: Site) -> bool {
        self.biased.contains(&site)
    }

    pub fn sites(&self) -> impl Iterator<Item = (usize, Site)> + use<> {
        itertools::iproduct!(0..self.layers, Site::ALL)
    }

    pub fn projections(&self, layer: usize, site: Site) -> Vec<Projection> {
        let (hidden, queries, keys) = (self.hidden, self.heads.query_width(), self.heads.key_width());
        let (inputs, parts) = match site {
            Site::Qkv => (
                hidden,
                vec![("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)],
            ),
            Site::Output if self.family == Family::Phi => (queries, vec![("self_attn.dense", hidden)]),
            Site::GateUp if self.family == Family::Phi => (hidden, vec![("mlp.fc1", self.ffn)]),
            Site::Down if self.family == Family::Phi => (self.ffn, vec![("mlp.fc2", hidden)]),
            Site::Output => (queries, vec![("self_attn.o_proj", hidden)]),
            Site::GateUp => (hidden, vec![("mlp.gate_proj", self.ffn), ("mlp.up_proj", self.ffn)]),
            Site::Down => (self.ffn, vec![("mlp.down_proj", hidden)]),
        };
        let projection =
            |(name, outputs)| Projection { name: format!("model.layers.{layer}.{name}"), outputs, inputs };
        parts.into_iter().map(projection).collect()
    }
}
