//! The few heavy operations of a decoder, as an extension of Burn's back ends.
//!
//! [`Kernels`] gives each a portable definition in Burn operations, which runs anywhere and is the
//! oracle in tests. A back end overrides what pays. [`autodiff`] registers each backward, once.

pub mod autodiff;
pub mod cpu;
pub mod portable;
#[cfg(test)]
mod tests;

use std::ops::Range;

use burn::tensor::{DType, Tensor, backend::Backend};
use serde::{Deserialize, Serialize};

/// Activations have one row for each token; weights have one for each output.
pub type Matrix<B> = Tensor<B, 2>;
pub type Vector<B> = Tensor<B, 1>;

/// What matrix products take. Sums, norms, softmax and the residual stream are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// bf16 products where the hardware has them, otherwise f32
    Bf16,
    /// The exact mode
    F32,
}

/// Frozen weights that read one input and whose outputs stand side by side, as Q, K and V do.
#[derive(Clone, Debug)]
pub struct Linear<B: Backend> {
    /// Each is `[outputs, inputs]`, in the type that the checkpoint stores.
    pub weights: Vec<Matrix<B>>,
    /// Scales each output, with its LoRA update but not its bias. Muting is a gain, and so is DoRA.
    pub gain: Option<Vector<B>>,
    pub bias: Option<Vector<B>>,
}

impl<B: Backend> Linear<B> {
    /// Each weight with its columns of the output.
    pub fn parts(&self) -> impl Iterator<Item = (&Matrix<B>, Range<usize>)> {
        self.weights.iter().scan(0, |end, weight| {
            let start = std::mem::replace(end, *end + weight.dims()[0]);
            Some((weight, start..*end))
        })
    }

    pub fn outputs(&self) -> usize {
        self.weights.iter().map(|weight| weight.dims()[0]).sum()
    }
}

/// The low-rank updates of a [`Linear`]'s weights: each adds `scale · B · A`.
#[derive(Clone, Debug)]
pub struct Lora<B: Backend> {
    /// Each weight's A, stacked: `[weights · rank, inputs]`.
    pub a: Matrix<B>,
    /// Each weight's B, transposed and side by side: `[rank, outputs]`.
    pub b: Matrix<B>,
    pub scale: f32,
}

/// What the backward of a linear with LoRA needs from its forward, besides the input.
pub struct LoraTrace<B: Backend> {
    pub lora: Lora<B>,
    /// `scale · x · Aᵀ`
    pub low: Matrix<B>,
}

/// A token's Q, K and V lie in one row, in that order, head after head.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
}

impl Heads {
    pub fn query_width(&self) -> usize {
        self.query * self.size
    }

    /// The width of the keys, and also that of the values.
    pub fn key_width(&self) -> usize {
        self.key_value * self.size
    }
}

/// Consecutive tokens of one sequence in a packed batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub rows: Range<usize>,
    /// The key rows that the last token attends to, in order. Each earlier token sees one fewer.
    pub keys: Vec<u32>,
}

impl Span {
    /// How many keys the span's `token`-th token attends to.
    pub fn visible(&self, token: usize) -> usize {
        self.keys.len() - self.rows.len() + token + 1
    }
}

/// RoPE's angles for each token of a batch: `[tokens, head size / 2]`.
#[derive(Clone, Debug)]
pub struct Rotation<B: Backend> {
    pub cos: Matrix<B>,
    pub sin: Matrix<B>,
}

/// A trained matrix with AdamW's running moments.
#[derive(Clone, Debug)]
pub struct Trained<B: Backend> {
    pub value: Matrix<B>,
    pub mean: Matrix<B>,
    pub variance: Matrix<B>,
}

/// One step of AdamW, as PyTorch defines it.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// Counts from 1.
    pub step: i32,
    pub learning_rate: f32,
    pub weight_decay: f32,
    /// Multiplies the gradient first; this is how it is clipped.
    pub gradient_scale: f32,
}

impl AdamW {
    const BETA1: f32 = 0.9;
    const BETA2: f32 = 0.999;
    const EPSILON: f32 = 1e-8;

    /// What undoes the bias of the mean and of the variance.
    fn corrections(&self) -> (f32, f32) {
        let correction = |beta: f32| (1.0 / (1.0 - f64::from(beta).powi(self.step))) as f32;
        (correction(Self::BETA1), correction(Self::BETA2))
    }
}

/// Activations pass between kernels in the *operand type*, which [`Kernels::norm`] introduces.
/// Unless it says otherwise, a kernel answers in the type of its first argument.
pub trait Kernels: Backend {
    fn operand_type(_precision: Precision) -> DType {
        DType::F32
    }

    /// How many tokens make a pass through a model of this width efficient. More only take memory.
    fn pass_tokens(_hidden: usize) -> usize {
        1024
    }

    /// The device's memory.
    fn memory(device: &Self::Device) -> bytesize::ByteSize;

    /// RMS norm of the f32 residual stream.
    fn norm(x: Matrix<Self>, weight: &Vector<Self>, epsilon: f32, dtype: DType) -> Matrix<Self> {
        portable::norm(x, weight, epsilon).cast(dtype)
    }

    fn norm_backward(x: Matrix<Self>, weight: &Vector<Self>, epsilon: f32, dy: Matrix<Self>) -> Matrix<Self> {
        portable::norm_backward(x, weight, epsilon, dy)
    }

    /// `residual + gain ⊙ (x·Wᵀ + scale·x·Aᵀ·Bᵀ) + bias`, as `dtype`.
    fn project(
        x: Matrix<Self>,
        linear: &Linear<Self>,
        lora: Option<Lora<Self>>,
        residual: Option<Matrix<Self>>,
        dtype: DType,
    ) -> (Matrix<Self>, Option<LoraTrace<Self>>) {
        let (y, trace) = portable::project(x, linear, lora, residual);
        (y.cast(dtype), trace)
    }

    /// The gradients of `x` (if wanted, in the operand type), A and B.
    fn project_backward(
        linear: &Linear<Self>,
        trace: LoraTrace<Self>,
        x: Matrix<Self>,
        dy: Matrix<Self>,
        want_dx: bool,
    ) -> (Option<Matrix<Self>>, [Matrix<Self>; 2]) {
        portable::project_backward(linear, trace, x, dy, want_dx)
    }

    /// Applies RoPE to the queries and keys. Its backward is the opposite rotation.
    fn rotate(qkv: Matrix<Self>, heads: Heads, rotation: &Rotation<Self>) -> Matrix<Self> {
        portable::rotate(qkv, heads, rotation)
    }

    /// Writes the keys and values of `qkv` to a cache, from row `first` on.
    fn store(cache: Matrix<Self>, first: usize, qkv: Matrix<Self>) -> Matrix<Self> {
        portable::store(cache, first, qkv)
    }

    /// Causal attention, with one output row for each row of `spans`. Keys and values are the last
    /// columns of `memory`, which is a cache or `qkv` itself.
    fn attend(qkv: Matrix<Self>, memory: Matrix<Self>, heads: Heads, spans: &[Span]) -> Matrix<Self> {
        portable::attend(qkv, memory, heads, spans)
    }

    /// The gradient of `qkv`, where it was its own memory.
    fn attend_backward(qkv: Matrix<Self>, heads: Heads, spans: &[Span], dy: Matrix<Self>) -> Matrix<Self> {
        portable::attend_backward(qkv, heads, spans, dy)
    }

    /// `silu(gate) ⊙ up`, of a row that holds the gate and then the up projection.
    fn gate(gate_up: Matrix<Self>) -> Matrix<Self> {
        portable::gate(gate_up)
    }

    fn gate_backward(gate_up: Matrix<Self>, dy: Matrix<Self>) -> Matrix<Self> {
        portable::gate_backward(gate_up, dy)
    }

    /// Each row's NLL of its target, as an f32 column, and if wanted its f32 gradient by `x`.
    /// Taking the gradient now means that no logits are kept for the backward.
    fn nll(
        x: Matrix<Self>,
        head: &Matrix<Self>,
        targets: &[u32],
        want_slope: bool,
    ) -> (Matrix<Self>, Option<Matrix<Self>>) {
        portable::nll(x, head, targets, want_slope)
    }

    /// The column of each row's largest logit; the first, of equal ones.
    fn likeliest(logits: Matrix<Self>) -> Vec<u32> {
        portable::likeliest(logits)
    }

    /// Each row's softmax at a temperature, scaled so that its largest value is 1.
    fn softmax_weights(logits: Matrix<Self>, temperature: f32) -> Matrix<Self> {
        portable::softmax_weights(logits, temperature)
    }

    /// The L2 norm of all these f32 matrices together.
    fn global_norm(matrices: &[Matrix<Self>]) -> f32 {
        portable::global_norm(matrices)
    }

    fn adamw(trained: Vec<Trained<Self>>, gradients: Vec<Matrix<Self>>, step: AdamW) -> Vec<Trained<Self>> {
        portable::adamw(trained, gradients, step)
    }
}
