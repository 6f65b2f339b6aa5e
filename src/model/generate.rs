//! The one generation loop. How a token is picked from the logits is its parameter.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};
use serde::Serialize;

use super::decoder::{Cache, Decoder};
use super::memory;
use super::rule::Rule;
use crate::data::forest::{Forest, groups};
use crate::kernels::Kernels;
use crate::kernels::autodiff::{Var, take_rows};
use crate::progress::{self, Portion, Task};
use crate::team;

#[derive(Serialize)]
pub struct Generation<'a> {
    pub max_new_tokens: usize,
    pub stops: &'a [u32],
    pub rule: &'a Rule,
}

/// Sequences that decode together. More would add little speed, and their logits take memory.
const MAX_SEQUENCES: usize = 256;

impl Generation<'_> {
    /// Each answer, without the token that stopped it. Equal prompts are read once.
    pub fn run<B: Kernels>(
        &self,
        decoder: &Decoder<B>,
        prompts: &[&[u32]],
        task: &str,
    ) -> Result<Vec<Vec<u32>>> {
        let (views, budget) = (
            prompts.chunks(self.rule.views()).collect_vec(),
            memory::cache_slots(&decoder.config, &decoder.engine),
        );
        let room = self.rule.views() * self.max_new_tokens.max(budget / MAX_SEQUENCES);
        let extra =
            |answer: usize| room + views[answer][1..].iter().map(|prompt| prompt.len()).sum::<usize>();
        let waves = groups(&views.iter().map(|views| views[0]).collect_vec(), extra, budget);
        let (mut answers, task) =
            (vec![Vec::new(); views.len()], progress::task(task, views.len(), "answers"));
        for wave in &waves {
            self.run_wave(decoder, &views, wave, &mut answers, &*task)?;
        }
        team::pool(&mut answers, &waves.concat(), &*task)?;
        Ok(answers)
    }

    fn run_wave<B: Kernels>(
        &self,
        decoder: &Decoder<B>,
        prompts: &[&[&[u32]]],
        wave: &[usize],
        answers: &mut [Vec<u32>],
        task: &dyn Task,
    ) -> Result<()> {
        let views = 0..self.rule.views();
        let sequence = |(view, member): (usize, usize)| view * wave.len() + member;
        let mut forest = Forest::new(
            &iproduct!(views.clone(), wave).map(|(view, &answer)| prompts[answer][view]).collect_vec(),
        );
        let slots = forest.slots() + forest.paths.len() * self.max_new_tokens;
        let (mut cache, mut portion) = (decoder.cache(slots), Portion::new(task, wave.len(), slots));
        let (mut read, mut open) = (0, (0..wave.len()).collect_vec());
        while !open.is_empty() {
            let last_slot = |each| *forest.paths[sequence(each)].last().expect("prompts are not empty");
            let ends = iproduct!(views.clone(), open.iter().copied()).map(last_slot).collect_vec();
            let unread = std::mem::replace(&mut read, forest.slots())..forest.slots();
            let state = final_states(decoder, &forest, unread, &ends, &mut cache, &mut portion);
            ensure!(
                B::global_norm(&[state.clone().inner()]).is_finite(),
                "the model's activations are not finite; check its weights, its adapter and λ"
            );
            let turns = open.iter().map(|&member| (wave[member], answers[wave[member]].len())).collect_vec();
            for (member, token) in
                std::mem::take(&mut open).into_iter().zip(self.rule.pick(decoder.logits(&state), &turns))
            {
                let (answer, stopped) = (&mut answers[wave[member]], self.stops.contains(&token));
                answer.extend((!stopped).then_some(token));
                if stopped || answer.len() == self.max_new_tokens {
                    let tokens_read = answer.len() - usize::from(!stopped);
                    portion.advance(views.len() * (self.max_new_tokens - tokens_read));
                } else {
                    views.clone().for_each(|view| forest.extend(sequence((view, member)), &[token]));
                    open.push(member);
                }
            }
        }
        Ok(())
    }
}

/// Reads these slots into the cache, and gives the final state of the `wanted` ones.
fn final_states<B: Kernels>(
    decoder: &Decoder<B>,
    forest: &Forest,
    slots: Range<usize>,
    wanted: &[u32],
    cache: &mut Cache<B>,
    portion: &mut Portion,
) -> Var<B> {
    let (mut read, mut states) = (Vec::new(), Vec::new());
    for start in slots.clone().step_by(decoder.pass_tokens()) {
        let piece = start..slots.end.min(start + decoder.pass_tokens());
        // A pass needs some output.
        let outputs = wanted
            .iter()
            .copied()
            .filter(|&slot| piece.contains(&(slot as usize)))
            .chain([piece.end as u32 - 1]);
        let outputs = outputs.sorted().dedup().collect_vec();
        let batch = forest.batch(piece.clone(), &outputs);
        let mut pass = decoder.pass(&batch);
        pass.cache = Some(cache);
        states.push(decoder.forward(&mut pass));
        read.extend(outputs);
        portion.advance(piece.len());
    }
    take_rows(
        &Var::cat(states, 0),
        &wanted.iter().map(|slot| read.partition_point(|each| each < slot) as u32).collect_vec(),
    )
}
