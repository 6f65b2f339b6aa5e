//! The few heavy operations of a decoder, as an extension of Burn's back ends.
//!
//! Each has a [`portable`] definition in stock Burn operations, which [`check`] holds every back
//! end's [`Kernels`] against. [`autodiff`] registers each backward, once.

pub mod autodiff;
pub mod check;
mod contrast;
pub mod cpu;
mod engine;
#[cfg(feature = "gpu")]
pub mod gpu;
pub mod portable;

use std::ops::Range;

use burn::tensor::{DType, Tensor, backend::Backend};

pub use contrast::Contrast;
pub use engine::{Engine, Precision};

/// Activations have one row for each token; weights have one for each output.
pub type Matrix<B> = Tensor<B, 2>;
pub type Vector<B> = Tensor<B, 1>;

/// Frozen weights that read one input and whose outputs stand side by side, as Q, K and V do.
#[derive(Clone, Debug)]
pub struct Linear<B: Backend> {
    /// As [`Kernels::frozen`] made them. Stacked, they are `[outputs, inputs]`.
    pub weights: Vec<Matrix<B>>,
    /// The outputs of each projection.
    pub widths: Vec<usize>,
    /// Scales each output, with its LoRA update but not its bias. Muting is a gain, and so is DoRA.
    pub gain: Option<Vector<B>>,
    pub bias: Option<Vector<B>>,
    /// As [`Engine::fixed_point`].
    pub fixed_point: bool,
}

impl<B: Backend> Linear<B> {
    pub fn of(weight: Matrix<B>) -> Self {
        Self {
            widths: vec![weight.dims()[0]],
            weights: vec![weight],
            gain: None,
            bias: None,
            fixed_point: false,
        }
    }

    /// Each projection's columns of the output.
    pub fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        self.widths.iter().scan(0, |end, width| Some(std::mem::replace(end, *end + width)..*end))
    }
}

/// The low-rank updates of a [`Linear`]'s projections: each adds `scale · B · A`.
#[derive(Clone, Debug)]
pub struct Lora<B: Backend> {
    /// Each projection's A, stacked: `[projections · rank, inputs]`.
    pub a: Matrix<B>,
    /// Each projection's B, transposed and side by side: `[rank, outputs]`.
    pub b: Matrix<B>,
    pub scale: f32,
}

/// What the backward of a linear with LoRA needs from its forward, besides the input.
/// Each back end keeps these in its own form.
pub struct LoraTrace<B: Backend> {
    pub lora: Lora<B>,
    /// `x · Aᵀ`
    pub low: Matrix<B>,
}

/// A token's Q, K and V lie in one row, in that order, head after head.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
    /// A token attends to no more than this many keys, itself included.
    pub window: usize,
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

    /// What decay leaves of a value, the rate for the biased mean, and what undoes the variance's bias.
    fn factors(&self) -> [f32; 3] {
        let correction = |beta: f32| (1.0 / (1.0 - f64::from(beta).powi(self.step))) as f32;
        [
            1.0 - self.learning_rate * self.weight_decay,
            self.learning_rate * correction(Self::BETA1),
            correction(Self::BETA2),
        ]
    }
}

/// Activations pass between kernels in an [`Engine`]'s operand type, which [`Kernels::norm`]
/// introduces. Unless it says otherwise, a kernel answers in the type of its first argument.
pub trait Kernels: Backend {
    /// A batch's spans, as attention takes them.
    type Spans: Clone + Send;

    /// Brings the weights of one [`Linear`] to the device.
    fn frozen(weights: Vec<Matrix<cpu::Cpu>>, engine: &Engine<Self>) -> Vec<Matrix<Self>>;

    fn spans(spans: &[Span], heads: Heads, engine: &Engine<Self>) -> Self::Spans;

    /// RMS norm of the f32 residual stream.
    fn norm(x: Matrix<Self>, weight: &Vector<Self>, epsilon: f32, dtype: DType) -> Matrix<Self>;

    fn norm_backward(x: Matrix<Self>, weight: &Vector<Self>, epsilon: f32, dy: Matrix<Self>) -> Matrix<Self>;

    /// `residual + gain ⊙ (x·Wᵀ + scale·x·Aᵀ·Bᵀ) + bias`, as `dtype`.
    fn project(
        x: Matrix<Self>,
        linear: &Linear<Self>,
        lora: Option<Lora<Self>>,
        residual: Option<Matrix<Self>>,
        dtype: DType,
    ) -> (Matrix<Self>, Option<LoraTrace<Self>>);

    /// The gradients of `x` (if wanted, in the operand type), A and B.
    fn project_backward(
        linear: &Linear<Self>,
        trace: LoraTrace<Self>,
        x: Matrix<Self>,
        dy: Matrix<Self>,
        want_dx: bool,
    ) -> (Option<Matrix<Self>>, [Matrix<Self>; 2]);

    /// RMS norm of each query and key head. `weights` has a row for each of the two kinds. Given
    /// `dy`, it is the gradient of `qkv` instead.
    fn norm_heads(
        qkv: Matrix<Self>,
        heads: Heads,
        weights: &Matrix<Self>,
        epsilon: f32,
        dy: Option<Matrix<Self>>,
    ) -> Matrix<Self>;

    /// Applies RoPE to the queries and keys. Its backward is the opposite rotation.
    fn rotate(qkv: Matrix<Self>, heads: Heads, rotation: &Rotation<Self>) -> Matrix<Self>;

    /// Writes the keys and values of `qkv` to a cache, from row `first` on.
    fn store(cache: Matrix<Self>, first: usize, qkv: Matrix<Self>) -> Matrix<Self>;

    /// Causal attention, with one output row for each row of `spans`, followed by whatever else its
    /// backward needs. Keys and values are the last columns of `memory`, a cache or `qkv` itself.
    fn attend(qkv: Matrix<Self>, memory: Matrix<Self>, spans: &Self::Spans) -> Vec<Matrix<Self>>;

    /// The gradient of `qkv`, where it was its own memory.
    fn attend_backward(
        qkv: Matrix<Self>,
        spans: &Self::Spans,
        attended: Vec<Matrix<Self>>,
        dy: Matrix<Self>,
    ) -> Matrix<Self>;

    /// `silu(gate) ⊙ up`, of a row that holds the gate and then the up projection.
    fn gate(gate_up: Matrix<Self>) -> Matrix<Self>;

    fn gate_backward(gate_up: Matrix<Self>, dy: Matrix<Self>) -> Matrix<Self>;

    /// Each row's NLL of its target, as an f32 column, and if wanted its f32 gradient by `x`.
    /// Taking the gradient now means that no logits are kept for the backward.
    fn nll(
        x: Matrix<Self>,
        head: &Matrix<Self>,
        targets: &[u32],
        want_slope: bool,
    ) -> (Matrix<Self>, Option<Matrix<Self>>);

    /// From the logits with the context and without it to those that are decoded from.
    fn contrast(rule: Contrast, with: Matrix<Self>, without: Matrix<Self>) -> Matrix<Self> {
        rule.apply(with, without)
    }

    /// The column of each row's largest logit; the first, of equal ones.
    fn likeliest(logits: Matrix<Self>) -> Vec<u32>;

    /// The first column at which each row's cumulative probability passes its draw from `[0, 1)`.
    fn sample(logits: Matrix<Self>, temperature: f32, draws: &[f32]) -> Vec<u32>;

    /// The L2 norm of all these f32 matrices together.
    fn global_norm(matrices: &[Matrix<Self>]) -> f32;

    fn adamw(trained: Vec<Trained<Self>>, gradients: Vec<Matrix<Self>>, step: AdamW) -> Vec<Trained<Self>>;
}
