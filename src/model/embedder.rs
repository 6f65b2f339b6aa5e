//! Sentence embeddings from a small BERT encoder with mean pooling, such as all-MiniLM-L6-v2. On the CPU.

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::activation::{gelu, softmax};
use burn::tensor::{DType, Tensor};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::{Tokenizer, TruncationParams};

use super::files::WEIGHTS;
use super::location::Location;
use super::tensors::Tensors;
use crate::data::tokenizer;
use crate::files;
use crate::kernels::{Kernels, Linear, Matrix, cpu::Cpu, portable::indices};

pub const USUAL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const POOLING: &str = "1_Pooling/config.json";

#[derive(Deserialize)]
struct Shape {
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    layer_norm_eps: f32,
}

pub struct Embedder {
    shape: Shape,
    tokenizer: Tokenizer,
    weights: Tensors,
}

impl Embedder {
    pub fn open(location: &Location) -> Result<Self> {
        let folder = location.fetch(&["config.json", "tokenizer.json", POOLING, WEIGHTS])?;
        let config: Value = files::read_json(&folder.join("config.json"))?;
        let pooling = files::read_json_if_present::<Value>(&folder.join(POOLING))?;
        ensure!(
            config["model_type"] == "bert"
                && config["hidden_act"] == "gelu"
                && pooling.is_none_or(|modes| modes["pooling_mode_mean_tokens"] == true),
            "{} is not a BERT encoder with mean pooling; give one like {USUAL}",
            location.name
        );
        let shape = Shape::deserialize(&config)
            .with_context(|| format!("cannot use the config.json of {}", location.name))?;
        let mut tokenizer = tokenizer::load(folder, &Value::Null, &config)?;
        let truncation = TruncationParams { max_length: shape.max_position_embeddings, ..Default::default() };
        tokenizer.with_truncation(Some(truncation)).map_err(|error| anyhow!(error))?;
        Ok(Self { shape, tokenizer, weights: Tensors::open(&folder.join(WEIGHTS))? })
    }

    /// Vectors of length one.
    pub fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        texts.par_iter().map(|text| self.embed_one(text)).collect()
    }

    fn tensor(&self, module: &str, name: &str) -> Result<Matrix<Cpu>> {
        Ok(self.weights.as_matrix(&format!("{module}.{name}"))?.cast(DType::F32))
    }

    fn linear(&self, x: Matrix<Cpu>, module: &str) -> Result<Matrix<Cpu>> {
        let linear = Linear {
            bias: Some(self.tensor(module, "bias")?.flatten(0, 1)),
            ..Linear::of(self.tensor(module, "weight")?)
        };
        Ok(Cpu::project(x, &linear, None, None, DType::F32).0)
    }

    fn norm(&self, x: Matrix<Cpu>, module: &str) -> Result<Matrix<Cpu>> {
        let (weight, bias) =
            (self.tensor(module, "LayerNorm.weight")?.flatten(0, 1), self.tensor(module, "LayerNorm.bias")?);
        Ok(Cpu::norm(x.clone() - x.mean_dim(1), &weight, self.shape.layer_norm_eps, DType::F32) + bias)
    }

    fn embed_one(&self, text: &str) -> Result<Vec<f32>> {
        let ids = self.tokenizer.encode_fast(text, true).map_err(|error| anyhow!(error))?.get_ids().to_vec();
        let table = |kind: &str| self.tensor("embeddings", &format!("{kind}_embeddings.weight"));
        let words = table("word")?.select(0, indices(ids.iter().copied(), &Default::default()));
        let mut x = self.norm(
            words + table("position")?.narrow(0, 0, ids.len()) + table("token_type")?.narrow(0, 0, 1),
            "embeddings",
        )?;
        let ([tokens, width], heads) = (x.dims(), self.shape.num_attention_heads);
        for layer in 0..self.shape.num_hidden_layers {
            let module = |name: &str| format!("encoder.layer.{layer}.{name}");
            let by_head = |name: &str| -> Result<Tensor<Cpu, 3>> {
                Ok(self
                    .linear(x.clone(), &module(&format!("attention.self.{name}")))?
                    .reshape([tokens, heads, width / heads])
                    .swap_dims(0, 1))
            };
            let scores =
                by_head("query")?.matmul(by_head("key")?.transpose()) / ((width / heads) as f32).sqrt();
            let attended =
                softmax(scores, 2).matmul(by_head("value")?).swap_dims(0, 1).reshape([tokens, width]);
            x = self.norm(
                self.linear(attended, &module("attention.output.dense"))? + x,
                &module("attention.output"),
            )?;
            let inner = gelu(self.linear(x.clone(), &module("intermediate.dense"))?);
            x = self.norm(self.linear(inner, &module("output.dense"))? + x, &module("output"))?;
        }
        let mean = x.mean_dim(0);
        Ok((mean.clone() / mean.square().sum_dim(1).sqrt()).into_data().iter().collect())
    }
}
