//! The one decoder: its config and weights, LoRA, muting, likelihoods and generation.

pub mod adapter;
pub mod config;
pub mod decoder;
pub mod embedder;
pub mod files;
pub mod generate;
pub mod gguf;
pub mod location;
pub mod mask;
pub mod memory;
pub mod merge;
pub mod muting;
pub mod peft;
pub mod replay;
pub mod responses;
pub mod rope;
pub mod rule;
pub mod tensors;
mod weights;
