//! One HTML file that needs no network, with its figures beside it as SVG.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::figure::Figure;
use super::table::Table;
use crate::data::row::{Row, Set};
use crate::files;
use crate::run::output::{FIGURES, REPORT};

/// More would slow a browser down; the predictions' file has all.
pub(super) const MOST_ANSWERS: usize = 2000;
pub const METRICS: &str = "ConR: follows the context. MemR: follows memory. MR: memory's share of the two. EM: exact match. In brackets: 95% intervals.";

#[derive(Default, Serialize)]
pub struct Page {
    pub title: String,
    pub subtitle: String,
    /// The first is the headline.
    pub verdict: Vec<Remark>,
    pub sections: Vec<Section>,
    pub answers: Vec<Answer>,
    /// Those left out included.
    pub all_answers: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Tone {
    Good,
    Plain,
    Bad,
}

#[derive(Serialize)]
pub struct Remark(pub Tone, pub String);

#[derive(Default, Serialize)]
pub struct Section {
    pub title: &'static str,
    pub text: String,
    pub tables: Vec<Table>,
    pub figures: Vec<Figure>,
}

#[derive(Serialize)]
pub struct Answer {
    pub kind: (&'static str, Tone),
    pub set: String,
    pub question: String,
    pub context: String,
    /// Each with its label.
    pub texts: Vec<(&'static str, String)>,
}

impl Answer {
    /// `given` are the answers that the models gave.
    pub fn new(kind: (&'static str, Tone), set: &Set, row: &Row, given: &[(&'static str, &String)]) -> Self {
        let known = [("gold", &row.answers), ("memory", &row.memory)]
            .into_iter()
            .filter_map(|(label, texts)| Some((label, texts.first()?)));
        Self {
            kind,
            set: set.name.clone(),
            question: row.question.clone(),
            context: console::truncate_str(&row.context, 3000, "…").into(),
            texts: known.chain(given.iter().copied()).map(|(label, text)| (label, text.clone())).collect(),
        }
    }
}

impl Page {
    /// Keeps an even share of each set's.
    pub fn with_answers(self, answers: Vec<Answer>) -> Self {
        let all_answers = answers.len();
        Self {
            answers: answers.into_iter().step_by(all_answers.div_ceil(MOST_ANSWERS).max(1)).collect(),
            all_answers,
            ..self
        }
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.sections.iter().flat_map(|section| &section.tables)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        const OURS: &str = "<!-- Drawn by ParamMute, which removes it when its report is replaced. -->\n";
        for path in files::list(&folder.join(FIGURES)).unwrap_or_default() {
            if files::read_text(&path).is_ok_and(|text| text.ends_with(OURS)) {
                std::fs::remove_file(path)?;
            }
        }
        for Figure { title, svg } in self.sections.iter().flat_map(|section| &section.figures) {
            let path = folder.join(FIGURES).join(format!("{}.svg", files::name_after(title)));
            files::write(&path, format!("{svg}{OURS}"))?;
        }
        // Its name makes the template escape what it is given.
        let html = minijinja::Environment::new().render_named_str(
            REPORT,
            include_str!("page.html"),
            minijinja::value::Serde(self),
        )?;
        files::write(&folder.join(REPORT), html)
    }
}
