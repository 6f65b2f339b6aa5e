//! Which facts are probed, and in which contexts.

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use super::sequence;
use crate::data::chat::Chat;
use crate::data::cloze::Cloze;
use crate::data::facts::{Fact, mentions};
use crate::endpoint::{Asker, Endpoint};
use crate::kernels::Kernels;
use crate::model::decoder::Decoder;
use crate::model::replay::{Recording, Sequence};
use crate::team;

/// How often an endpoint is asked for a valid context.
const ATTEMPTS: usize = 5;
/// Facts are tried this many at a time.
const TRIED_TOGETHER: usize = 64;

pub struct Cases {
    /// `vanilla`, `rag` and perhaps `conflict`, each with an entry for each fact.
    pub settings: Vec<(&'static str, Vec<Option<Cloze>>)>,
    pub counts: Counts,
}

/// Facts are tried in order, until enough are found. Each of those is counted once more.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub read: usize,
    pub tried: usize,
    pub not_known: usize,
    pub without_valid_context: usize,
    pub probed: usize,
}

pub struct Selection<'a> {
    pub limit: usize,
    /// Whether to keep facts whose prompt the model does not complete with their attribute.
    pub keeps_unknown: bool,
    /// Writes the contexts that facts lack, instead of the built-in frames. Only the leader has an asker.
    pub writer: Option<(&'a Endpoint, Option<&'a Asker>)>,
}

impl Selection<'_> {
    pub(super) fn select<B: Kernels>(
        &self,
        base: &Decoder<B>,
        chat: &Chat,
        facts: &[Fact],
        with_conflict: bool,
    ) -> Result<Cases> {
        let (longest, mut counts) = (
            base.config.max_positions.min(base.config.heads.window),
            Counts { read: facts.len(), ..Counts::default() },
        );
        let cloze = |fact: &Fact, context: Option<&str>, attribute: &str| {
            let cloze = Cloze::new(chat, fact, context, attribute)?;
            ensure!(
                cloze.tokens.len() <= longest,
                "\"{}\" is longer with its context than this model's {longest} tokens",
                console::truncate_str(&fact.prompt, 80, "…")
            );
            Ok(cloze)
        };
        // Frames are easier than other contexts, so the two are not mixed.
        let may_frame = self.writer.is_none() && facts.iter().all(|fact| fact.context.is_none());
        let mut settings = [const { Vec::new() }; 3];
        while counts.probed < self.limit && counts.tried < facts.len() {
            let next = &facts[counts.tried..facts.len().min(counts.tried + TRIED_TOGETHER)];
            let plain: Vec<_> = next.iter().map(|fact| cloze(fact, None, &fact.attribute)).try_collect()?;
            let is_known = if self.keeps_unknown { vec![true; next.len()] } else { known(base, &plain) };
            let known = is_known
                .iter()
                .positions(|&is_known| is_known)
                .take(self.limit - counts.probed)
                .collect_vec();
            let tried = if known.len() == self.limit - counts.probed {
                known[known.len() - 1] + 1
            } else {
                next.len()
            };
            (counts.tried, counts.not_known) = (counts.tried + tried, counts.not_known + tried - known.len());
            for (&index, context) in known
                .iter()
                .zip(self.contexts(&known.iter().map(|&index| &next[index]).collect_vec(), may_frame)?)
            {
                let (fact, Some(context)) = (&next[index], context) else {
                    counts.without_valid_context += 1;
                    continue;
                };
                let other =
                    fact.counterfactual.as_ref().filter(|other| with_conflict && !context.contains(*other));
                settings[0].push(Some(plain[index].clone()));
                settings[1].push(Some(cloze(fact, Some(&context), &fact.attribute)?));
                let place = mentions(&context, &fact.attribute).next().expect("the context is valid");
                let conflict = other.map(|other| {
                    cloze(
                        fact,
                        Some(&[&context[..place.start], other, &context[place.end..]].concat()),
                        other,
                    )
                });
                settings[2]
                    .push(conflict.transpose()?.filter(|conflict| conflict.target != plain[index].target));
                counts.probed += 1;
            }
        }
        let Counts { read, not_known, without_valid_context, .. } = counts;
        ensure!(
            counts.probed > 0,
            "none of the {read} facts can be probed: the model does not know {not_known} (--all probes those too), and {without_valid_context} \
             have no context that holds their attribute once and not their prompt"
        );
        let settings = ["vanilla", "rag", "conflict"]
            .into_iter()
            .zip(settings)
            .filter(|(_, clozes)| clozes.iter().any(Option::is_some));
        Ok(Cases { settings: settings.collect(), counts })
    }

    fn contexts(&self, facts: &[&Fact], may_frame: bool) -> Result<Vec<Option<String>>> {
        let own = |fact: &&Fact| fact.context.clone().or_else(|| fact.framed().filter(|_| may_frame));
        let mut contexts =
            facts.iter().map(|fact| own(fact).filter(|context| fact.accepts(context))).collect_vec();
        if let Some((endpoint, Some(asker))) = self.writer {
            for attempt in 0..ATTEMPTS {
                let open = facts
                    .iter()
                    .zip(&mut contexts)
                    .filter(|(fact, context)| fact.context.is_none() && context.is_none())
                    .collect_vec();
                let replies = asker.ask(
                    endpoint,
                    &open.iter().map(|(fact, _)| fact.request()).collect_vec(),
                    attempt,
                )?;
                open.into_iter().zip(replies).for_each(|((fact, context), reply)| {
                    *context = Some(reply).filter(|reply| fact.accepts(reply))
                });
            }
        }
        Ok(team::gather(&contexts)?.remove(0))
    }
}

/// Whether greedy decoding gives the whole attribute.
fn known<B: Kernels>(decoder: &Decoder<B>, clozes: &[Cloze]) -> Vec<bool> {
    let wholes =
        clozes.iter().map(|cloze| [&cloze.tokens[..], &[cloze.target], &cloze.rest].concat()).collect_vec();
    let sequences = clozes.iter().zip(&wholes).map(|(cloze, whole)| Sequence {
        tokens: &whole[..whole.len() - 1],
        ..sequence(cloze, cloze.tokens.len() - 1)
    });
    let states = Recording::new(decoder, &sequences.collect_vec(), None, |_, _| ()).states();
    let mut likeliest = B::likeliest(decoder.logits(&states)).into_iter();
    let is_known = |(cloze, whole): (&Cloze, &Vec<u32>)| {
        likeliest.by_ref().take(1 + cloze.rest.len()).collect_vec() == whole[cloze.tokens.len()..]
    };
    clozes.iter().zip(&wholes).map(is_known).collect()
}
