//! The state of training: all that is needed to go on exactly as if it had not stopped.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::tensor::backend::Backend;
use serde::{Deserialize, Serialize};

use super::folder::FORMAT;
use crate::kernels::Matrix;
use crate::model::adapter::Adapter;
use crate::model::config::{Config, Site};
use crate::model::muting::Muting;
use crate::model::tensors::{self, Pending, Tensors};

pub struct Checkpoint<B: Backend> {
    /// The steps taken.
    pub step: usize,
    /// What the adapter was trained under.
    pub muting: Muting,
    pub adapter: Adapter<B>,
    /// AdamW's mean and variance for each of the adapter's matrices, in order. A finished run has none.
    pub moments: Vec<[Matrix<B>; 2]>,
    /// Of a checkpoint that is kept as the best so far.
    pub validation_nll: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    step: usize,
    muting: Muting,
    rank: usize,
    alpha: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    validation_nll: Option<f64>,
}

const HEADER: &str = "parammute";
const MOMENTS: [&str; 2] = ["mean", "variance"];

fn names(layer: usize, site: Site) -> [String; 2] {
    let site = ["qkv", "output", "gate_up", "down"][site as usize];
    ["a", "b"].map(|factor| format!("{layer}.{site}.{factor}"))
}

impl<B: Backend> Checkpoint<B> {
    pub fn start(adapter: Adapter<B>, muting: Muting) -> Self {
        let moments = adapter
            .updates
            .values()
            .flatten()
            .map(|matrix| [matrix.zeros_like(), matrix.zeros_like()])
            .collect();
        Self { step: 0, muting, adapter, moments, validation_nll: None }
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
            format: FORMAT,
            step: self.step,
            muting: self.muting.clone(),
            rank: self.adapter.rank,
            alpha: self.adapter.alpha,
            validation_nll: self.validation_nll,
        };
        tensors::write(path, pending, (HEADER, &serde_json::to_string(&header)?))
    }

    pub fn load(path: &Path, config: &Config, device: &B::Device) -> Result<Self> {
        let mut tensors = Tensors::open(path)?;
        let foreign = || format!("{} is not a ParamMute checkpoint", path.display());
        let header: serde_json::Value =
            serde_json::from_str(tensors.metadata.get(HEADER).with_context(foreign)?)
                .with_context(foreign)?;
        ensure!(
            header["format"].as_u64() <= Some(FORMAT.into()),
            "{} was written by a newer ParamMute; upgrade to open it",
            path.display()
        );
        let Header { step, muting, rank, alpha, validation_nll, .. } =
            Header::deserialize(header).with_context(foreign)?;
        muting.check(config).with_context(|| format!("{} is of another model", path.display()))?;
        let mut pair = |names: [String; 2], shapes: [[usize; 2]; 2]| {
            let is_there = tensors.contains(&names[0]);
            let mut take = |index: usize| tensors.take_f32(&names[index], shapes[index], device);
            is_there.then(|| anyhow::Ok([take(0)?, take(1)?])).transpose()
        };
        let (mut updates, mut moments) = (BTreeMap::new(), Vec::new());
        for (layer, site) in config.sites() {
            let (names, shapes) = (names(layer, site), Adapter::<B>::shapes(config, site, rank));
            updates.extend(pair(names.clone(), shapes)?.map(|pair| ((layer, site), pair)));
            for (name, shape) in names.iter().zip(shapes) {
                moments.extend(pair(MOMENTS.map(|moment| format!("{name}.{moment}")), [shape; 2])?);
            }
        }
        tensors.expect_no_more()?;
        let is_whole = updates.keys().copied().eq(Adapter::<B>::sites(config, &muting))
            || step == 0 && updates.is_empty();
        ensure!(
            is_whole && rank > 0 && [0, 2 * updates.len()].contains(&moments.len()),
            "{} lacks some of its tensors; put back a whole copy, or delete it to train afresh",
            path.display()
        );
        Ok(Self {
            step,
            muting,
            adapter: Adapter { rank, alpha, updates, gains: BTreeMap::new() },
            moments,
            validation_nll,
        })
    }
}
