//! Given responses, read by the decoder in one packed batch.

use burn::tensor::{DType, Tensor, TensorData};
use itertools::Itertools;

use super::decoder::Decoder;
use crate::data::example::Exchange;
use crate::data::forest::{Batch, Forest, groups};
use crate::kernels::autodiff::{Var, constant, take_rows};
use crate::kernels::{Kernels, Linear, Matrix, portable::indices};
use crate::{progress, team};

/// Which states stand for a response's tokens.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// Those that predict them. The closing token is then no input at all.
    Before,
    /// Their own.
    At,
}

pub struct Responses<B: Kernels> {
    pub batch: Batch,
    /// The responses' tokens, one response after another.
    tokens: Vec<u32>,
    /// For each of `tokens`, its place among the batch's outputs.
    places: Vec<u32>,
    /// `[responses, tokens]`: multiplying by it averages over each response.
    averager: Matrix<B>,
    /// For each of `tokens`, zeros or the [`slopes`](Self::slopes) of a model to stay close to.
    pub teacher: Option<Matrix<B>>,
}

impl<B: Kernels> Responses<B> {
    pub fn new(exchanges: &[Exchange], reading: Reading, device: &B::Device) -> Self {
        let unread = usize::from(reading == Reading::Before);
        let sequences = exchanges
            .iter()
            .map(|each| [each.prompt, &each.response[..each.response.len() - unread]].concat());
        let forest = Forest::new(&sequences.collect_vec());
        let slots =
            forest.paths.iter().zip(exchanges).flat_map(|(path, each)| &path[each.prompt.len() - unread..]);
        let outputs = slots.clone().copied().sorted().dedup().collect_vec();
        let places = slots.map(|slot| outputs.partition_point(|output| output < slot) as u32).collect_vec();

        let owners =
            exchanges.iter().enumerate().flat_map(|(index, each)| each.response.iter().map(move |_| index));
        let mut averager = vec![0.0; exchanges.len() * places.len()];
        for (token, owner) in owners.enumerate() {
            averager[owner * places.len() + token] = 1.0 / exchanges[owner].response.len() as f32;
        }
        Self {
            batch: forest.batch(0..forest.slots(), &outputs),
            tokens: exchanges.iter().flat_map(|each| each.response).copied().collect(),
            averager: Tensor::from_data(TensorData::new(averager, [exchanges.len(), places.len()]), device),
            places,
            teacher: None,
        }
    }

    /// This process's share of `exchanges`, in batches of a size that suits the decoder,
    /// each with the places of its own.
    pub fn batches(
        decoder: &Decoder<B>,
        exchanges: &[Exchange],
        reading: Reading,
    ) -> impl Iterator<Item = (Vec<usize>, Self)> {
        let prompts = exchanges.iter().map(|each| each.prompt).collect_vec();
        let budget = decoder.pass_tokens();
        groups(&prompts, |index| exchanges[index].response.len(), budget).into_iter().map(move |group| {
            let responses = Self::new(
                &group.iter().map(|&index| exchanges[index]).collect_vec(),
                reading,
                &decoder.engine.device,
            );
            (group, responses)
        })
    }

    /// From a row for each of the batch's outputs to their mean over each response.
    pub fn average(&self, outputs: Matrix<B>) -> Matrix<B> {
        let places = indices(self.places.iter().copied(), &outputs.device());
        // Burn's own product would round f32 on a GPU.
        let outputs = Linear::of(outputs.select(0, places).transpose());
        B::project(self.averager.clone(), &outputs, None, None, DType::F32).0
    }

    /// The slope of each token's NLL.
    pub fn slopes(&self, decoder: &Decoder<B>) -> Matrix<B> {
        decoder
            .slopes(&take_rows(&decoder.forward(&mut decoder.pass(&self.batch)), &self.places), &self.tokens)
    }

    /// Each response's mean NLL, as a column, from the decoder's final state.
    pub fn nll(&self, decoder: &Decoder<B>, state: &Var<B>) -> Var<B> {
        let nll = decoder.nll(&take_rows(state, &self.places), &self.tokens, self.teacher.clone());
        (constant(self.averager.clone()) * nll.transpose()).sum_dim(1)
    }
}

/// Responses read up to some layer, so that decoders that differ only from there on share that work.
pub struct Reader<B: Kernels> {
    responses: Responses<B>,
    state: Var<B>,
    layer: usize,
}

impl<B: Kernels> Reader<B> {
    pub fn new(decoder: &Decoder<B>, responses: Responses<B>, layer: usize) -> Self {
        let state =
            decoder.run(decoder.embed(&responses.batch), 0..layer, &mut decoder.pass(&responses.batch));
        Self { responses, state, layer }
    }

    /// Each response's mean NLL.
    pub fn nll(&self, decoder: &Decoder<B>) -> Vec<f64> {
        let state = decoder.run(
            self.state.clone(),
            self.layer..decoder.config.layers,
            &mut decoder.pass(&self.responses.batch),
        );
        self.responses.nll(decoder, &state).into_data().iter().collect()
    }
}

/// Each response's mean NLL, with the work shared among the team. One that is not finite is `f32::MAX`.
pub fn nll<B: Kernels>(decoder: &Decoder<B>, exchanges: &[Exchange], task: &str) -> anyhow::Result<Vec<f64>> {
    let task = progress::task(task, exchanges.len(), "rows");
    let (mut all, mut own) = (vec![0.0; exchanges.len()], Vec::new());
    for (group, responses) in Responses::batches(decoder, exchanges, Reading::Before) {
        group
            .iter()
            .zip(Reader::new(decoder, responses, 0).nll(decoder))
            .for_each(|(&index, nll)| all[index] = nll.min(f32::MAX.into()));
        task.advance(group.len() as u64);
        own.extend(group);
    }
    team::pool(&mut all, &own, &*task).map(|()| all)
}
