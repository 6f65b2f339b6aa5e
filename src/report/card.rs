//! The model card of an export.

use anyhow::Result;
use itertools::Itertools;
use serde_json::json;

use super::page::METRICS;
use super::run::{comparison, large_losses, side_effects};
use super::table::markdown_text;
use crate::stages::export::push::Parcel;

pub fn text(Parcel { format, manifest, base_revision, repository, .. }: &Parcel) -> Result<String> {
    let (findings, prompt) = (&manifest.findings, &manifest.origin.prompt);
    // As JSON, a text is a literal of Python and of YAML too. A backtick could end the code block.
    let literal = |text: &str| json!(text).to_string().replace('`', r"\u0060");
    let values = json!({
        "format": format,
        "repository": repository.id,
        "base": markdown_text(&manifest.base),
        "base_id": manifest.base.contains('/').then(|| literal(&manifest.base)),
        "base_literal": literal(&manifest.base),
        "base_revision": base_revision.as_deref().map(literal),
        "muting": manifest.origin.muting.to_string(),
        "template": literal(&prompt.with_context),
        "system": prompt.system.as_deref().map(literal),
        "results": findings.sets.iter().map(|set| comparison(set).markdown()).collect_vec(),
        "metrics": METRICS,
        "side_effects": side_effects(&findings.side_effects).map(|table| table.markdown()),
        "losses": large_losses(&findings.side_effects).map(|text| markdown_text(&text)),
    });
    Ok(minijinja::Environment::new()
        .render_str(include_str!("card.md.jinja"), minijinja::value::Serde(&values))?
        + "\n")
}
