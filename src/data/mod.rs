//! Rows and their files, prompts, tokens, packed batches and scoring.

pub mod chat;
pub mod example;
pub mod forest;
pub mod prompt;
pub mod row;
pub mod score;
pub mod source;
pub mod split;
pub mod statistics;
pub mod template;
