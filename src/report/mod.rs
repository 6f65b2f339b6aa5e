//! Results for people: tables, figures, the HTML report and the model card.

pub mod analysis;
pub mod card;
pub mod evaluation;
mod figure;
pub mod page;
pub mod probe;
pub mod run;
pub mod sample;
pub mod sweep;
pub mod table;
