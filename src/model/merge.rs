//! A tuned model as stock weights: each projection becomes `gain ⊙ (W + scale·B·A)`.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::Result;
use burn::tensor::{DType, Tensor};
use half::{bf16, f16};
use itertools::Itertools;
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::adapter::Adapter;
use super::files::{COMPANIONS, INDEX, ModelFiles, WEIGHTS};
use super::muting::Muting;
use super::tensors::{self, PYTORCH, Pending, Tensors};
use crate::kernels::{Kernels, Linear, Matrix, cpu::Cpu};
use crate::{files, progress};

/// `weight + scale·B·A` in f32.
pub fn updated(weight: Matrix<Cpu>, [a, b]: [Matrix<Cpu>; 2], scale: f32) -> Matrix<Cpu> {
    let a = Linear::of(a.transpose());
    Cpu::project(b * scale, &a, None, Some(weight.cast(DType::F32)), DType::F32).0
}

pub fn row_norms(matrix: Matrix<Cpu>) -> Tensor<Cpu, 1> {
    matrix.square().sum_dim(1).sqrt().flatten(0, 1)
}

/// How a projection differs from the base model's.
struct Change {
    factors: Option<[Matrix<Cpu>; 2]>,
    gain: f32,
}

/// The tuned model's weights, each computed when it is asked for.
pub struct Merged<'a> {
    pub base: &'a ModelFiles,
    pub weights: Tensors,
    changes: HashMap<String, Change>,
    scale: f32,
}

impl<'a> Merged<'a> {
    pub fn new(base: &'a ModelFiles, weights: Tensors, adapter: &Adapter<Cpu>, muting: &Muting) -> Self {
        let (config, mut changes) = (&base.config, HashMap::new());
        for (layer, site) in config.sites() {
            let mut factors = adapter.factors(config, layer, site).into_iter().flatten();
            let gain = muting.gain(layer, site);
            for projection in config.projections(layer, site) {
                changes
                    .insert(format!("{}.weight", projection.name), Change { factors: factors.next(), gain });
            }
        }
        changes.retain(|_, change| change.factors.is_some() || change.gain != 1.0);
        Self { base, weights, changes, scale: adapter.scale() }
    }

    /// A tensor in f32.
    pub fn exact(&self, name: &str) -> Result<Matrix<Cpu>> {
        let weight = self.weights.as_matrix(name)?.cast(DType::F32);
        let Some(Change { factors, gain }) = self.changes.get(name) else { return Ok(weight) };
        Ok(factors.clone().into_iter().fold(weight, |weight, pair| updated(weight, pair, self.scale)) * *gain)
    }

    /// Writes the model into the new `folder`, one tensor at a time, in the base model's shards.
    /// Gives the drift: the size of the rounding error as a share of the merged weights' size.
    pub fn write(&self, as_f32: bool, folder: &Path) -> Result<f64> {
        let task = progress::task("Merging", self.weights.stored.len(), "tensors");
        let squares = Cell::new([0.0; 2]);
        let shards = self.weights.stored.iter().into_group_map_by(|(_, stored)| &stored.file);
        let (mut index, mut total_size) = (BTreeMap::new(), 0);
        for (number, (_, shard)) in shards.iter().sorted_by_key(|(file, _)| *file).enumerate() {
            let file = if shards.len() == 1 {
                WEIGHTS.into()
            } else {
                format!("model-{:05}-of-{:05}.safetensors", number + 1, shards.len())
            };
            let mut pending = Vec::new();
            for &(name, stored) in shard {
                let dtype = if as_f32 { Dtype::F32 } else { stored.dtype };
                let is_changed = self.changes.contains_key(name) || dtype != stored.dtype;
                self.weights.as_matrix(name)?;
                let (task, squares) = (&task, &squares);
                let bytes = move || {
                    task.advance(1);
                    if !is_changed {
                        return stored.bytes.to_vec();
                    }
                    let exact = self.exact(name).expect("read just before").into_data();
                    let (bytes, [error, size]) = round(exact.as_slice().expect("it is f32"), dtype);
                    squares.update(|[errors, sizes]| [errors + error, sizes + size]);
                    bytes
                };
                let tensor = Pending { dtype, shape: stored.shape.clone(), bytes: Box::new(bytes) };
                total_size += safetensors::View::data_len(&tensor);
                index.insert(name, file.clone());
                pending.push((name.clone(), tensor));
            }
            tensors::write(&folder.join(file), pending, PYTORCH)?;
        }
        if shards.len() > 1 {
            files::write_json(
                &folder.join(INDEX),
                &json!({"metadata": {"total_size": total_size}, "weight_map": index}),
            )?;
        }
        write_companions(self.base, as_f32, folder)?;
        let [error, size] = squares.get();
        Ok(if size > 0.0 { (error / size).sqrt() } else { 0.0 })
    }
}

/// `values` rounded once, with the sums of the squares of the errors and of the values.
pub(super) fn round(values: &[f32], dtype: Dtype) -> (Vec<u8>, [f64; 2]) {
    fn to<T: bytemuck::Pod + Send + Into<f32>>(
        values: &[f32],
        round: impl Fn(f32) -> T + Sync,
    ) -> (Vec<u8>, [f64; 2]) {
        let mut bytes = vec![0; values.len() * size_of::<T>()];
        let chunks = bytes.par_chunks_mut(4096 * size_of::<T>()).zip(values.par_chunks(4096));
        let squares = chunks.map(|(bytes, values)| {
            let (mut error, mut size) = (0.0, 0.0);
            for (bytes, exact) in bytes.chunks_exact_mut(size_of::<T>()).zip(values.iter().copied()) {
                let rounded = round(exact);
                bytes.copy_from_slice(bytemuck::bytes_of(&rounded));
                (error, size) = (error + (rounded.into() - exact).powi(2), size + exact * exact);
            }
            [error, size].map(f64::from)
        });
        let squares = squares.reduce(|| [0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
        (bytes, squares)
    }
    match dtype {
        Dtype::BF16 => to(values, bf16::from_f32),
        Dtype::F16 => to(values, f16::from_f32),
        _ => to(values, |value| value),
    }
}

const SAMPLING: [&str; 6] = ["do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"];

fn write_companions(base: &ModelFiles, as_f32: bool, folder: &Path) -> Result<()> {
    for name in COMPANIONS.iter().filter(|name| base.location.folder.join(name).exists()) {
        files::write(&folder.join(name), std::fs::read(base.location.folder.join(name))?)?;
    }
    let mut config: serde_json::Map<String, Value> =
        files::read_json(&base.location.folder.join("config.json"))?;
    config.remove("_name_or_path");
    if base.config.forked_as.is_some() {
        config.remove("auto_map");
        config.extend([
            ("architectures".into(), json!([base.config.family.architecture()])),
            ("model_type".into(), "llama".into()),
        ]);
    }
    if let Some(template) = base.chat.exported_template() {
        files::write(&folder.join("chat_template.jinja"), template)?;
    }
    for (_, dtype) in
        config.iter_mut().filter(|(key, _)| as_f32 && ["dtype", "torch_dtype"].contains(&key.as_str()))
    {
        *dtype = "float32".into();
    }
    files::write_json(&folder.join("config.json"), &config)?;

    // Stock tools must stop at the closing token that training taught.
    let path = folder.join("generation_config.json");
    let mut generation: serde_json::Map<String, Value> =
        files::read_json_if_present(&path)?.unwrap_or_default();
    generation.insert("eos_token_id".into(), base.chat.stops.iter().copied().unique().collect());
    // And answer greedily, as the run was measured. A penalty on repeats would work against copying a context.
    generation.retain(|key, _| !SAMPLING.contains(&key.as_str()));
    files::write_json(&path, &generation)
}
