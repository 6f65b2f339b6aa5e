//! The one generation loop. How a token is picked from the logits is its parameter.

use anyhow::{Result, ensure};
use itertools::Itertools;
use rand::RngExt;

use super::decoder::Decoder;
use super::memory;
use crate::data::forest::{Forest, groups};
use crate::data::statistics::random;
use crate::kernels::autodiff::take_rows;
use crate::kernels::{Kernels, Matrix};
use crate::progress::Task;
use crate::team;

/// Picks the next token of several sequences.
pub trait Rule<B: Kernels> {
    /// Row `i` of `logits` belongs to the prompt and the step in `turns[i]`.
    fn pick(&self, logits: Matrix<B>, turns: &[(usize, usize)]) -> Vec<u32>;
}

/// Greedy at temperature 0.
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    pub temperature: f64,
    pub seed: u64,
}

impl<B: Kernels> Rule<B> for Sampling {
    fn pick(&self, logits: Matrix<B>, turns: &[(usize, usize)]) -> Vec<u32> {
        if self.temperature == 0.0 {
            return B::likeliest(logits);
        }
        let draws = turns.iter().map(|turn| random(self.seed, &format!("token {turn:?}")).random());
        B::sample(logits, self.temperature as f32, &draws.collect_vec())
    }
}

pub struct Generation<'a> {
    pub max_new_tokens: usize,
    pub stops: &'a [u32],
    /// Advances by one for each finished prompt.
    pub task: &'a dyn Task,
}

/// Sequences that decode together. More would add little speed, and their logits take memory.
const MAX_SEQUENCES: usize = 256;

impl Generation<'_> {
    /// Each prompt's continuation, without the token that stopped it. Equal prompts are read once.
    pub fn run<B: Kernels>(
        &self,
        decoder: &Decoder<B>,
        prompts: &[&[u32]],
        rule: &impl Rule<B>,
    ) -> Result<Vec<Vec<u32>>> {
        let budget = memory::cache_slots(&decoder.config, &decoder.engine);
        let waves = groups(prompts, |_| self.max_new_tokens.max(budget / MAX_SEQUENCES), budget);
        let mut continuations = vec![Vec::new(); prompts.len()];
        for wave in &waves {
            self.run_wave(decoder, prompts, wave, rule, &mut continuations)?;
        }
        team::pool(&mut continuations, &waves.concat(), self.task)?;
        Ok(continuations)
    }

    fn run_wave<B: Kernels>(
        &self,
        decoder: &Decoder<B>,
        prompts: &[&[u32]],
        wave: &[usize],
        rule: &impl Rule<B>,
        continuations: &mut [Vec<u32>],
    ) -> Result<()> {
        let mut forest = Forest::new(&wave.iter().map(|&prompt| prompts[prompt]).collect_vec());
        let mut cache = decoder.cache(forest.slots() + wave.len() * self.max_new_tokens);
        // The slots up to `read` are in the cache. `waiting` sequences end in later ones.
        let (mut read, mut waiting) = (0, (0..wave.len()).collect_vec());
        while !waiting.is_empty() {
            let end = forest.slots().min(read + decoder.engine.pass_tokens);
            let last_slot =
                |sequence: &usize| *forest.paths[*sequence].last().expect("prompts are not empty");
            let ready = waiting.extract_if(.., |sequence| (last_slot(sequence) as usize) < end).collect_vec();
            let outputs = ready.iter().map(last_slot).chain([end as u32 - 1]).sorted().dedup().collect_vec();
            let places = ready
                .iter()
                .map(|each| outputs.partition_point(|&slot| slot < last_slot(each)) as u32)
                .collect_vec();

            let batch = forest.batch(std::mem::replace(&mut read, end)..end, &outputs);
            let mut pass = decoder.pass(&batch);
            pass.cache = Some(&mut cache);
            let state = decoder.forward(&mut pass);
            let is_finite = B::global_norm(&[state.clone().inner()]).is_finite();
            ensure!(
                is_finite,
                "the model's activations are not finite; check its weights, its adapter and λ"
            );
            if ready.is_empty() {
                continue;
            }
            let turns = ready
                .iter()
                .map(|&sequence| (wave[sequence], continuations[wave[sequence]].len()))
                .collect_vec();
            for (sequence, token) in
                ready.into_iter().zip(rule.pick(decoder.logits(&take_rows(&state, &places)), &turns))
            {
                let (continuation, stopped) =
                    (&mut continuations[wave[sequence]], self.stops.contains(&token));
                continuation.extend((!stopped).then_some(token));
                if stopped || continuation.len() == self.max_new_tokens {
                    self.task.advance(1);
                } else {
                    forest.extend(sequence, &[token]);
                    waiting.push(sequence);
                }
            }
        }
        Ok(())
    }
}
