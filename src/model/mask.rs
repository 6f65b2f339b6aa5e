//! Single parameters to mute: one bit for each weight of some projections.

use std::path::Path;

use anyhow::{Result, ensure};
use burn::tensor::DType;
use safetensors::Dtype;

use super::tensors::{self, PYTORCH, Pending, Tensors};

#[derive(Clone)]
pub struct Mask(Tensors);

impl Mask {
    pub fn open(path: &Path) -> Result<Self> {
        Tensors::open(path).map(Self)
    }

    /// Eight weights to a byte, the first in its lowest bit.
    pub fn pack(is_muted: &[bool]) -> Vec<u8> {
        is_muted
            .chunks(8)
            .map(|bits| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit)))
            .collect()
    }

    pub fn write(path: &Path, packed: &[(String, Vec<u8>)]) -> Result<()> {
        let pending = packed.iter().map(|(name, bits)| {
            (
                name.clone(),
                Pending { dtype: Dtype::U8, shape: vec![bits.len()], bytes: Box::new(|| bits.clone()) },
            )
        });
        tensors::write(path, pending.collect(), PYTORCH)
    }

    /// Multiplies its weights by λ, in the type that they are stored in.
    pub fn apply(&self, weights: &mut Tensors, lambda: f32) -> Result<()> {
        for (name, bits) in &self.0.stored {
            let weight = weights.as_matrix(name)?;
            let (dtype, mut data) = (weight.dtype(), weight.cast(DType::F32).into_data());
            let values = data.as_mut_slice::<f32>().expect("cast to f32");
            ensure!(
                bits.bytes.len() == values.len().div_ceil(8),
                "{} does not fit {name}",
                bits.file.display()
            );
            for (index, value) in values.iter_mut().enumerate() {
                *value *= if bits.bytes[index / 8] >> (index % 8) & 1 == 1 { lambda } else { 1.0 };
            }
            weights.stored.get_mut(name).expect("just read").bytes =
                data.convert_dtype(dtype).as_bytes().to_vec().into();
        }
        Ok(())
    }
}
