//! The kernels for GPUs, written once in CubeCL for Burn's CUDA and wgpu back ends.
//!
//! No sum uses atomics, so a device repeats its results.

mod adamw;
mod attention;
#[cfg(feature = "cuda")]
mod cublas;
#[cfg(feature = "cuda")]
pub mod cuda;
mod launch;
mod linear;
mod logits;
mod product;
mod rowwise;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use burn::tensor::{DType, Tensor, TensorPrimitive};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{BoolElement, CubeBackend, CubeRuntime};

use super::cpu::Cpu;
use super::{
    AdamW, Engine, Heads, Kernels, Linear, Lora, LoraTrace, Matrix, Rotation, Span, Trained, Vector,
};

type Gpu<R, T> = CubeBackend<R, f32, i32, T>;

/// The kernels take their tensors row after row, with no gaps.
fn raw<R: CubeRuntime, T: BoolElement, const D: usize>(tensor: Tensor<Gpu<R, T>, D>) -> CubeTensor<R> {
    into_contiguous(tensor.into_primitive().tensor())
}

fn matrix<R: CubeRuntime, T: BoolElement>(raw: CubeTensor<R>) -> Matrix<Gpu<R, T>> {
    Tensor::from_primitive(TensorPrimitive::Float(raw))
}

impl<R: product::Products, T: BoolElement> Kernels for Gpu<R, T> {
    type Spans = attention::Plan<R>;

    /// One stack in the operand type, in memory of exactly its size.
    fn frozen(weights: Vec<Matrix<Cpu>>, engine: &Engine<Self>) -> Vec<Matrix<Self>> {
        let stack = Tensor::cat(weights.into_iter().map(|weight| weight.cast(engine.operand)).collect(), 0);
        let upload = |data| matrix(launch::upload(data, &engine.device));
        vec![<Self as burn::tensor::backend::Backend>::memory_persistent_allocations(
            &engine.device,
            stack.into_data(),
            upload,
        )]
    }

    fn spans(spans: &[Span], heads: Heads, engine: &Engine<Self>) -> Self::Spans {
        attention::Plan::new(spans, heads, engine.operand, &engine.device)
    }

    fn norm(x: Matrix<Self>, weight: &Vector<Self>, epsilon: f32, dtype: DType) -> Matrix<Self> {
        matrix(rowwise::norm(raw(x), raw(weight.clone()), epsilon, dtype))
    }

    fn norm_backward(x: Matrix<Self>, weight: &Vector<Self>, epsilon: f32, dy: Matrix<Self>) -> Matrix<Self> {
        matrix(rowwise::norm_backward(raw(x), raw(weight.clone()), epsilon, raw(dy)))
    }

    fn project(
        x: Matrix<Self>,
        linear: &Linear<Self>,
        lora: Option<Lora<Self>>,
        residual: Option<Matrix<Self>>,
        dtype: DType,
    ) -> (Matrix<Self>, Option<LoraTrace<Self>>) {
        linear::forward(x, linear, lora, residual, dtype)
    }

    fn project_backward(
        linear: &Linear<Self>,
        trace: LoraTrace<Self>,
        x: Matrix<Self>,
        dy: Matrix<Self>,
        want_dx: bool,
    ) -> (Option<Matrix<Self>>, [Matrix<Self>; 2]) {
        linear::backward(linear, trace, x, dy, want_dx)
    }

    fn norm_heads(
        qkv: Matrix<Self>,
        heads: Heads,
        weights: &Matrix<Self>,
        epsilon: f32,
        dy: Option<Matrix<Self>>,
    ) -> Matrix<Self> {
        matrix(rowwise::norm_heads(raw(qkv), heads, raw(weights.clone()), epsilon, dy.map(raw)))
    }

    fn rotate(qkv: Matrix<Self>, heads: Heads, rotation: &Rotation<Self>) -> Matrix<Self> {
        matrix(rowwise::rotate(raw(qkv), heads, raw(rotation.cos.clone()), raw(rotation.sin.clone())))
    }

    fn store(cache: Matrix<Self>, first: usize, qkv: Matrix<Self>) -> Matrix<Self> {
        matrix(rowwise::store(raw(cache), first, raw(qkv)))
    }

    fn attend(qkv: Matrix<Self>, memory: Matrix<Self>, spans: &Self::Spans) -> Vec<Matrix<Self>> {
        attention::forward(raw(qkv), raw(memory), spans).map(matrix).into()
    }

    fn attend_backward(
        qkv: Matrix<Self>,
        spans: &Self::Spans,
        attended: Vec<Matrix<Self>>,
        dy: Matrix<Self>,
    ) -> Matrix<Self> {
        let attended: [_; 2] = attended.try_into().expect("what `attend` gave");
        matrix(attention::backward(raw(qkv), spans, attended.map(raw), raw(dy)))
    }

    fn gate(gate_up: Matrix<Self>) -> Matrix<Self> {
        matrix(rowwise::gate(raw(gate_up)))
    }

    fn gate_backward(gate_up: Matrix<Self>, dy: Matrix<Self>) -> Matrix<Self> {
        matrix(rowwise::gate_backward(raw(gate_up), raw(dy)))
    }

    fn nll(
        x: Matrix<Self>,
        head: &Matrix<Self>,
        targets: &[u32],
        want_slope: bool,
    ) -> (Matrix<Self>, Option<Matrix<Self>>) {
        logits::nll(x, head, targets, want_slope)
    }

    fn likeliest(logits: Matrix<Self>) -> Vec<u32> {
        logits::likeliest(raw(logits))
    }

    fn sample(logits: Matrix<Self>, temperature: f32, draws: &[f32]) -> Vec<u32> {
        logits::sample(raw(logits), temperature, draws)
    }

    fn global_norm(matrices: &[Matrix<Self>]) -> f32 {
        adamw::global_norm(matrices.iter().cloned().map(raw).collect())
    }

    fn adamw(trained: Vec<Trained<Self>>, gradients: Vec<Matrix<Self>>, step: AdamW) -> Vec<Trained<Self>> {
        let update = |(Trained { value, mean, variance }, gradient)| {
            let [value, mean, variance] =
                adamw::step([value, mean, variance].map(raw), raw(gradient), step).map(matrix);
            Trained { value, mean, variance }
        };
        trained.into_iter().zip(gradients).map(update).collect()
    }
}
