//! ParamMute makes a language model answer from the documents it is given instead of from memory.
//!
//! Each module uses only those listed after it: [`stages`], [`run`], [`model`], [`data`], [`hub`],
//! [`kernels`], and the helpers [`team`], [`files`] and [`progress`].

pub mod data;
pub mod files;
pub mod hub;
pub mod kernels;
pub mod model;
pub mod progress;
pub mod run;
pub mod stages;
pub mod team;
