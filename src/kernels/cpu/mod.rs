//! The tuned kernels for CPUs, on Burn's `flex` back end.
//!
//! Every result is summed in a fixed order, so it depends neither on the number of threads nor on
//! the other rows of its batch.

mod adamw;
mod attention;
mod coarse;
mod fixed;
mod isa;
mod line;
mod linear;
mod logits;
mod math;
mod output;
mod pack;
mod product;
mod rowwise;
mod tile;
mod transpose;
mod view;

use std::sync::Arc;

use burn::tensor::DType;
use bytesize::ByteSize;
use half::bf16;

use self::coarse::Quantised;
use self::fixed::Rounded;
use self::product::InPlace;
use super::{
    AdamW, Contrast, Engine, Heads, Kernels, Linear, Lora, LoraTrace, Precision, Rotation, Span, Trained,
};

pub type Cpu = burn::backend::Flex;
type Matrix = super::Matrix<Cpu>;
type Vector = super::Vector<Cpu>;

/// Calls a kernel that is generic over its operand type.
macro_rules! with_operand {
    ($dtype:expr, $($kernel:ident)::+($($argument:expr),*)) => {
        match $dtype {
            DType::BF16 => $($kernel)::+::<bf16>($($argument),*),
            _ => $($kernel)::+::<f32>($($argument),*),
        }
    };
}

pub fn open(precision: Precision) -> Engine<Cpu> {
    let memory = sysinfo::System::new().map_or(u64::MAX, |mut system| {
        system.refresh_memory();
        system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)
    });
    Engine {
        device: Default::default(),
        name: format!("the CPU ({}, threads: {})", isa::instructions(), rayon::current_num_threads()),
        precision,
        operand: if precision == Precision::Bf16 && isa::ISA.has_dots { DType::BF16 } else { DType::F32 },
        fixed_point: precision == Precision::Bf16 && isa::ISA.has_fixed,
        memory: ByteSize(memory),
        pass_tokens: 1024,
        pass_values: 0,
        cache: ByteSize::mib(512),
        maps_weights: true,
    }
}

impl Kernels for Cpu {
    type Spans = (Heads, Arc<[Span]>);

    /// One for each projection, as its file has it.
    fn frozen(weights: Vec<Matrix>, _: &Engine<Cpu>) -> Vec<Matrix> {
        weights
    }

    fn spans(spans: &[Span], heads: Heads, _: &Engine<Cpu>) -> Self::Spans {
        (heads, spans.into())
    }

    fn norm(x: Matrix, weight: &Vector, epsilon: f32, dtype: DType) -> Matrix {
        with_operand!(dtype, rowwise::norm(x, weight, epsilon))
    }

    fn norm_backward(x: Matrix, weight: &Vector, epsilon: f32, dy: Matrix) -> Matrix {
        with_operand!(dy.dtype(), rowwise::norm_backward(x, weight, epsilon, dy))
    }

    fn project(
        x: Matrix,
        linear: &Linear<Cpu>,
        lora: Option<Lora<Cpu>>,
        residual: Option<Matrix>,
        dtype: DType,
    ) -> (Matrix, Option<LoraTrace<Cpu>>) {
        let forward = match (x.dtype(), dtype) {
            (DType::BF16, DType::BF16) => linear::forward::<bf16, InPlace<bf16>, bf16>,
            (DType::BF16, _) => linear::forward::<bf16, InPlace<bf16>, f32>,
            _ if linear.fixed_point => linear::forward::<f32, Rounded, f32>,
            _ => linear::forward::<f32, InPlace<f32>, f32>,
        };
        forward(x, linear, lora, residual)
    }

    fn project_backward(
        linear: &Linear<Cpu>,
        trace: LoraTrace<Cpu>,
        x: Matrix,
        dy: Matrix,
        want_dx: bool,
    ) -> (Option<Matrix>, [Matrix; 2]) {
        let backward = match x.dtype() {
            DType::BF16 => linear::backward::<bf16, InPlace<bf16>, Quantised>,
            _ if linear.fixed_point => linear::backward::<f32, Rounded, Rounded>,
            _ => linear::backward::<f32, InPlace<f32>, InPlace<f32>>,
        };
        backward(linear, trace, x, dy, want_dx)
    }

    fn norm_heads(qkv: Matrix, heads: Heads, weights: &Matrix, epsilon: f32, dy: Option<Matrix>) -> Matrix {
        with_operand!(qkv.dtype(), rowwise::norm_heads(qkv, heads, weights, epsilon, dy))
    }

    fn rotate(qkv: Matrix, heads: Heads, rotation: &Rotation<Cpu>) -> Matrix {
        with_operand!(qkv.dtype(), rowwise::rotate(qkv, heads, rotation))
    }

    fn store(cache: Matrix, first: usize, qkv: Matrix) -> Matrix {
        with_operand!(qkv.dtype(), rowwise::store(cache, first, qkv))
    }

    fn attend(qkv: Matrix, memory: Matrix, (heads, spans): &Self::Spans) -> Vec<Matrix> {
        vec![with_operand!(qkv.dtype(), attention::forward(qkv, memory, *heads, spans))]
    }

    fn attend_backward(qkv: Matrix, (heads, spans): &Self::Spans, _: Vec<Matrix>, dy: Matrix) -> Matrix {
        with_operand!(qkv.dtype(), attention::backward(qkv, *heads, spans, dy))
    }

    fn gate(gate_up: Matrix) -> Matrix {
        with_operand!(gate_up.dtype(), rowwise::gate(gate_up))
    }

    fn gate_backward(gate_up: Matrix, dy: Matrix) -> Matrix {
        with_operand!(gate_up.dtype(), rowwise::gate_backward(gate_up, dy))
    }

    fn nll(x: Matrix, head: &Matrix, targets: &[u32], want_slope: bool) -> (Matrix, Option<Matrix>) {
        with_operand!(x.dtype(), logits::nll(x, head, targets, want_slope))
    }

    fn contrast(rule: Contrast, with: Matrix, without: Matrix) -> Matrix {
        logits::contrast(rule, with, without)
    }

    fn likeliest(logits: Matrix) -> Vec<u32> {
        logits::likeliest(logits)
    }

    fn sample(logits: Matrix, temperature: f32, draws: &[f32]) -> Vec<u32> {
        logits::sample(logits, temperature, draws)
    }

    fn global_norm(matrices: &[Matrix]) -> f32 {
        adamw::global_norm(matrices)
    }

    fn adamw(trained: Vec<Trained<Cpu>>, gradients: Vec<Matrix>, step: AdamW) -> Vec<Trained<Cpu>> {
        adamw::step(trained, gradients, step)
    }
}
