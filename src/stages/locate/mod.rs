//! Which layers' FFNs are more active on unfaithful responses?

pub mod choose;
mod label;
pub mod saliency;

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::tensor::{DType, Tensor};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::choose::{Choice, choose};
use self::label::label;
use super::job::Job;
use super::workshop::Respondent;
use crate::data::example::Exchange;
use crate::data::statistics::{RESAMPLES, interval, mean, pearson, random, resample};
use crate::kernels::{Kernels, Matrix};
use crate::model::decoder::{Decoder, Point};
use crate::model::muting::Muting;
use crate::model::responses::{Reader, Reading, Responses};
use crate::run::recipe::Ratio;
use crate::{progress, team};

pub const FEWEST_OF_A_LABEL: usize = 10;

/// What `layers.json` holds.
#[derive(Serialize, Deserialize)]
pub struct Located {
    #[serde(flatten)]
    pub choice: Choice,
    /// Absent where a run was given its layers.
    #[serde(flatten)]
    pub evidence: Option<Evidence>,
}

/// Each list has one entry for each layer.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub gap: Vec<f64>,
    pub gap_interval: Vec<Option<[f64; 2]>>,
    /// The share of the bootstrap's resamples that choose the layer.
    pub chosen_share: Vec<f64>,
    /// Of the share of active units with unfaithfulness.
    pub pearson_r: Vec<Option<f64>>,
    pub p_value: Vec<Option<f64>>,
    pub faithful_rows: usize,
    pub unfaithful_rows: usize,
    /// The causal check: the NLL of the unfaithful responses.
    pub unfaithful_nll: f64,
    pub unfaithful_nll_muted: f64,
    /// Of the pass that measures the gaps.
    pub seconds: f64,
}

pub fn locate<B: Kernels>(job: &Job, base: &Respondent<B>) -> Result<Located> {
    let labels = label(job, base)?.into_iter().sorted_by_key(|(_, label)| label.is_faithful).collect_vec();
    let split = labels.partition_point(|(_, label)| !label.is_faithful);
    ensure!(
        split.min(labels.len() - split) >= FEWEST_OF_A_LABEL,
        "locating needs at least {FEWEST_OF_A_LABEL} rows of each label, but {} are faithful and {split} unfaithful; \
         give more rows (`data.limit`, `locate.rows`), try the other `locate.labels`, or pin `mute.layers`",
        labels.len() - split
    );
    let responses: Vec<_> =
        labels.iter().map(|(_, label)| job.base.chat.answer(&label.response)).try_collect()?;
    let exchanges = labels
        .iter()
        .zip(&responses)
        .map(|((example, _), response)| Exchange { response, ..job.examples[*example].open() });
    let exchanges = exchanges.collect_vec();

    let ratio = job.recipe.locate.ratio;
    let (ratios, seconds) = base.remember("ratios", (&exchanges, ratio), |decoder| {
        let started = Instant::now();
        Ok((activation_ratios(decoder, &exchanges, ratio)?, started.elapsed().as_secs_f64()))
    })?;
    let (unfaithful, faithful) = ratios.split_at(split);
    let gap = gaps(&unfaithful.iter().collect_vec(), &faithful.iter().collect_vec());
    let choice = choose(job, base, &gap)?;

    let mut random = random(job.recipe.seed, "gap resamples");
    let resampled = (0..RESAMPLES)
        .map(|_| gaps(&resample(unfaithful, &mut random), &resample(faithful, &mut random)))
        .collect_vec();
    let times_chosen = resampled.iter().flat_map(|gap| choice.again(gap)).counts();
    let is_unfaithful = (0..ratios.len()).map(|row| f64::from(row < split)).collect_vec();
    let layers = 0..gap.len();
    let correlations = layers
        .clone()
        .map(|layer| pearson(&ratios.iter().map(|row| row[layer]).collect_vec(), &is_unfaithful));
    let (pearson_r, p_value) = correlations.map(Option::unzip).unzip();
    let tried = Muting::of_ffns(choice.muting.layers.clone(), choice.muting.lambda);
    let [unfaithful_nll, unfaithful_nll_muted] =
        base.remember("causal", (&exchanges[..split], &tried), |decoder| {
            Ok(causal_check(decoder, &exchanges[..split], &tried))
        })?;
    let evidence = Evidence {
        gap_interval: layers.clone().map(|layer| interval(resampled.iter().map(|gap| gap[layer]))).collect(),
        chosen_share: layers
            .map(|layer| *times_chosen.get(&layer).unwrap_or(&0) as f64 / RESAMPLES as f64)
            .collect(),
        gap,
        pearson_r,
        p_value,
        faithful_rows: faithful.len(),
        unfaithful_rows: unfaithful.len(),
        unfaithful_nll,
        unfaithful_nll_muted,
        seconds,
    };
    Ok(Located { choice, evidence: Some(evidence) })
}

/// For each response and each layer, the share of the FFN's units that are active.
fn activation_ratios<B: Kernels>(
    decoder: &Decoder<B>,
    exchanges: &[Exchange],
    ratio: Ratio,
) -> Result<Vec<Vec<f64>>> {
    let task = progress::task("Measuring gaps", exchanges.len(), "rows");
    let active = |units: Matrix<B>| units.greater_elem(0.0).float().mean_dim(1);
    let (mut ratios, mut own) = (vec![Vec::new(); exchanges.len()], Vec::new());
    for (group, responses) in Responses::batches(decoder, exchanges, Reading::At) {
        let mut columns = Vec::new();
        let mut watch = |_, point: Point<B>| {
            let Point::Gate(gate_up) = point else { return };
            let gate = responses.batch.outputs_of(gate_up).narrow(1, 0, decoder.config.ffn).cast(DType::F32);
            columns.push(match ratio {
                // The activation keeps the sign of its input.
                Ratio::PerToken => responses.average(active(gate)),
                Ratio::Summed => active(responses.average(decoder.activation(gate))),
            });
        };
        let mut pass = decoder.pass(&responses.batch);
        pass.hook = Some(&mut watch);
        decoder.forward(&mut pass);
        let table = Tensor::cat(columns, 1).into_data().iter::<f64>().collect_vec();
        group
            .iter()
            .zip(table.chunks(decoder.config.layers))
            .for_each(|(&index, row)| ratios[index] = row.to_vec());
        task.advance(group.len() as u64);
        own.extend(group);
    }
    team::pool(&mut ratios, &own, &*task)?;
    Ok(ratios)
}

fn gaps(unfaithful: &[&Vec<f64>], faithful: &[&Vec<f64>]) -> Vec<f64> {
    let of = |rows: &[&Vec<f64>], layer: usize| mean(rows.iter().map(|row| row[layer])).unwrap_or(f64::NAN);
    (0..faithful[0].len()).map(|layer| of(unfaithful, layer) - of(faithful, layer)).collect()
}

/// The mean NLL of these responses without and with the muting.
fn causal_check<B: Kernels>(decoder: &Decoder<B>, exchanges: &[Exchange], muting: &Muting) -> [f64; 2] {
    let task = progress::task("Causal check", exchanges.len(), "rows");
    let (first, mut sums) = (muting.layers.iter().copied().min().unwrap_or(0), [0.0; 2]);
    for (group, responses) in Responses::batches(decoder, exchanges, Reading::Before) {
        let reader = Reader::new(decoder, responses, first);
        let total = |decoder: &Decoder<B>| reader.nll(decoder).iter().sum::<f64>();
        sums = [sums[0] + total(decoder), sums[1] + total(&decoder.muted(muting))];
        task.advance(group.len() as u64);
    }
    sums.map(|sum| team::total(sum) / exchanges.len() as f64)
}
