//! Sequences packed without padding, so that a prefix that several share is computed once.

use std::ops::Range;

use itertools::Itertools;

use crate::kernels::{Kernels, Matrix, Span, portable::indices};
use crate::team;

/// Each distinct token has a *slot*: its row in a batch, or in the KV cache.
#[derive(Default)]
pub struct Forest {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    /// Runs of slots, each with the sequence that added it.
    branches: Vec<(Range<usize>, usize)>,
    /// For each sequence, the slot of each of its tokens.
    pub paths: Vec<Vec<u32>>,
}

/// The tokens of one pass through the decoder.
#[derive(Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    pub first_slot: usize,
    pub spans: Vec<Span>,
    /// The rows whose final state is wanted, ascending. The last layer computes no others.
    pub outputs: Vec<u32>,
    pub output_spans: Vec<Span>,
}

impl Batch {
    /// The output rows of a matrix that has either all rows or just those.
    pub fn outputs_of<B: Kernels>(&self, matrix: Matrix<B>) -> Matrix<B> {
        let device = matrix.device();
        if matrix.dims()[0] == self.outputs.len() {
            matrix
        } else {
            matrix.select(0, indices(self.outputs.iter().copied(), &device))
        }
    }
}

pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The sequences in an order that puts shared prefixes together, each with the length that it shares
/// with the one before.
fn in_order(sequences: &[impl AsRef<[u32]>]) -> Vec<(usize, usize)> {
    let mut before: &[u32] = &[];
    let order = (0..sequences.len()).sorted_by_key(|&index| sequences[index].as_ref());
    let with_shared = |index: usize| {
        let sequence = sequences[index].as_ref();
        (index, shared_length(std::mem::replace(&mut before, sequence), sequence))
    };
    order.map(with_shared).collect()
}

/// Divides this process's share of the sequences into groups that take about equally many slots,
/// and at most `budget` unless a single one takes more. Sequence `i` is taken to need `extra(i)`
/// slots besides its own.
pub fn groups(
    sequences: &[impl AsRef<[u32]>],
    extra: impl Fn(usize) -> usize,
    budget: usize,
) -> Vec<Vec<usize>> {
    let cost = |index: usize| sequences[index].as_ref().len() + extra(index);
    let order = in_order(sequences);
    let order = &order[team::share(order.iter().map(|&(index, shared)| cost(index) - shared).collect())];
    let mut left: usize = order.iter().map(|&(index, shared)| cost(index) - shared).sum();
    let (mut groups, mut used, mut aim) = (Vec::<Vec<usize>>::new(), 0, 0);
    for &(index, shared) in order {
        let added = cost(index) - shared;
        match groups.last_mut() {
            Some(group) if used + added <= budget && used + added / 2 <= aim => {
                group.push(index);
                used += added;
            }
            _ => {
                groups.push(vec![index]);
                (used, aim) =
                    (cost(index), (left + shared).div_ceil((left + shared).div_ceil(budget).max(1)));
            }
        }
        left -= added;
    }
    groups
}

impl Forest {
    pub fn new(sequences: &[impl AsRef<[u32]>]) -> Self {
        let mut forest = Self { paths: vec![Vec::new(); sequences.len()], ..Self::default() };
        let mut before = 0;
        for (index, shared) in in_order(sequences) {
            forest.paths[index] = forest.paths[before][..shared].to_vec();
            forest.extend(index, &sequences[index].as_ref()[shared..]);
            before = index;
        }
        forest
    }

    pub fn slots(&self) -> usize {
        self.tokens.len()
    }

    /// Adds tokens to the end of a sequence, in new slots.
    pub fn extend(&mut self, sequence: usize, tokens: &[u32]) {
        let (slots, path) = (self.slots()..self.slots() + tokens.len(), &mut self.paths[sequence]);
        self.tokens.extend(tokens);
        self.positions.extend((path.len() as u32..).take(tokens.len()));
        path.extend(slots.clone().map(|slot| slot as u32));
        self.branches.push((slots, sequence));
    }

    /// A batch of consecutive slots. `outputs` are slots among them, ascending.
    pub fn batch(&self, slots: Range<usize>, outputs: &[u32]) -> Batch {
        let span = |run: Range<usize>, sequence: usize| Span {
            rows: run.start - slots.start..run.end - slots.start,
            keys: self.paths[sequence][..=self.positions[run.end - 1] as usize].to_vec(),
        };
        let (mut spans, mut output_spans) = (Vec::new(), Vec::new());
        for (branch, sequence) in &self.branches {
            let run = branch.start.max(slots.start)..branch.end.min(slots.end);
            if !run.is_empty() {
                let [from, to] =
                    [run.start, run.end].map(|end| outputs.partition_point(|&slot| (slot as usize) < end));
                for run in outputs[from..to].chunk_by(|a, b| a + 1 == *b) {
                    output_spans.push(span(run[0] as usize..run[0] as usize + run.len(), *sequence));
                }
                spans.push(span(run, *sequence));
            }
        }
        Batch {
            tokens: self.tokens[slots.clone()].to_vec(),
            positions: self.positions[slots.clone()].to_vec(),
            first_slot: slots.start,
            spans,
            outputs: outputs.iter().map(|slot| slot - slots.start as u32).collect(),
            output_spans,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

        #[test]
        fn each_prefix_is_computed_once_and_sees_only_itself(sequences in vec(vec(0..3u32, 1..9), 1..12)) {
            let forest = Forest::new(&sequences);
            let batch = forest.batch(0..forest.slots(), &[]);
            let read = |slots: &[u32]| slots.iter().map(|&slot| batch.tokens[slot as usize]).collect_vec();
            let seen = batch.spans.iter().flat_map(|span| (0..span.rows.len()).map(|token| read(&span.keys[..span.visible(token)])));
            let prefixes = sequences.iter().flat_map(|sequence| (1..=sequence.len()).map(|end| sequence[..end].to_vec()));
            prop_assert_eq!(seen.sorted().collect_vec(), prefixes.unique().sorted().collect_vec());
            prop_assert_eq!(forest.paths.iter().map(|path| read(path)).collect_vec(), sequences);
        }

        #[test]
        fn groups_hold_each_sequence_once_within_the_budget(sequences in vec(vec(0..3u32, 1..30), 1..20), budget in 1..80usize) {
            let groups = groups(&sequences, |_| 2, budget);
            prop_assert_eq!(groups.concat().into_iter().sorted().collect_vec(), (0..sequences.len()).collect_vec());
            for group in groups.iter().filter(|group| group.len() > 1) {
                let forest = Forest::new(&group.iter().map(|&index| &sequences[index]).collect_vec());
                prop_assert!(forest.slots() + 2 * group.len() <= budget);
            }
        }
    }
}
