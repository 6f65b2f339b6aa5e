//! Which facts are probed, and in which contexts.

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use super::sequence;
use crate::data::chat::Chat;
use crate::data::cloze::Cloze;
use crate::data::facts::Fact;
use crate::endpoint::{Asker, Endpoint};
use crate::kernels::Kernels;
use crate::model::decoder::Decoder;
use crate::model::replay::Recording;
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
    /// Whether to keep facts whose attribute does not start with the model's likeliest token.
    pub keeps_unknown: bool,
    pub with_conflict: bool,
    /// Writes the contexts that facts lack, instead of the built-in frames. Only the leader has an asker.
    pub writer: Option<(&'a Endpoint, Option<&'a Asker>)>,
}

impl Selection<'_> {
    pub fn select<B: Kernels>(&self, base: &Decoder<B>, chat: &Chat, facts: &[Fact]) -> Result<Cases> {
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
            for (&index, context) in
                known.iter().zip(self.contexts(&known.iter().map(|&index| &next[index]).collect_vec())?)
            {
                let (fact, Some(context)) = (&next[index], context) else {
                    counts.without_valid_context += 1;
                    continue;
                };
                let other = fact
                    .counterfactual
                    .as_ref()
                    .filter(|other| self.with_conflict && !context.contains(*other));
                settings[0].push(Some(plain[index].clone()));
                settings[1].push(Some(cloze(fact, Some(&context), &fact.attribute)?));
                settings[2].push(
                    other
                        .map(|other| cloze(fact, Some(&context.replace(&fact.attribute, other)), other))
                        .transpose()?,
                );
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

    fn contexts(&self, facts: &[&Fact]) -> Result<Vec<Option<String>>> {
        let own =
            |fact: &&Fact| fact.context.clone().or_else(|| fact.framed().filter(|_| self.writer.is_none()));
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

fn known<B: Kernels>(decoder: &Decoder<B>, clozes: &[Cloze]) -> Vec<bool> {
    let sequences = clozes.iter().map(|cloze| sequence(cloze, cloze.tokens.len() - 1)).collect_vec();
    let likeliest =
        B::likeliest(decoder.logits(&Recording::new(decoder, &sequences, None, |_, _| ()).ends()));
    clozes.iter().zip(likeliest).map(|(cloze, token)| cloze.target == token).collect()
}
