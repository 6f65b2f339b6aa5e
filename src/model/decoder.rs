//! The decoder. Families differ by config; training, generation, locating and probing all run this code.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use burn::backend::Autodiff;
use burn::tensor::{DType, Tensor, activation::silu};
use itertools::Itertools;

use super::adapter::Adapter;
use super::config::{Config, Family, Site};
use super::muting::{Muting, Part};
use super::tensors::Tensors;
use super::weights::{Norm, Weights};
use crate::data::forest::Batch;
use crate::kernels::autodiff::{self as ops, Input, Var, constant};
use crate::kernels::{Engine, Kernels, Linear, Lora, Matrix, Rotation, Vector, portable::indices};

/// Cheap to clone: clones share their weights.
#[derive(Clone)]
pub struct Decoder<B: Kernels> {
    pub config: Config,
    pub engine: Engine<B>,
    weights: Weights<B>,
    muting: Muting,
    pub loras: BTreeMap<(usize, Site), Lora<Autodiff<B>>>,
}

/// The keys and values of each layer, one row for each slot.
pub struct Cache<B: Kernels>(Vec<Option<Matrix<B>>>);

/// What a hook is shown of a layer. After the last layer's heads, only a batch's output rows are left.
pub enum Point<'a, B: Kernels> {
    /// Q, K and V, as attention takes them.
    Heads(Matrix<B>),
    /// What the FFN's activation is applied to, and then any up projection.
    Gate(Matrix<B>),
    /// The residual stream, as attention or the FFN adds to it. The hook may change the result.
    Stream { part: Part, before: Matrix<B>, after: &'a mut Matrix<B> },
}

/// Is told the layer and the point. No gradient flows through a pass that has one.
pub type Hook<'a, B> = &'a mut dyn FnMut(usize, Point<B>);

/// One batch on its way through the layers.
pub struct Pass<'a, B: Kernels> {
    batch: &'a Batch,
    rotation: Rotation<B>,
    /// Of all rows, and of the output rows.
    spans: [B::Spans; 2],
    pub cache: Option<&'a mut Cache<B>>,
    pub hook: Option<Hook<'a, B>>,
}

impl<B: Kernels> Pass<'_, B> {
    fn show(&mut self, layer: usize, point: fn(Matrix<B>) -> Point<'static, B>, value: &Var<B>) {
        self.hook.iter_mut().for_each(|hook| hook(layer, point(value.clone().inner())));
    }

    fn join(&mut self, layer: usize, part: Part, before: &Var<B>, after: Var<B>) -> Var<B> {
        let Some(hook) = &mut self.hook else { return after };
        let mut after = after.inner();
        hook(layer, Point::Stream { part, before: before.clone().inner(), after: &mut after });
        constant(after)
    }
}

impl<B: Kernels> Decoder<B> {
    pub fn load(config: &Config, tensors: Tensors, muting: &Muting, engine: &Engine<B>) -> Result<Self> {
        let weights = Weights::load(config, tensors, muting, engine)?;
        Ok(Self {
            config: config.clone(),
            engine: engine.clone(),
            weights,
            muting: Muting::default(),
            loras: BTreeMap::new(),
        }
        .muted(muting))
    }

    fn amplify(&mut self, layer: usize, site: Site, gain: Vector<B>) {
        let own = &mut self.weights.layers[layer].linears[site as usize].gain;
        *own = Some(own.take().into_iter().fold(gain, |gain, own| gain * own));
    }

    /// This decoder, which must not be muted yet, with `muting`.
    pub fn muted(&self, muting: &Muting) -> Self {
        let mut decoder = Self { muting: muting.clone(), ..self.clone() };
        for (&layer, &site) in itertools::iproduct!(muting.layers.iter().unique(), muting.part.sites()) {
            decoder.amplify(
                layer,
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
            decoder.amplify(layer, site, gain.clone());
        }
        decoder
    }

    /// This decoder with gradients flowing to the adapter in these layers.
    pub fn tracked(&self, layers: Range<usize>) -> Self {
        self.with_loras(|layer, matrix| matrix.detach().set_require_grad(layers.contains(&layer)))
    }

    /// This decoder with its adapter rounded once, instead of in every product.
    pub fn for_inference(&self) -> Self {
        let dtype = if self.engine.fixed_point { DType::BF16 } else { self.engine.operand };
        self.with_loras(|_, matrix| constant(matrix.inner().cast(dtype)))
    }

    fn with_loras(&self, change: impl Fn(usize, Var<B>) -> Var<B>) -> Self {
        let mut decoder = self.clone();
        for (&(layer, _), lora) in &mut decoder.loras {
            (lora.a, lora.b) = (change(layer, lora.a.clone()), change(layer, lora.b.clone()));
        }
        decoder
    }

    pub fn pass_tokens(&self) -> usize {
        self.engine.pass_length(self.config.hidden)
    }

    pub fn cache(&self, slots: usize) -> Cache<B> {
        let empty = || {
            Tensor::empty(
                [slots, 2 * self.config.heads.key_width()],
                (&self.engine.device, self.engine.operand),
            )
        };
        Cache((0..self.config.layers).map(|_| Some(empty())).collect())
    }

    pub fn pass<'a>(&self, batch: &'a Batch) -> Pass<'a, B> {
        Pass {
            batch,
            rotation: self.config.rope.rotation(&batch.positions, &self.engine.device),
            spans: [&batch.spans, &batch.output_spans]
                .map(|spans| B::spans(spans, self.config.heads, &self.engine)),
            cache: None,
            hook: None,
        }
    }

    pub fn embed(&self, batch: &Batch) -> Var<B> {
        constant(
            self.weights
                .embeddings
                .clone()
                .select(0, indices(batch.tokens.iter().copied(), &self.engine.device))
                .cast(DType::F32),
        )
    }

    /// The residual stream after these layers. After the last, it has only the batch's output rows.
    pub fn run(&self, x: Var<B>, layers: Range<usize>, pass: &mut Pass<B>) -> Var<B> {
        layers.fold(x, |x, layer| {
            let (x, attended) = self.attention(layer, x, pass);
            let attended = pass.join(layer, Part::Attention, &x, attended);
            let fed = self.ffn(layer, &x, &attended, pass);
            pass.join(layer, Part::Ffn, &attended, fed)
        })
    }

    /// The final state of the batch's output rows.
    pub fn forward(&self, pass: &mut Pass<B>) -> Var<B> {
        self.run(self.embed(pass.batch), 0..self.config.layers, pass)
    }

    pub fn logits(&self, state: &Var<B>) -> Matrix<B> {
        B::project(
            self.for_head(state).inner(),
            &Linear { fixed_point: self.engine.fixed_point, ..Linear::of(self.weights.head.clone()) },
            None,
            None,
            DType::F32,
        )
        .0
    }

    /// Each row's NLL of its target, as a column. See [`ops::nll`] for the `teacher`.
    pub fn nll(&self, state: &Var<B>, targets: &[u32], teacher: Option<Matrix<B>>) -> Var<B> {
        ops::nll(&self.for_head(state), &self.weights.head, targets, teacher)
    }

    /// The gradient of each row's NLL by what the head reads.
    pub fn slopes(&self, state: &Var<B>, targets: &[u32]) -> Matrix<B> {
        B::nll(self.for_head(state).inner(), &self.weights.head, targets, true)
            .1
            .expect("they were asked for")
    }

    /// What these outputs of the heads add to the stream, apart from any bias.
    pub fn through_output(&self, layer: usize, heads: Matrix<B>) -> Matrix<B> {
        let linear =
            Linear { bias: None, ..self.weights.layers[layer].linears[Site::Output as usize].clone() };
        let x = ops::kept(constant(heads.cast(self.engine.operand)));
        ops::project(x, &linear, self.loras.get(&(layer, Site::Output)), None).inner().cast(DType::F32)
    }

    /// The FFN's activation function.
    pub fn activation(&self, gate: Matrix<B>) -> Matrix<B> {
        if self.config.family == Family::Phi { ops::gelu(&constant(gate)).var.inner() } else { silu(gate) }
    }

    fn for_head(&self, state: &Var<B>) -> Var<B> {
        ops::widen(self.normed(state, &self.weights.norm).var, self.weights.head.dims()[1])
    }

    fn normed(&self, x: &Var<B>, Norm { weight, bias }: &Norm<B>) -> Input<B> {
        let (epsilon, operand) = (self.config.norm_epsilon, self.engine.operand);
        bias.as_ref().map_or_else(
            || ops::norm(x, weight, epsilon, operand),
            |bias| ops::layer_norm(x, [weight, bias], epsilon, operand),
        )
    }

    fn linear(&self, layer: usize, site: Site, x: Input<B>, residual: Option<&Var<B>>) -> Var<B> {
        ops::project(
            x,
            &self.weights.layers[layer].linears[site as usize],
            self.loras.get(&(layer, site)),
            residual,
        )
    }

    /// The rows of `x` that go on, before and after attention has added to them.
    fn attention(&self, layer: usize, x: Var<B>, pass: &mut Pass<B>) -> (Var<B>, Var<B>) {
        let (heads, batch, own) = (self.config.heads, pass.batch, &self.weights.layers[layer]);
        let qkv = self.linear(layer, Site::Qkv, self.normed(&x, &own.attention_norm), None);
        let qkv = own
            .head_norms
            .iter()
            .fold(qkv, |qkv, weights| ops::norm_heads(&qkv, heads, weights, self.config.norm_epsilon));
        let qkv = self.config.rope.order(heads).iter().fold(qkv, |qkv, order| ops::permute(&qkv, order));
        let qkv = ops::rotate(&qkv, heads, &pass.rotation);
        pass.show(layer, Point::Heads, &qkv);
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
        (x.clone(), self.linear(layer, Site::Output, ops::kept(attended), Some(&x)))
    }

    /// `x` is the layer's input, and `attended` what the FFN adds to.
    fn ffn(&self, layer: usize, x: &Var<B>, attended: &Var<B>, pass: &mut Pass<B>) -> Var<B> {
        let own = &self.weights.layers[layer];
        if self.muting.silences(layer) {
            let bias = &own.linears[Site::Down as usize].bias;
            return bias.iter().fold(attended.clone(), |x, bias| x + constant(bias.clone().unsqueeze()));
        }
        let input = own
            .ffn_norm
            .as_ref()
            .map_or_else(|| self.normed(x, &own.attention_norm), |norm| self.normed(attended, norm));
        let gate_up = self.linear(layer, Site::GateUp, input, None);
        pass.show(layer, Point::Gate, &gate_up);
        let activated =
            if self.config.family == Family::Phi { ops::gelu(&gate_up) } else { ops::gate(&gate_up) };
        self.linear(layer, Site::Down, activated, Some(attended))
    }
}
