//! Rotary position embeddings.

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::{Tensor, TensorData, backend::Backend};
use itertools::Itertools;
use serde_json::Value;

use crate::kernels::{Heads, Rotation, portable::indices};

#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians a position, for each pair of a head. They are f32, as in transformers.
    frequencies: Vec<f32>,
    pub theta: f32,
    /// What scaling divides each frequency by.
    pub stretches: Vec<f32>,
}

impl Rope {
    /// transformers 5 keeps the settings in `rope_parameters`; 4 has `rope_theta` and `rope_scaling`.
    pub fn new(config: &Value, head_size: usize, is_partial: bool) -> Result<Self> {
        let places = [&config["rope_scaling"], &config["rope_parameters"], config];
        let setting = |name: &str| places.iter().map(|place| &place[name]).find(|value| !value.is_null());
        let number = |name: &str| setting(name).and_then(Value::as_f64).map(|value| value as f32);
        let required = |name: &str| number(name).with_context(|| format!("its RoPE scaling lacks `{name}`"));
        let share = setting("partial_rotary_factor").and_then(Value::as_f64).unwrap_or(if is_partial {
            0.5
        } else {
            1.0
        });
        let turned = (head_size as f64 * share) as usize;
        ensure!(
            share == 1.0 || is_partial && turned < head_size && turned.is_multiple_of(2),
            "this partial_rotary_factor is not supported"
        );

        let theta = number("rope_theta").unwrap_or(10_000.0);
        let plain = (0..turned / 2).map(|pair| 1.0 / theta.powf(2.0 * pair as f32 / turned as f32));
        let unscaled: Vec<f32> = plain.clone().collect();
        let mut frequencies: Vec<f32> =
            match setting("rope_type").or(setting("type")).and_then(Value::as_str).unwrap_or("default") {
                "default" => plain.collect(),
                "linear" => {
                    let factor = required("factor")?;
                    plain.map(|frequency| frequency / factor).collect()
                }
                "llama3" => {
                    let (factor, trained) =
                        (required("factor")?, required("original_max_position_embeddings")?);
                    let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
                    let scaled = |frequency: f32| {
                        let turns = trained * frequency / std::f32::consts::TAU;
                        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                        (1.0 - kept) * frequency / factor + kept * frequency
                    };
                    plain.map(scaled).collect()
                }
                other => bail!(
                    "the RoPE type \"{other}\" is not supported; \"default\", \"linear\" and \"llama3\" are"
                ),
            };
        let stretches = unscaled.iter().zip(&frequencies).map(|(plain, scaled)| plain / scaled).collect();
        frequencies.resize(head_size / 2, 0.0);
        Ok(Self { frequencies, theta, stretches })
    }

    /// The kernel pairs the two halves of a head. Where only its first part turns, this order of a
    /// token's Q, K and V puts the pairs there. It changes no product of a query with a key.
    pub fn order(&self, heads: Heads) -> Option<Vec<u32>> {
        let (pairs, half) = (self.stretches.len(), heads.size / 2);
        let head = || {
            (0..pairs).chain(2 * pairs..half + pairs).chain(pairs..2 * pairs).chain(half + pairs..heads.size)
        };
        let turned = (0..heads.query + heads.key_value)
            .flat_map(|index| head().map(move |column| index * heads.size + column));
        let values = (heads.query_width() + heads.key_width()..).take(heads.key_width());
        (pairs < half).then(|| turned.chain(values).map(|column| column as u32).collect())
    }

    pub fn is_scaled(&self) -> bool {
        self.stretches.iter().any(|&stretch| stretch != 1.0)
    }

    /// A batch's sequences have mostly the same positions, so each is worked out once.
    pub fn rotation<B: Backend>(&self, positions: &[u32], device: &B::Device) -> Rotation<B> {
        let distinct = positions.iter().sorted_unstable().dedup().collect_vec();
        let angles = distinct
            .iter()
            .flat_map(|&&position| self.frequencies.iter().map(move |each| position as f32 * each));
        let (sin, cos): (Vec<f32>, Vec<f32>) = angles.map(f32::sin_cos).unzip();
        let rows = positions.iter().map(|position| distinct.partition_point(|&each| each < position) as u32);
        let rows = indices(rows, device);
        let matrix = |values| {
            Tensor::from_data(TensorData::new(values, [distinct.len(), self.frequencies.len()]), device)
                .select(0, rows.clone())
        };
        Rotation { cos: matrix(cos), sin: matrix(sin) }
    }
}
