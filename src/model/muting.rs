//! Which layers are muted, in which part, and how far.

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::config::{Config, Site};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Muting {
    pub layers: Vec<usize>,
    /// Multiplies that part.
    pub lambda: f64,
    #[serde(default, skip_serializing_if = "Part::is_ffn")]
    pub part: Part,
}

/// The paper mutes FFNs. The others are its ablations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    #[default]
    Ffn,
    Attention,
    /// Both of those.
    Block,
    /// Those of a [`Mask`](super::mask::Mask).
    Parameters,
}

impl Part {
    fn is_ffn(&self) -> bool {
        *self == Self::Ffn
    }

    /// The linears whose output it is.
    pub fn sites(self) -> &'static [Site] {
        match self {
            Self::Ffn => &[Site::Down],
            Self::Attention => &[Site::Output],
            Self::Block => &[Site::Output, Site::Down],
            Self::Parameters => &[],
        }
    }
}

impl Muting {
    pub fn of_ffns(layers: Vec<usize>, lambda: f64) -> Self {
        Self { layers, lambda, part: Part::Ffn }
    }

    /// What a linear's output is multiplied by.
    pub fn gain(&self, layer: usize, site: Site) -> f32 {
        if self.part.sites().contains(&site) && self.layers.contains(&layer) {
            self.lambda as f32
        } else {
            1.0
        }
    }

    pub fn fits_an_adapter(&self) -> bool {
        self.part != Part::Parameters || self.changes_nothing()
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
        let part = match self.part {
            Part::Ffn => "",
            Part::Attention => "the attention of ",
            Part::Block => "the whole of ",
            Part::Parameters => "salient parameters of ",
        };
        match self.layers.len() {
            0 => write!(f, "nothing"),
            1 => write!(f, "{part}layer {} at λ = {}", self.layers[0], self.lambda),
            _ => write!(f, "{part}layers {} at λ = {}", self.layers.iter().format(", "), self.lambda),
        }
    }
}
