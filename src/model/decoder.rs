//! The decoder. Families differ by config; training, generation and locating all run this code.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use burn::backend::Autodiff;
use burn::tensor::{DType, Tensor};
use itertools::Itertools;

use super::adapter::Adapter;
use super::config::{Config, Family, Site};
use super::muting::Muting;
use super::tensors::Tensors;
use crate::data::forest::Batch;
use crate::kernels::autodiff::{self as ops, Input, Var, constant};
use crate::kernels::{Engine, Kernels, Linear, Lora, Matrix, Rotation, Vector, portable::indices};

/// Cheap to clone: clones share their weights.
#[derive(Clone)]
pub struct Decoder<B: Kernels> {
    pub config: Config,
    pub engine: Engine<B>,
    embeddings: Matrix<B>,
    layers: Vec<Layer<B>>,
    norm: Vector<B>,
    head: Matrix<B>,
    muting: Muting,
    pub loras: BTreeMap<(usize, Site), Lora<Autodiff<B>>>,
}

#[derive(Clone)]
struct Layer<B: Kernels> {
    attention_norm: Vector<B>,
    ffn_norm: Vector<B>,
    /// Of each query head, and of each key head.
    head_norms: Option<Matrix<B>>,
    /// By [`Site`].
    linears: Vec<Linear<B>>,
}

/// The keys and values of each layer, one row for each slot.
pub struct Cache<B: Kernels>(Vec<Option<Matrix<B>>>);

/// Sees a layer's `gate_proj(x)` at a batch's output rows.
pub type Watch<'a, B> = &'a mut dyn FnMut(usize, Matrix<B>);

/// One batch on its way through the layers.
pub struct Pass<'a, B: Kernels> {
    batch: &'a Batch,
    rotation: Rotation<B>,
    /// Of all rows, and of the output rows.
    spans: [B::Spans; 2],
    pub cache: Option<&'a mut Cache<B>>,
    pub watch: Option<Watch<'a, B>>,
}

impl<B: Kernels> Layer<B> {
    /// The weights of a silenced FFN are checked, but not brought to the device.
    fn load(
        config: &Config,
        index: usize,
        is_silenced: bool,
        weights: &mut Tensors,
        engine: &Engine<B>,
    ) -> Result<Self> {
        let (device, mut linears) = (&engine.device, Vec::new());
        for site in Site::ALL {
            let (mut matrices, mut widths, mut biases) = (Vec::new(), Vec::new(), Vec::new());
            for each in config.projections(index, site) {
                matrices.push(weights.take(&format!("{}.weight", each.name), [each.outputs, each.inputs])?);
                widths.push(each.outputs);
                if config.has_bias(site) {
                    biases.push(weights.take_f32(&format!("{}.bias", each.name), [each.outputs], device)?);
                }
            }
            linears.push(Linear {
                weights: if is_silenced && site.is_ffn() { Vec::new() } else { B::frozen(matrices, engine) },
                widths,
                gain: None,
                bias: config.has_bias(site).then(|| Tensor::cat(biases, 0)),
            });
        }
        let mut norm =
            |name, width| weights.take_f32(&format!("model.layers.{index}.{name}.weight"), [width], device);
        let mut head_norms = || {
            anyhow::Ok(Tensor::stack(
                vec![
                    norm("self_attn.q_norm", config.heads.size)?,
                    norm("self_attn.k_norm", config.heads.size)?,
                ],
                0,
            ))
        };
        Ok(Self {
            head_norms: (config.family == Family::Qwen3).then(&mut head_norms).transpose()?,
            attention_norm: norm("input_layernorm", config.hidden)?,
            ffn_norm: norm("post_attention_layernorm", config.hidden)?,
            linears,
        })
    }

    fn amplify(&mut self, site: Site, gain: Vector<B>) {
        let own = &mut self.linears[site as usize].gain;
        *own = Some(own.take().into_iter().fold(gain, |gain, own| gain * own));
    }
}

impl<B: Kernels> Decoder<B> {
    pub fn load(config: &Config, mut weights: Tensors, muting: &Muting, engine: &Engine<B>) -> Result<Self> {
        let is_tied = config.tied && !weights.contains("lm_head.weight");
        let mut table = |name| {
            let table = weights.take(name, [config.vocabulary, config.hidden]);
            table.map(|table| B::frozen(vec![table], engine).remove(0))
        };
        let embeddings = table("model.embed_tokens.weight")?;
        let decoder = Self {
            head: if is_tied { embeddings.clone() } else { table("lm_head.weight")? },
            embeddings,
            layers: (0..config.layers)
                .map(|index| Layer::load(config, index, muting.silences(index), &mut weights, engine))
                .collect::<Result<_>>()?,
            norm: weights.take_f32("model.norm.weight", [config.hidden], &engine.device)?,
            config: config.clone(),
            engine: engine.clone(),
            muting: Muting::default(),
            loras: BTreeMap::new(),
        };
        // Old checkpoints store RoPE's frequencies, which follow from the config.
        weights.stored.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        weights.expect_no_more()?;
        Ok(decoder.muted(muting))
    }

    /// This decoder, which must not be muted yet, with `muting`.
    pub fn muted(&self, muting: &Muting) -> Self {
        let mut decoder = Self { muting: muting.clone(), ..self.clone() };
        for (&layer, &site) in itertools::iproduct!(muting.layers.iter().unique(), muting.part.sites()) {
            decoder.layers[layer].amplify(
                site,
                Tensor::full([self.config.hidden], muting.gain(layer, site), &self.engine.device),
            );
        }
        decoder
    }

    /// This decoder, which must have no adapter yet, with `adapter`.
    pub fn adapted(&self, adapter: &Adapter<B>) -> Self {
        let lora = |[a, b]: [Matrix<B>; 2]| Lora { a: constant(a), b: constant(b), scale: adapter.scale() };
        let loras = adapter.updates.iter().map(|(&site, pair)| (site, lora(pair.clone()))).collect();
        let mut decoder = Self { loras, ..self.clone() };
        for (&(layer, site), gain) in &adapter.gains {
            decoder.layers[layer].amplify(site, gain.clone());
        }
        decoder
    }

    /// This decoder with gradients flowing to the adapter in these layers.
    pub fn tracked(&self, layers: Range<usize>) -> Self {
        self.with_loras(|layer, matrix| matrix.detach().set_require_grad(layers.contains(&layer)))
    }

    /// This decoder with its adapter rounded once, instead of in every product.
    pub fn for_inference(&self) -> Self {
        self.with_loras(|_, matrix| constant(matrix.inner().cast(self.engine.operand)))
    }

    fn with_loras(&self, change: impl Fn(usize, Var<B>) -> Var<B>) -> Self {
        let mut decoder = self.clone();
        for (&(layer, _), lora) in &mut decoder.loras {
            (lora.a, lora.b) = (change(layer, lora.a.clone()), change(layer, lora.b.clone()));
        }
        decoder
    }

    pub fn cache(&self, slots: usize) -> Cache<B> {
        let empty = || {
            Tensor::empty(
                [slots, 2 * self.config.heads.key_width()],
                (&self.engine.device, self.engine.operand),
            )
        };
        Cache(self.layers.iter().map(|_| Some(empty())).collect())
    }

    pub fn pass<'a>(&self, batch: &'a Batch) -> Pass<'a, B> {
        Pass {
            batch,
            rotation: self.config.rope.rotation(&batch.positions, &self.engine.device),
            spans: [&batch.spans, &batch.output_spans]
                .map(|spans| B::spans(spans, self.config.heads, &self.engine)),
            cache: None,
            watch: None,
        }
    }

    pub fn embed(&self, batch: &Batch) -> Var<B> {
        constant(
            self.embeddings
                .clone()
                .select(0, indices(batch.tokens.iter().copied(), &self.engine.device))
                .cast(DType::F32),
        )
    }

    /// The residual stream after these layers. After the last, it has only the batch's output rows.
    pub fn run(&self, x: Var<B>, layers: Range<usize>, pass: &mut Pass<B>) -> Var<B> {
        layers.fold(x, |x, layer| {
            let x = self.attention(layer, x, pass);
            self.ffn(layer, x, pass)
        })
    }

    /// The final state of the batch's output rows.
    pub fn forward(&self, pass: &mut Pass<B>) -> Var<B> {
        self.run(self.embed(pass.batch), 0..self.config.layers, pass)
    }

    pub fn logits(&self, state: &Var<B>) -> Matrix<B> {
        let head = Linear::of(self.head.clone());
        B::project(self.normed(state, &self.norm).var.inner(), &head, None, None, DType::F32).0
    }

    /// Each row's NLL of its target, as a column.
    pub fn nll(&self, state: &Var<B>, targets: &[u32]) -> Var<B> {
        ops::nll(&self.normed(state, &self.norm).var, &self.head, targets)
    }

    fn normed(&self, x: &Var<B>, weight: &Vector<B>) -> Input<B> {
        ops::norm(x, weight, self.config.norm_epsilon, self.engine.operand)
    }

    fn linear(&self, layer: usize, site: Site, x: Input<B>, residual: Option<&Var<B>>) -> Var<B> {
        ops::project(x, &self.layers[layer].linears[site as usize], self.loras.get(&(layer, site)), residual)
    }

    fn attention(&self, layer: usize, x: Var<B>, pass: &mut Pass<B>) -> Var<B> {
        let (heads, batch) = (self.config.heads, pass.batch);
        let qkv = self.linear(layer, Site::Qkv, self.normed(&x, &self.layers[layer].attention_norm), None);
        let normed = |qkv, weights| ops::norm_heads(&qkv, heads, weights, self.config.norm_epsilon);
        let qkv = self.layers[layer].head_norms.iter().fold(qkv, normed);
        let qkv = ops::rotate(&qkv, heads, &pass.rotation);
        let is_last = layer + 1 == self.config.layers;
        let x = if is_last { ops::take_rows(&x, &batch.outputs) } else { x };
        let spans = &pass.spans[usize::from(is_last)];
        let attended = match &mut pass.cache {
            None => ops::attend(&qkv, spans),
            Some(Cache(layers)) => {
                // Taken out, so that nothing shares it and it is written in place.
                let memory = layers[layer].take().expect("put back after each use");
                let memory = layers[layer].insert(B::store(memory, batch.first_slot, qkv.clone().inner()));
                constant(B::attend(qkv.inner(), memory.clone(), spans).remove(0))
            }
        };
        self.linear(layer, Site::Output, ops::kept(attended), Some(&x))
    }

    fn ffn(&self, layer: usize, x: Var<B>, pass: &mut Pass<B>) -> Var<B> {
        if self.muting.silences(layer) {
            let bias = &self.layers[layer].linears[Site::Down as usize].bias;
            return bias.iter().fold(x, |x, bias| x + constant(bias.clone().unsqueeze()));
        }
        let gate_up = self.linear(layer, Site::GateUp, self.normed(&x, &self.layers[layer].ffn_norm), None);
        if let Some(watch) = &mut pass.watch {
            let mut watched = gate_up.clone().inner();
            if layer + 1 < self.config.layers {
                watched = watched.select(0, indices(pass.batch.outputs.iter().copied(), &self.engine.device));
            }
            watch(layer, watched.narrow(1, 0, self.config.ffn).cast(DType::F32));
        }
        self.linear(layer, Site::Down, ops::gate(&gate_up), Some(&x))
    }
}
