//! Causal tracing: how much of the target's probability one restored state brings back to a corrupted run.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use burn::tensor::{DType, Tensor, TensorData};
use itertools::{Itertools, iproduct};
use rand::RngExt;
use rand_distr::StandardNormal;

use super::cases::Cases;
use super::{Reading, sequence, windows};
use crate::data::cloze::Cloze;
use crate::data::statistics::{mean, random};
use crate::kernels::Kernels;
use crate::model::decoder::Decoder;
use crate::model::files::ModelFiles;
use crate::model::muting::Part;
use crate::model::replay::{Change, Edit, Recording};
use crate::model::tensors::{self, PYTORCH, Pending};

pub const GROUPS: [&str; 6] =
    ["first_subject", "middle_subject", "last_subject", "first_subsequent", "further", "last"];
/// The layers over which the output of the MLP or of attention is restored.
const WINDOW: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum State {
    Mlp,
    Attention,
    Hidden,
}

impl State {
    pub fn name(self) -> &'static str {
        ["mlp", "attention", "hidden"][self as usize]
    }
}

#[derive(Default)]
pub struct Tracing {
    pub states: Vec<State>,
    pub samples: usize,
    pub seed: u64,
    /// The noise's standard deviation.
    pub level: f32,
}

/// Three standard deviations of the token embeddings.
pub fn noise_level(base: &ModelFiles) -> Result<f32> {
    let table = base.weights()?.as_matrix("model.embed_tokens.weight")?;
    let [sum, squares] = table.clone().split(4096, 0).into_iter().fold([0.0; 2], |[sum, squares], rows| {
        let total = |rows: Tensor<_, 2>| rows.sum_dim(1).into_data().iter::<f64>().sum::<f64>();
        [sum + total(rows.clone().cast(DType::F32)), squares + total(rows.cast(DType::F32).square())]
    });
    let count = table.shape().num_elements() as f64;
    Ok(3.0 * (squares / count - (sum / count).powi(2)).sqrt() as f32)
}

/// The tokens of each of [`GROUPS`]. Short prompts lack some, and others then overlap.
fn groups(Cloze { subject, tokens, .. }: &Cloze) -> [Range<usize>; 6] {
    let (Range { start, end }, last) = (subject.clone(), tokens.len() - 1);
    [
        start..start + 1,
        start + 1..end - 1,
        end - 1..end,
        end..tokens.len().min(end + 1),
        end + 1..last,
        last..last + 1,
    ]
}

impl Tracing {
    /// `[samples, tokens, hidden]`: Gaussian on the subject and on any context, and zero elsewhere.
    fn noise(&self, cloze: &Cloze, hidden: usize) -> Vec<f32> {
        let mut random = random(self.seed, &format!("noise {}", cloze.text));
        let is_corrupted = |token| cloze.subject.contains(&token) || cloze.context.contains(&token);
        let places = iproduct!(0..self.samples, 0..cloze.tokens.len(), 0..hidden);
        places
            .map(
                |(_, token, _)| {
                    if is_corrupted(token) {
                        self.level * random.sample::<f32, _>(StandardNormal)
                    } else {
                        0.0
                    }
                },
            )
            .collect()
    }

    /// Each tensor is named by its setting and the number of its fact, from 0.
    pub fn write_noise(&self, cases: &Cases, hidden: usize, path: &Path) -> Result<()> {
        let all = cases.settings.iter().flat_map(|(setting, clozes)| {
            clozes
                .iter()
                .enumerate()
                .filter_map(move |(fact, cloze)| Some((format!("{setting}.{fact}"), cloze.as_ref()?)))
        });
        let pending = all.map(|(name, cloze)| {
            let bytes = Box::new(move || bytemuck::cast_slice(&self.noise(cloze, hidden)).to_vec());
            (
                name,
                Pending {
                    dtype: safetensors::Dtype::F32,
                    shape: vec![self.samples, cloze.tokens.len(), hidden],
                    bytes,
                },
            )
        });
        tensors::write(path, pending.collect(), PYTORCH)
    }

    /// Its measures are named `STATE.GROUP`.
    pub(super) fn trace<B: Kernels>(&self, decoder: &Decoder<B>, cloze: &Cloze) -> Reading {
        let (layers, hidden, tokens) =
            (decoder.config.layers, decoder.config.hidden, cloze.subject.start..cloze.tokens.len());
        // The first run is the clean one.
        let runs = vec![sequence(cloze, tokens.start); 1 + self.samples];
        let noise = [vec![0.0; tokens.end * hidden], self.noise(cloze, hidden)].concat();
        let noise = Tensor::from_data(
            TensorData::new(noise, [runs.len() * tokens.end, hidden]),
            &decoder.engine.device,
        );
        let mut recording = Recording::new(decoder, &runs, Some(noise), |_, _| ());
        let unrestored = recording.probabilities();
        let corrupted = mean(unrestored[1..].iter().copied()).expect("there are samples");

        let mut reading = Reading { probability: unrestored[0], ..Reading::default() };
        for &state in &self.states {
            let (part, width) =
                [(Part::Ffn, WINDOW), (Part::Attention, WINDOW), (Part::Block, 1)][state as usize];
            let edits = iproduct!(tokens.clone(), windows(layers, width), 1..runs.len());
            let edits = edits.map(|(token, layers, sequence)| Edit {
                sequence,
                token,
                layers,
                change: Change::Restore(part),
            });
            let restored = recording.replay(&edits.collect_vec());
            let effect = |token: usize, layer| {
                restored[((token - tokens.start) * layers + layer) * self.samples..][..self.samples]
                    .iter()
                    .map(|restored| restored - corrupted)
            };
            for (name, group) in GROUPS.into_iter().zip(groups(cloze)) {
                let curve: Option<Vec<f64>> = (0..layers)
                    .map(|layer: usize| mean(group.clone().flat_map(|token| effect(token, layer))))
                    .collect();
                reading.curves.extend(curve.map(|curve| (format!("{}.{name}", state.name()), curve)));
            }
        }
        reading
    }
}
