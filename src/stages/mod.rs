//! The stages, as plain functions, and the [`pipeline`] that runs them in a run folder.

pub mod choose;
pub mod compare;
pub mod evaluate;
pub mod export;
pub mod gradient;
pub mod job;
pub mod label;
pub mod locate;
pub mod loss;
pub mod open;
pub mod pipeline;
pub mod train;
