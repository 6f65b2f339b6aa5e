//! The state of training: all that is needed to go on exactly as if it had not stopped.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use burn::tensor::backend::Backend;
use serde::{Deserialize, Serialize};

use crate::kernels::Matrix;
use crate::model::adapter::Adapter;
use crate::model::config::{Config, Site};
use crate::model::tensors::{self, Pending, Tensors};

pub struct Checkpoint<B: Backend> {
    /// The steps taken.
    pub step: usize,
    pub adapter: Adapter<B>,
    /// AdamW's mean and variance for each of the adapter's matrices, in order. A finished run has none.
    pub moments: Vec<[Matrix<B>; 2]>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    step: usize,
    rank: usize,
    alpha: f64,
}

const HEADER: &str = "parammute";
const MOMENTS: [&str; 2] = ["mean", "variance"];

fn names(layer: usize, site: Site) -> [String; 2] {
    let site = ["qkv", "output", "gate_up", "down"][site as usize];
    ["a", "b"].map(|factor| format!("{layer}.{site}.{factor}"))
}

impl<B: Backend> Checkpoint<B> {
    pub fn start(adapter: Adapter<B>) -> Self {
        let moments = adapter
            .updates
            .values()
            .flatten()
            .map(|matrix| [matrix.zeros_like(), matrix.zeros_like()])
            .collect();
        Self { step: 0, adapter, moments }
    }

    pub fn is_finished(&self) -> bool {
        self.moments.is_empty()
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let matrices = self
            .adapter
            .updates
            .iter()
            .flat_map(|(&(layer, site), pair)| names(layer, site).into_iter().zip(pair));
        let moments = (matrices.clone().zip(&self.moments)).flat_map(|((name, _), pair)| {
            MOMENTS.map(|moment| format!("{name}.{moment}")).into_iter().zip(pair)
        });
        let pending =
            matrices.chain(moments).map(|(name, matrix)| (name, Pending::f32(matrix.clone()))).collect();
        let header = Header {
            format: super::folder::FORMAT,
            step: self.step,
            rank: self.adapter.rank,
            alpha: self.adapter.alpha,
        };
        tensors::write(path, pending, (HEADER, &serde_json::to_string(&header)?))
    }

    pub fn load(path: &Path, config: &Config, device: &B::Device) -> Result<Self> {
        let mut tensors = Tensors::open(path)?;
        let header = tensors.metadata.get(HEADER).and_then(|header| serde_json::from_str(header).ok());
        let Header { step, rank, alpha, .. } =
            header.with_context(|| format!("{} is not a ParamMute checkpoint", path.display()))?;
        let (mut updates, mut moments) = (BTreeMap::new(), Vec::new());
        for (layer, site) in config.sites() {
            let (names, shapes) = (names(layer, site), Adapter::<B>::shapes(config, site, rank));
            if !tensors.contains(&names[0]) {
                continue;
            }
            let mut pair = |names: [String; 2], shapes: [[usize; 2]; 2]| {
                anyhow::Ok([
                    tensors.take(&names[0], shapes[0], device)?,
                    tensors.take(&names[1], shapes[1], device)?,
                ])
            };
            updates.insert((layer, site), pair(names.clone(), shapes)?);
            for (name, shape) in names.iter().zip(shapes) {
                let names = MOMENTS.map(|moment| format!("{name}.{moment}"));
                if tensors.contains(&names[0]) {
                    moments.push([
                        tensors.take(&names[0], shape, device)?,
                        tensors.take(&names[1], shape, device)?,
                    ]);
                }
            }
        }
        tensors.expect_no_more()?;
        Ok(Self { step, adapter: Adapter { rank, alpha, updates, gains: BTreeMap::new() }, moments })
    }
}
