//! Rows and their files, prompts, tokens, packed batches and scoring.

pub mod chat;
pub mod cloze;
pub mod columns;
pub mod example;
pub mod facts;
pub mod forest;
pub mod formats;
pub mod gist;
mod layout;
mod nesting;
pub mod noise;
pub mod prompt;
mod published;
pub mod row;
pub mod score;
pub mod source;
pub mod split;
pub mod statistics;
pub mod swap;
pub mod template;
pub mod tokenizer;
pub mod twin;
