//! ParamMute makes a language model answer from the documents it is given instead of from memory.
//!
//! This is what `parammute train` does:
//!
//! ```no_run
//! use parammute::kernels::{Precision, cpu};
//! use parammute::stages::{job::Job, pipeline::Pipeline, workshop::Workshop};
//! use parammute::{report, run::recipe_file};
//!
//! # fn main() -> anyhow::Result<()> {
//! let folder = std::path::Path::new("checkpoints/starter");
//! let recipe = recipe_file::load("starter", &["lora.rank=16".into()])?;
//! let job = Job::prepare(recipe, folder)?;
//! let workshop = Workshop::new(cpu::open(Precision::Bf16));
//! let finished = Pipeline::new(&job, &workshop, folder).run(|found| println!("{}", found.choice.muting))?;
//! for set in &finished.findings.sets {
//!     println!("{}: ConR changed by {:?}", set.name, set.change.conr);
//! }
//! report::run::page(&job, &finished)?.write(folder)?;
//! # Ok(())
//! # }
//! ```
//!
//! Each module uses only those listed after it: [`report`], [`stages`], [`run`], [`model`], [`data`],
//! [`hub`] and [`endpoint`], [`kernels`], and the helpers [`team`], [`interrupt`], [`files`] and [`progress`].

pub mod data;
pub mod endpoint;
pub mod files;
mod http;
pub mod hub;
pub mod interrupt;
pub mod kernels;
pub mod model;
pub mod progress;
pub mod report;
pub mod run;
pub mod stages;
pub mod team;
