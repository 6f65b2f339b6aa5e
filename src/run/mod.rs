//! The recipe, and the folder that a run keeps its work in.

pub mod checkpoint;
pub mod folder;
pub mod limits;
pub mod log;
pub mod output;
pub mod plan;
pub mod recipe;
pub mod recipe_file;
