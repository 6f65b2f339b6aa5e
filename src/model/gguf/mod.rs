//! A merged model as one GGUF file, for llama.cpp and Ollama.

mod metadata;
pub mod modelfile;
mod vocabulary;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use ggus::{DEFAULT_ALIGNMENT, GGmlType, GGuf, GGufFileHeader, GGufWriter};
use half::f16;
use itertools::Itertools;
use rayon::prelude::*;
use safetensors::Dtype;

use super::config::{Config, Family};
use super::merge::{Merged, round};
use super::tensors::{self, PYTORCH, Pending, Tensors};
use crate::progress;
pub use metadata::check;

/// The weights that share a scale in q8_0.
const BLOCK: usize = 32;

/// One tensor of the file.
struct Entry<'a> {
    source: &'a str,
    name: String,
    shape: &'a [usize],
    kind: GGmlType,
    /// llama.cpp's Llama rotates neighbours, where transformers rotates the halves of a head.
    interleaves: Option<usize>,
}

fn entries<'a>(weights: &'a Tensors, config: &Config, is_quantised: bool) -> Vec<Entry<'a>> {
    const NAMES: [(&str, &str); 15] = [
        ("model.embed_tokens", "token_embd"),
        ("model.norm", "output_norm"),
        ("lm_head", "output"),
        ("model.layers", "blk"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.q_norm", "attn_q_norm"),
        ("self_attn.k_norm", "attn_k_norm"),
        ("mlp.gate_proj", "ffn_gate"),
        ("mlp.up_proj", "ffn_up"),
        ("mlp.down_proj", "ffn_down"),
    ];
    let is_llama = matches!(config.family, Family::Llama | Family::Mistral);
    let stored = weights.stored.iter().filter(|(name, _)| !name.ends_with("inv_freq"));
    let entries = stored.map(|(source, stored)| Entry {
        source,
        name: NAMES.iter().fold(source.clone(), |name, (theirs, own)| name.replace(theirs, own)),
        shape: &stored.shape,
        kind: match stored.shape[..] {
            [_, columns] if is_quantised && columns.is_multiple_of(BLOCK) => GGmlType::Q8_0,
            [_, _] => GGmlType::F16,
            _ => GGmlType::F32,
        },
        interleaves: (is_llama && ["q_proj", "k_proj"].iter().any(|name| source.contains(name)))
            .then_some(config.heads.size),
    });
    entries.collect()
}

impl Entry<'_> {
    /// The fastest-changing first.
    fn dimensions(&self) -> Vec<u64> {
        self.shape.iter().rev().map(|&size| size as u64).collect()
    }

    /// Each row, from where `source` says that it is within its head.
    fn reordered(&self, bytes: Vec<u8>, source: fn(usize, usize) -> usize) -> Vec<u8> {
        let Some(size) = self.interleaves else { return bytes };
        let rows = bytes.chunks(bytes.len() / self.shape[0]).collect_vec();
        (0..rows.len())
            .map(|row| rows[row - row % size + source(row % size, size / 2)])
            .collect_vec()
            .concat()
    }
}

/// Matrices are f16, or q8_0 if `is_quantised` and their rows are whole blocks.
pub fn write(merged: &Merged, is_quantised: bool, path: &Path) -> Result<()> {
    let (config, metadata) = (&merged.base.config, metadata::of(merged.base, is_quantised)?);
    let entries = entries(&merged.weights, config, is_quantised);
    let stretches = config.rope.is_scaled().then_some(&config.rope.stretches);
    let listed = entries.iter().map(|entry| (&*entry.name, entry.dimensions(), entry.kind));
    let listed = listed
        .chain(stretches.map(|values| ("rope_freqs.weight", vec![values.len() as u64], GGmlType::F32)))
        .collect_vec();

    let (mut header, mut offset) = (Vec::new(), 0);
    let mut writer = GGufWriter::new(&mut header);
    writer.write_header(GGufFileHeader::new(3, listed.len() as u64, metadata.len() as u64))?;
    for (key, value) in &metadata {
        writer.write_meta_kv(key, value.kind, &value.bytes)?;
    }
    for (name, dimensions, kind) in listed {
        writer.write_tensor_info(name, &dimensions, kind, offset as u64)?;
        offset += kind.size().elements_to_bytes(&dimensions).next_multiple_of(DEFAULT_ALIGNMENT);
    }
    drop(writer);

    let mut file = File::create(path)?;
    let mut put = |bytes: &[u8]| {
        file.write_all(bytes)?;
        file.write_all(&vec![0; bytes.len().next_multiple_of(DEFAULT_ALIGNMENT) - bytes.len()])
    };
    put(&header)?;
    let task = progress::task("Merging", entries.len(), "tensors");
    for entry in &entries {
        let exact = merged.exact(entry.source)?.into_data();
        let values = exact.as_slice().expect("it is f32");
        let bytes = match entry.kind {
            GGmlType::Q8_0 => values.par_chunks(BLOCK).map(quantised).collect::<Vec<_>>().into_flattened(),
            GGmlType::F16 => round(values, Dtype::F16).0,
            _ => round(values, Dtype::F32).0,
        };
        put(&entry.reordered(bytes, |row, half| row / 2 + row % 2 * half))?;
        task.advance(1);
    }
    Ok(stretches.into_iter().try_for_each(|values| put(bytemuck::cast_slice(values)))?)
}

fn quantised(block: &[f32]) -> [u8; 2 + BLOCK] {
    let scale = block.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
    let (mut bytes, inverse) = ([0; 2 + BLOCK], if scale > 0.0 { 1.0 / scale } else { 0.0 });
    bytes[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    bytes[2..].iter_mut().zip(block).for_each(|(byte, value)| *byte = (value * inverse).round() as i8 as u8);
    bytes
}

fn dequantised(block: &[u8]) -> [f16; BLOCK] {
    let scale = f16::from_le_bytes([block[0], block[1]]).to_f32();
    std::array::from_fn(|index| f16::from_f32(scale * f32::from(block[2 + index] as i8)))
}

/// The weights of a file that was written from `merged`, by way of the new safetensors file `copy`.
pub fn read_back(path: &Path, merged: &Merged, copy: &Path) -> Result<Tensors> {
    let map = tensors::map(path)?;
    let file = GGuf::new(&map).map_err(|error| anyhow!("{error}"))?;
    let mut pending = Vec::new();
    for entry in entries(&merged.weights, &merged.base.config, false) {
        let info =
            file.tensors.get(&*entry.name).with_context(|| format!("it lacks {}", entry.name))?.to_info();
        ensure!(info.shape() == entry.dimensions(), "{} has the wrong shape", entry.name);
        let (stored, kind) = (&file.data[info.offset()..][..info.nbytes()], info.ty());
        let (name, shape, dtype) = (
            entry.source.into(),
            entry.shape.into(),
            if kind == GGmlType::F32 { Dtype::F32 } else { Dtype::F16 },
        );
        let bytes = move || {
            let bytes = match kind {
                GGmlType::Q8_0 => bytemuck::cast_slice(
                    stored.par_chunks(2 + BLOCK).map(dequantised).collect::<Vec<_>>().as_flattened(),
                )
                .to_vec(),
                _ => stored.to_vec(),
            };
            entry.reordered(bytes, |row, half| row % half * 2 + row / half)
        };
        pending.push((name, Pending { dtype, shape, bytes: Box::new(bytes) }));
    }
    tensors::write(copy, pending, PYTORCH)?;
    Tensors::open(copy)
}
