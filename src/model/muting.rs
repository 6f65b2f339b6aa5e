//! Which FFNs are muted, and how far.

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::config::{Config, Site};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Muting {
    pub layers: Vec<usize>,
    /// Multiplies the output of those layers' FFNs.
    pub lambda: f64,
}

impl Muting {
    /// What a linear's output is multiplied by.
    pub fn gain(&self, layer: usize, site: Site) -> f32 {
        if site == Site::Down && self.layers.contains(&layer) { self.lambda as f32 } else { 1.0 }
    }

    /// Whether a layer's FFN needs no weights, no adapter and no arithmetic.
    pub fn silences(&self, layer: usize) -> bool {
        self.gain(layer, Site::Down) == 0.0
    }

    pub fn changes_nothing(&self) -> bool {
        self.layers.is_empty() || self.lambda == 1.0
    }

    pub fn check(&self, config: &Config) -> Result<()> {
        ensure!(self.lambda.is_finite() && self.lambda >= 0.0, "λ must be 0 or more, not {}", self.lambda);
        let last = self.layers.iter().max().unwrap_or(&0);
        ensure!(
            *last < config.layers,
            "cannot mute layer {last}: this model's layers are 0 to {}",
            config.layers - 1
        );
        Ok(())
    }
}

impl std::fmt::Display for Muting {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.layers.len() {
            0 => write!(f, "nothing"),
            1 => write!(f, "layer {} at λ = {}", self.layers[0], self.lambda),
            _ => write!(f, "layers {} at λ = {}", self.layers.iter().format(", "), self.lambda),
        }
    }
}
