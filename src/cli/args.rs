//! The command line.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use parammute::data::score::Scoring;
use parammute::kernels::Precision;
use parammute::run::recipe::{Eval, Format, MAX_NEW_TOKENS};
use parammute::stages::evaluate::Method;

/// Makes a language model answer from the documents it is given instead of from its memory.
#[derive(Parser)]
#[command(version, after_help = "Start with:  parammute train --recipe starter")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Where to compute
    #[arg(long, global = true, value_enum, default_value = "auto", help_heading = "Common options")]
    pub device: Device,
    /// What matrix products take
    #[arg(long, global = true, value_enum, default_value = "bf16", help_heading = "Common options")]
    pub precision: Precision,
    /// Work as if the device had no more memory than this, such as 24GiB
    #[arg(long, global = true, value_name = "SIZE", help_heading = "Common options")]
    pub memory: Option<ByteSize>,
    /// Write one JSON object to standard output
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
    Wgpu,
}

#[derive(Subcommand)]
pub enum Command {
    /// Label, locate, mute, adapt, evaluate and export. The same command again resumes
    Train {
        #[command(flatten)]
        run: RunArgs,
        /// Check everything and show what would be done; write nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Find the layers behind unfaithful answers, without training
    Locate(RunArgs),
    /// Answer the rows of data files and score the answers
    Eval(EvalArgs),
    /// Score rows that have a `prediction`
    Score {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<String>,
        #[arg(long, value_enum, default_value_t)]
        scoring: Scoring,
    },
    /// Answer one question
    Ask {
        #[command(flatten)]
        model: ModelArgs,
        /// The document to answer from; without one the question is closed-book
        #[arg(long, allow_hyphen_values = true, value_name = "TEXT")]
        context: Option<String>,
        question: String,
    },
    /// Write a run as files that stock tools load
    Export {
        /// A run folder
        run: PathBuf,
        #[arg(long, value_enum)]
        format: Format,
        /// A new folder
        #[arg(long, value_name = "PATH")]
        out: PathBuf,
    },
    /// Hold the device's kernels against their definitions
    Check {
        /// How many random cases each kernel gets
        #[arg(long, value_name = "N", default_value_t = 4, value_parser = count(10_000))]
        cases: usize,
    },
}

#[derive(Args)]
pub struct RunArgs {
    /// A recipe file, or one that is built in: starter, llama3-8b, llama3.2-1b, qwen2.5-0.5b
    #[arg(long, value_name = "FILE|NAME")]
    pub recipe: String,
    /// The run folder [default: checkpoints/<the recipe's name>]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Change a key of the recipe; the value is TOML
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(Args)]
pub struct ModelArgs {
    /// A Hub id, a model folder, an adapter folder or a run folder
    #[arg(long)]
    pub model: String,
    /// Mute these layers' FFNs, instead of any that the model brings
    #[arg(long, value_delimiter = ',', value_name = "19,20")]
    pub mute: Option<Vec<usize>>,
    /// What the muted FFNs are multiplied by [default: the model's own, or 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub lambda: Option<f64>,
    /// The longest answer
    #[arg(long, value_name = "N", default_value_t = Eval::default().max_new_tokens, value_parser = count(MAX_NEW_TOKENS))]
    pub max_new_tokens: usize,
}

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// JSON Lines files or JSON arrays
    #[arg(long, required = true, num_args = 1.., value_name = "FILE")]
    pub data: Vec<String>,
    /// Only the first rows of each file
    #[arg(long, value_name = "N", value_parser = count(u32::MAX as usize))]
    pub limit: Option<usize>,
    #[arg(long, value_enum, default_value = "vanilla")]
    pub method: Method,
    #[arg(long, value_enum, default_value_t)]
    pub scoring: Scoring,
    /// Write DIR/predictions.jsonl
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

fn count(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}
