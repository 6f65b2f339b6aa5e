//! What the last token takes from a span through attention, and what it loses without that.

use std::ops::Range;

use burn::tensor::{DType, Tensor, TensorData};
use itertools::Itertools;
use rayon::prelude::*;

use super::{Reading, sequence, windows};
use crate::data::cloze::Cloze;
use crate::kernels::{Heads, Kernels, Matrix};
use crate::model::decoder::Decoder;
use crate::model::replay::{Change, Edit, Recording, Sequence};

/// The layers over which attention is blocked.
const WINDOW: usize = 9;

fn sequences<'a>(clozes: &[&'a Cloze]) -> Vec<Sequence<'a>> {
    clozes.iter().map(|cloze| sequence(cloze, cloze.tokens.len() - 1)).collect()
}

/// For each token of the cloze's spans, the heads' values, each times the last token's attention to it.
fn weighted_values(cloze: &Cloze, qkv: &[&[f32]], heads: Heads) -> Vec<f32> {
    let part = |token: usize, first: usize| &qkv[token][first * heads.size..][..heads.size];
    let shared = |head: usize| heads.query + head / (heads.query / heads.key_value);
    let attention = |head: usize| {
        let score = |token| {
            part(qkv.len() - 1, head).iter().zip(part(token, shared(head))).map(|(q, k)| q * k).sum::<f32>()
                / (heads.size as f32).sqrt()
        };
        let scores = (0..qkv.len()).map(score).collect_vec();
        let largest = scores.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = scores.iter().map(|score| (score - largest).exp()).sum();
        scores.iter().map(|score| (score - largest).exp() / total).collect_vec()
    };
    let weights = &(0..heads.query).map(attention).collect_vec();
    let pairs = cloze.spans().flat_map(|(_, span)| span).cartesian_product(0..heads.query);
    pairs
        .flat_map(|(token, head)| {
            part(token, shared(head) + heads.key_value).iter().map(move |value| value * weights[head][token])
        })
        .collect()
}

/// `‖Σ_heads A[last, i]·v_i·W_O‖` at each layer, the largest over a span's tokens.
pub fn contributions<B: Kernels>(decoder: &Decoder<B>, clozes: &[&Cloze]) -> Vec<Reading> {
    let (heads, mut readings) = (decoder.config.heads, vec![Reading::default(); clozes.len()]);
    let see = |layer, qkv: Matrix<B>| {
        let (width, qkv) = (qkv.dims()[1], qkv.cast(DType::F32).into_data());
        let mut rows = qkv.as_slice().expect("cast to f32").chunks(width);
        let own =
            clozes.iter().map(|cloze| rows.by_ref().take(cloze.tokens.len()).collect_vec()).collect_vec();
        let values: Vec<f32> = clozes
            .par_iter()
            .zip(own)
            .flat_map_iter(|(cloze, qkv)| weighted_values(cloze, &qkv, heads))
            .collect();
        let shape = [values.len() / heads.query_width(), heads.query_width()];
        let added = decoder
            .through_output(layer, Tensor::from_data(TensorData::new(values, shape), &decoder.engine.device));
        let norms = added.square().sum_dim(1).sqrt().into_data();
        let mut norms = norms.iter::<f64>();
        for (cloze, reading) in clozes.iter().zip(&mut readings) {
            for (name, span) in cloze.spans() {
                reading
                    .curves
                    .entry(name.into())
                    .or_default()
                    .push(norms.by_ref().take(span.len()).fold(0.0, f64::max));
            }
        }
    };
    let probabilities = Recording::new(decoder, &sequences(clozes), None, see).probabilities();
    readings
        .into_iter()
        .zip(probabilities)
        .map(|(reading, probability)| Reading { probability, ..reading })
        .collect()
}

/// A span that ends the prompt cannot be kept from the last token.
fn blockable(cloze: &Cloze) -> impl Iterator<Item = (&'static str, Range<usize>)> {
    cloze.spans().filter(|(_, span)| span.end < cloze.tokens.len())
}

/// The relative change of the target's probability, with a span blocked around each layer.
pub fn knockouts<B: Kernels>(decoder: &Decoder<B>, clozes: &[&Cloze]) -> Vec<Reading> {
    let (layers, sequences) = (decoder.config.layers, sequences(clozes));
    let mut recording = Recording::new(decoder, &sequences, None, |_, _| ());
    let edits = clozes.iter().enumerate().flat_map(|(sequence, cloze)| {
        let blocks = blockable(cloze).cartesian_product(windows(layers, WINDOW));
        blocks.map(move |((_, span), layers)| Edit {
            sequence,
            token: cloze.tokens.len() - 1,
            layers,
            change: Change::Block(span),
        })
    });
    let mut blocked = recording.replay(&edits.collect_vec()).into_iter();
    let reading = |(cloze, probability): (&&Cloze, f64)| {
        let curve = |(name, _): (&str, _)| {
            (name.into(), blocked.by_ref().take(layers).map(|blocked| blocked / probability - 1.0).collect())
        };
        Reading { probability, curves: blockable(cloze).map(curve).collect() }
    };
    clozes.iter().zip(recording.probabilities()).map(reading).collect()
}
