//! The stages, as plain functions, and the [`pipeline`] that runs them in a run folder.

pub mod belief;
pub mod build;
mod corpus;
pub mod evaluate;
pub mod export;
pub mod job;
pub mod locate;
pub mod open;
pub mod pipeline;
pub mod probe;
pub mod sweep;
pub mod train;
pub mod workshop;
