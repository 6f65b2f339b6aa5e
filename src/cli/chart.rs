//! The gap of each layer, as a bar chart in the terminal.

use console::Style;
use parammute::stages::locate::choose::Choice;
use parammute::stages::locate::{Evidence, Located};

/// Cells on each side of zero.
const REACH: usize = 11;

pub fn located(Located { choice, evidence }: &Located, colours: bool) -> String {
    let verdict = format!("Muting {}: {}.", choice.muting, choice.reason);
    let Some(evidence) = evidence else { return verdict };
    let Evidence { faithful_rows, unfaithful_rows, unfaithful_nll, unfaithful_nll_muted, .. } = evidence;
    let mut lines = vec![
        format!(
            "\nActive FFN units, {unfaithful_rows} unfaithful rows less {faithful_rows} faithful, in percentage points"
        ),
        format!(
            "layer {:width$} {:>6} {:>14} {:>6} {:>6} {:>6}",
            "",
            "gap",
            "95% interval",
            "r",
            "p",
            "chosen",
            width = 2 * REACH + 1
        ),
    ];
    lines.extend((0..evidence.gap.len()).map(|layer| line(layer, choice, evidence, colours)));
    lines.push(format!("\n{verdict}"));
    let unproven = |layer: &&usize| evidence.gap_interval[**layer].is_some_and(|[low, _]| low <= 0.0);
    let unproven = itertools::join(choice.muting.layers.iter().filter(unproven), ", ");
    if !unproven.is_empty() {
        lines.push(format!("Muted although their gap is not clearly above zero: {unproven}."));
    }
    lines.push(format!("Causal check: muting takes the NLL of the unfaithful responses from {unfaithful_nll:.3} to {unfaithful_nll_muted:.3}."));
    lines.join("\n")
}

fn line(layer: usize, choice: &Choice, evidence: &Evidence, colours: bool) -> String {
    let (gap, largest) =
        (evidence.gap[layer], evidence.gap.iter().fold(0.0, |largest, gap| gap.abs().max(largest)));
    let (cell, mark, style) = match layer {
        _ if choice.muting.layers.contains(&layer) => ("█", "◀ muted", Style::new().cyan().bold()),
        _ if choice.passed_over.contains(&layer) => ("▒", "passed over", Style::new().yellow()),
        _ if choice.candidates.contains(&layer) => ("▒", "", Style::new()),
        _ => ("░", "", Style::new().dim()),
    };
    let bar = cell.repeat((gap.abs() / largest * REACH as f64).round() as usize);
    let (left, right) = if gap < 0.0 { (bar.as_str(), "") } else { ("", bar.as_str()) };
    let interval = evidence.gap_interval[layer]
        .map(|[low, high]| format!("{:+.2} to {:+.2}", 100.0 * low, 100.0 * high));
    let r = evidence.pearson_r[layer].map(|r| format!("{r:+.2}"));
    let p = evidence.p_value[layer].map(|p| if p < 0.001 { "<0.001".into() } else { format!("{p:.3}") });
    let share =
        choice.candidates.contains(&layer).then(|| format!("{:.0}%", 100.0 * evidence.chosen_share[layer]));
    let [interval, r, p, share] = [interval, r, p, share].map(Option::unwrap_or_default);
    let text = format!(
        "{layer:>5} {left:>REACH$}│{right:<REACH$} {:>+6.2} {interval:>14} {r:>6} {p:>6} {share:>6} {mark}",
        100.0 * gap
    );
    style.force_styling(colours).apply_to(text.trim_end()).to_string()
}
