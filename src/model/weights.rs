//! A decoder's frozen weights on a device, by the names that transformers gives them.

use anyhow::Result;
use burn::tensor::{DType, Tensor};

use super::config::{Config, Family, Site};
use super::muting::Muting;
use super::tensors::Tensors;
use crate::kernels::{Engine, Kernels, Linear, Matrix, Vector};

#[derive(Clone)]
pub struct Weights<B: Kernels> {
    pub embeddings: Matrix<B>,
    pub layers: Vec<Layer<B>>,
    pub norm: Norm<B>,
    /// Any bias is in further columns, which meet ones.
    pub head: Matrix<B>,
}

#[derive(Clone)]
pub struct Layer<B: Kernels> {
    pub attention_norm: Norm<B>,
    /// Without one, the FFN reads what attention reads.
    pub ffn_norm: Option<Norm<B>>,
    /// Of each query head, and of each key head.
    pub head_norms: Option<Matrix<B>>,
    /// By [`Site`].
    pub linears: Vec<Linear<B>>,
}

/// With a bias it is a LayerNorm, and otherwise an RMS norm.
#[derive(Clone)]
pub struct Norm<B: Kernels> {
    pub weight: Vector<B>,
    pub bias: Option<Vector<B>>,
}

/// The columns that a head's bias takes; this many keep the rows aligned.
const BIAS_COLUMNS: usize = 32;

struct Loader<'a, B: Kernels> {
    config: &'a Config,
    tensors: Tensors,
    engine: &'a Engine<B>,
}

impl<B: Kernels> Weights<B> {
    /// The weights of a silenced FFN are checked, but not brought to the device.
    pub fn load(config: &Config, tensors: Tensors, muting: &Muting, engine: &Engine<B>) -> Result<Self> {
        const EMBEDDINGS: &str = "model.embed_tokens.weight";
        const HEAD: &str = "lm_head.weight";
        let (mut loader, is_phi) = (Loader { config, tensors, engine }, config.family == Family::Phi);
        let (shape, frozen) =
            ([config.vocabulary, config.hidden], |table| B::frozen(vec![table], engine).remove(0));
        let table = loader.tensors.take(EMBEDDINGS, shape)?;
        let mut head = (!config.tied || loader.tensors.contains(HEAD))
            .then(|| loader.tensors.take(HEAD, shape))
            .transpose()?;
        if is_phi {
            let weight = head.unwrap_or(table.clone());
            let bias =
                loader.tensors.take("lm_head.bias", [config.vocabulary])?.cast(DType::F32).unsqueeze_dim(1);
            let padded = Tensor::cat(
                vec![bias, Tensor::zeros([config.vocabulary, BIAS_COLUMNS - 1], &Default::default())],
                1,
            );
            head = Some(Tensor::cat(vec![weight.clone(), padded.cast(weight.dtype())], 1));
        }
        let embeddings = frozen(table);
        let weights = Self {
            head: head.map_or(embeddings.clone(), frozen),
            embeddings,
            layers: (0..config.layers)
                .map(|index| loader.layer(index, muting.silences(index)))
                .collect::<Result<_>>()?,
            norm: loader.norm(if is_phi { "model.final_layernorm" } else { "model.norm" })?,
        };
        // Old checkpoints store RoPE's frequencies, which follow from the config.
        loader.tensors.stored.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        loader.tensors.expect_no_more().map(|()| weights)
    }
}

impl<B: Kernels> Loader<'_, B> {
    fn vector(&mut self, module: &str, name: &str, length: usize) -> Result<Vector<B>> {
        self.tensors.take_f32(&format!("{module}.{name}"), [length], &self.engine.device)
    }

    fn norm(&mut self, module: &str) -> Result<Norm<B>> {
        let (hidden, is_biased) = (self.config.hidden, self.config.family == Family::Phi);
        Ok(Norm {
            weight: self.vector(module, "weight", hidden)?,
            bias: is_biased.then(|| self.vector(module, "bias", hidden)).transpose()?,
        })
    }

    fn layer(&mut self, index: usize, is_silenced: bool) -> Result<Layer<B>> {
        let (config, mut linears) = (self.config, Vec::new());
        for site in Site::ALL {
            let (mut matrices, mut widths, mut biases) = (Vec::new(), Vec::new(), Vec::new());
            for each in config.projections(index, site) {
                matrices
                    .push(self.tensors.take(&format!("{}.weight", each.name), [each.outputs, each.inputs])?);
                widths.push(each.outputs);
                if config.has_bias(site) {
                    biases.push(self.vector(&each.name, "bias", each.outputs)?);
                }
            }
            linears.push(Linear {
                weights: if is_silenced && site.is_ffn() {
                    Vec::new()
                } else {
                    B::frozen(matrices, self.engine)
                },
                widths,
                gain: None,
                bias: config.has_bias(site).then(|| Tensor::cat(biases, 0)),
                fixed_point: self.engine.fixed_point,
            });
        }
        let module = |name: &str| format!("model.layers.{index}.{name}");
        let mut head_norm = |name| self.vector(&module(name), "weight", config.heads.size);
        let head_norms = || {
            anyhow::Ok(Tensor::stack(vec![head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?], 0))
        };
        Ok(Layer {
            head_norms: (config.family == Family::Qwen3).then(head_norms).transpose()?,
            attention_norm: self.norm(&module("input_layernorm"))?,
            ffn_norm: (config.family != Family::Phi)
                .then(|| self.norm(&module("post_attention_layernorm")))
                .transpose()?,
            linears,
        })
    }
}
