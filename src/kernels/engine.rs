//! A device that is ready to compute, and the sizes of work that suit it.

use burn::tensor::{DType, backend::Backend};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// What matrix products take. Sums, norms, softmax and the residual stream are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// 16-bit products where the hardware has fast ones, otherwise f32
    Bf16,
    /// The exact mode
    F32,
}

#[derive(Clone, Debug)]
pub struct Engine<B: Backend> {
    pub device: B::Device,
    pub name: String,
    /// As it was asked for.
    pub precision: Precision,
    /// The type that activations pass between kernels in.
    pub operand: DType,
    /// Whether linears round their f32 operands to 16-bit integers.
    pub fixed_point: bool,
    pub memory: ByteSize,
    /// How many tokens make a pass through a model efficient. More only take memory.
    pub pass_tokens: usize,
    /// A narrow model takes more tokens, to have this many values in its residual stream.
    pub pass_values: usize,
    /// The size of the KV cache.
    pub cache: ByteSize,
    /// Whether weights are read where they lie in their files, or copied in the operand type.
    pub maps_weights: bool,
}

impl<B: Backend> Engine<B> {
    /// The tokens of a pass through a model of this width.
    pub fn pass_length(&self, width: usize) -> usize {
        self.pass_tokens.max(self.pass_values / width)
    }

    /// This engine as if its device had no more than `memory`.
    pub fn within(self, memory: ByteSize) -> Self {
        Self {
            memory: self.memory.min(memory),
            cache: self.cache.min(ByteSize(memory.0 / 8)),
            pass_values: self.pass_values.min(memory.0 as usize / 1024),
            ..self
        }
    }
}
