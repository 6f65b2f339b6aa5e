//! Sequences run once, and then again with an edit. An edited run differs only from its token and its
//! layer onward, so only that is computed, for many runs at once.

use std::ops::Range;

use burn::tensor::IndexingUpdateOp;
use itertools::Itertools;

use super::decoder::{Cache, Decoder, Point};
use super::muting::Part;
use crate::data::forest::Batch;
use crate::kernels::autodiff::{Var, constant, take_rows};
use crate::kernels::{Kernels, Matrix, Span, portable::indices};

#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    /// The first token that an edit may start at.
    pub editable: usize,
    /// The token whose probability after the last one is watched.
    pub target: u32,
}

#[derive(Clone)]
pub enum Change {
    /// The token gets this part's output from the recording's first sequence; a block's is the stream itself.
    Restore(Part),
    /// The token, which is the last, does not attend to these.
    Block(Range<usize>),
}

pub struct Edit {
    pub sequence: usize,
    pub token: usize,
    pub layers: Range<usize>,
    pub change: Change,
}

pub struct Recording<'a, B: Kernels> {
    decoder: &'a Decoder<B>,
    sequences: &'a [Sequence<'a>],
    /// Of each sequence, the slots in the cache, and the rows of its editable tokens in `streams`.
    slots: Vec<Range<usize>>,
    rows: Vec<Range<usize>>,
    /// Has room for one pass of edited runs after the sequences.
    cache: Cache<B>,
    /// Before each layer's attention and before its FFN, and last after all layers.
    streams: Vec<Matrix<B>>,
}

fn consecutive(lengths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    lengths.scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end)).collect()
}

fn slots(range: Range<usize>) -> Range<u32> {
    range.start as u32..range.end as u32
}

impl<'a, B: Kernels> Recording<'a, B> {
    /// `noise` is added to the embeddings of all the tokens, and `see` is shown each layer's Q, K and V.
    pub fn new(
        decoder: &'a Decoder<B>,
        sequences: &'a [Sequence],
        noise: Option<Matrix<B>>,
        mut see: impl FnMut(usize, Matrix<B>),
    ) -> Self {
        let (own, mut batch) =
            (consecutive(sequences.iter().map(|each| each.tokens.len())), Batch::default());
        for (sequence, rows) in sequences.iter().zip(own.clone()) {
            let (keys, editable) =
                (slots(rows.clone()).collect_vec(), rows.start + sequence.editable..rows.end);
            batch.tokens.extend(sequence.tokens);
            batch.positions.extend(0..rows.len() as u32);
            batch.outputs.extend(slots(editable.clone()));
            batch.spans.push(Span { rows, keys: keys.clone() });
            batch.output_spans.push(Span { rows: editable, keys });
        }
        let rows = consecutive(batch.output_spans.iter().map(|span| span.rows.len()));
        let room = rows.iter().map(Range::len).fold(decoder.pass_tokens(), usize::max);
        let (mut cache, mut streams) = (decoder.cache(batch.tokens.len() + room), Vec::new());
        let mut hook = |layer, point: Point<B>| match point {
            Point::Heads(qkv) => see(layer, qkv),
            Point::Stream { before, .. } => streams.push(batch.outputs_of(before)),
            Point::Gate(_) => {}
        };
        let mut pass = decoder.pass(&batch);
        pass.cache = Some(&mut cache);
        pass.hook = Some(&mut hook);
        let embedded = noise.into_iter().fold(decoder.embed(&batch), |x, noise| x + constant(noise));
        let last = decoder.run(embedded, 0..decoder.config.layers, &mut pass);
        streams.push(last.inner());
        Self { decoder, sequences, slots: own, rows, cache, streams }
    }

    /// The final state of each editable token.
    pub fn states(&self) -> Var<B> {
        constant(self.streams[self.streams.len() - 1].clone())
    }

    /// Of each sequence's target.
    pub fn probabilities(&self) -> Vec<f64> {
        let ends = take_rows(&self.states(), &self.rows.iter().map(|rows| rows.end as u32 - 1).collect_vec());
        self.of_targets(&ends, 0..self.sequences.len())
    }

    fn of_targets(&self, ends: &Var<B>, sequences: impl Iterator<Item = usize>) -> Vec<f64> {
        let targets = sequences.map(|sequence| self.sequences[sequence].target).collect_vec();
        self.decoder.nll(ends, &targets, None).into_data().iter().map(|nll: f64| (-nll).exp()).collect()
    }

    /// The probability of the target under each of these edits.
    pub fn replay(&mut self, edits: &[Edit]) -> Vec<f64> {
        let (mut probabilities, mut order) = (
            vec![0.0; edits.len()],
            (0..edits.len()).sorted_by_key(|&index| edits[index].layers.start).peekable(),
        );
        while order.peek().is_some() {
            let mut rows = 0;
            let mut group = Vec::new();
            while let Some(index) = order.next_if(|&index| {
                group.is_empty() || rows + self.length(&edits[index]) <= self.decoder.pass_tokens()
            }) {
                rows += self.length(&edits[index]);
                group.push(index);
            }
            let found = self.replay_together(&group.iter().map(|&index| &edits[index]).collect_vec());
            group.into_iter().zip(found).for_each(|(index, probability)| probabilities[index] = probability);
        }
        probabilities
    }

    /// The tokens that an edited run computes.
    fn length(&self, edit: &Edit) -> usize {
        self.sequences[edit.sequence].tokens.len() - edit.token
    }

    /// The rows of `streams` from a token to the end of its sequence.
    fn rows_from(&self, sequence: usize, token: usize) -> Range<u32> {
        slots(self.rows[sequence].start + token - self.sequences[sequence].editable..self.rows[sequence].end)
    }

    /// `edits` are in the order of their first layer, where each joins the batch.
    fn replay_together(&mut self, edits: &[&Edit]) -> Vec<f64> {
        let (decoder, rows) = (self.decoder, consecutive(edits.iter().map(|edit| self.length(edit))));
        let pick = |matrix: &Matrix<B>, rows: &[u32]| {
            matrix.clone().select(0, indices(rows.iter().copied(), &decoder.engine.device))
        };
        let (mut state, mut joined) = (Vec::new(), 0);
        for layer in edits[0].layers.start..decoder.config.layers {
            let active = &edits[..edits.partition_point(|edit| edit.layers.start <= layer)];
            let joining = active[std::mem::replace(&mut joined, active.len())..]
                .iter()
                .flat_map(|edit| self.rows_from(edit.sequence, edit.token))
                .collect_vec();
            state.extend((!joining.is_empty()).then(|| pick(&self.streams[2 * layer], &joining)));

            // For each part, the rows that get it back, and where the first sequence has them.
            let restored = [Part::Attention, Part::Ffn, Part::Block].map(|part| {
                let own = active.iter().zip(&rows).filter(|(edit, _)| {
                    edit.layers.contains(&layer) && matches!(edit.change, Change::Restore(own) if own == part)
                });
                (
                    part,
                    own.map(|(edit, rows)| (rows.start as u32, self.rows_from(0, edit.token).start))
                        .unzip::<_, _, Vec<_>, Vec<_>>(),
                )
            });
            let (batch, streams) = (self.batch(active, &rows, layer), &self.streams[2 * layer..]);
            let mut hook = |_, point: Point<B>| {
                let Point::Stream { part, before, after } = point else { return };
                let clean = &streams[usize::from(part == Part::Ffn)..];
                let due = restored.iter().filter(|(own, (rows, _))| {
                    !rows.is_empty() && (*own == part || (*own, part) == (Part::Block, Part::Ffn))
                });
                for (own, (rows, sources)) in due {
                    let mut wanted = pick(&clean[1], sources);
                    if *own != Part::Block {
                        wanted = wanted - pick(&clean[0], sources) + pick(&before, rows);
                    }
                    let (places, missing) =
                        (indices(rows.iter().copied(), &decoder.engine.device), wanted - pick(after, rows));
                    after.inplace(|after| after.select_assign(0, places, missing, IndexingUpdateOp::Add));
                }
            };
            let mut pass = decoder.pass(&batch);
            pass.cache = Some(&mut self.cache);
            pass.hook = Some(&mut hook);
            let x = if state.len() == 1 { state.remove(0) } else { Matrix::cat(state, 0) };
            state = vec![decoder.run(constant(x), layer..layer + 1, &mut pass).inner()];
        }
        let ends = pick(&state[0], &rows.iter().map(|rows| rows.end as u32 - 1).collect_vec());
        self.of_targets(&constant(ends), edits.iter().map(|edit| edit.sequence))
    }

    /// Each run attends to its sequence's recorded keys up to its token, and then to its own.
    fn batch(&self, edits: &[&Edit], rows: &[Range<usize>], layer: usize) -> Batch {
        let mut batch = Batch { first_slot: self.slots[self.slots.len() - 1].end, ..Batch::default() };
        for (edit, rows) in edits.iter().zip(rows) {
            let is_blocked = |token: &usize| {
                edit.layers.contains(&layer)
                    && matches!(&edit.change, Change::Block(tokens) if tokens.contains(token))
            };
            let recorded = (0..edit.token)
                .filter(|token| !is_blocked(token))
                .map(|token| self.slots[edit.sequence].start + token);
            let keys = recorded
                .chain(rows.clone().map(|row| batch.first_slot + row))
                .map(|slot| slot as u32)
                .collect();
            batch.positions.extend(slots(edit.token..edit.token + rows.len()));
            batch.outputs.extend(slots(rows.clone()));
            batch.spans.push(Span { rows: rows.clone(), keys });
        }
        Batch { output_spans: batch.spans.clone(), ..batch }
    }
}
