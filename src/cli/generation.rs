//! The options that `run` shares with `batch` and `plan`: how a prompt is put, and its answer sampled.

use queuellm_base::error::{Error, bad_input};
use queuellm_engine::{ChatRequest, Params, Refusal, SamplingOptions};

pub const SAMPLING: &str = "Sampling (by default, as the model ships)";

#[derive(clap::Args, Default, PartialEq)]
pub struct Generation {
    /// A system message to put before the prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    pub system: Option<String>,

    /// Continue the prompt as it is, with no chat template
    #[arg(long)]
    pub raw: bool,

    /// Switch a reasoning model's thinking [default: as its chat template has it]
    #[arg(long, value_name = "on|off", conflicts_with = "raw", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    thinking: Option<bool>,

    /// The most tokens to generate; 0 only scores the prompt [default: no limit, or 512 with --raw]
    #[arg(short = 'n', long, value_name = "N")]
    pub max_tokens: Option<u32>,

    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Go on past end tokens
    #[arg(long)]
    ignore_eos: bool,

    /// 0 is greedy. If the model ships none: 1 with --top-k, --top-p or --min-p, and otherwise 0
    #[arg(long, value_name = "T", help_heading = SAMPLING)]
    temperature: Option<f32>,

    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", help_heading = SAMPLING)]
    top_k: Option<u32>,

    /// Keep the likeliest tokens that make up this share of the probability
    #[arg(long, value_name = "P", help_heading = SAMPLING)]
    top_p: Option<f32>,

    /// Drop tokens less than P times as likely as the best
    #[arg(long, value_name = "P", help_heading = SAMPLING)]
    min_p: Option<f32>,

    /// Above 1, discourages tokens of the prompt and the output
    #[arg(long, value_name = "X", help_heading = SAMPLING)]
    repetition_penalty: Option<f32>,

    /// Taken from the logit of each token that is in the output
    #[arg(long, value_name = "X", help_heading = SAMPLING)]
    presence_penalty: Option<f32>,

    /// Taken from a token's logit for each time that it is in the output
    #[arg(long, value_name = "X", help_heading = SAMPLING)]
    frequency_penalty: Option<f32>,
}

impl Generation {
    pub fn params(&self) -> Params {
        Params {
            chat: ChatRequest { thinking: self.thinking, ..ChatRequest::default() },
            max_tokens: self.max_tokens,
            sampling: SamplingOptions {
                temperature: self.temperature,
                top_k: self.top_k,
                top_p: self.top_p,
                min_p: self.min_p,
                repetition_penalty: self.repetition_penalty,
                presence_penalty: self.presence_penalty,
                frequency_penalty: self.frequency_penalty,
                ..SamplingOptions::default()
            },
            stop: self.stop.clone(),
            ignore_eos: self.ignore_eos,
            ..Params::default()
        }
    }
}

/// A refusal in the command line's words, where the engine uses the API's.
pub fn explain(refusal: Refusal) -> Error {
    match refusal {
        Refusal::Invalid { field: "prompt" | "messages" | "token_ids", problem } => {
            bad_input!("the prompt {problem}")
        }
        Refusal::Invalid { field, problem } => {
            let flag = field.rsplit('.').next().unwrap_or(field).replace('_', "-");
            bad_input!("--{flag} {problem}")
        }
        Refusal::TooLarge(message) | Refusal::Grammar(_, message) => Error::Input(message),
        Refusal::Busy(message) | Refusal::Unavailable(message) => Error::Failed(message),
    }
}
