//! The options of `run`, and the request that they describe.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use crate::cli::input;
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_config::EngineFlags;
use queuellm_engine::{ChatRequest, Params, Prompt, Refusal, Request, SamplingOptions};
use queuellm_text::Message;

const SAMPLING: &str = "Sampling (by default, as the model ships)";
const OUTPUT: &str = "Output";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// What to answer. With `-`, or with none and a pipe, it is read from stdin
    prompt: Option<String>,

    /// A system message to put before the prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,

    /// Continue the prompt as it is, with no chat template
    #[arg(long)]
    raw: bool,

    /// Switch a reasoning model's thinking [default: as its chat template has it]
    #[arg(long, value_name = "on|off", conflicts_with = "raw", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    thinking: Option<bool>,

    /// The most tokens to generate; 0 only scores the prompt [default: no limit, or 512 with --raw]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<u32>,

    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Go on past end tokens
    #[arg(long)]
    ignore_eos: bool,

    /// Constrain the answer to a GBNF grammar, a JSON Schema, or one of a list of terms (*.txt)
    #[arg(long, value_name = "FILE")]
    pub grammar: Option<PathBuf>,

    /// Answer with one or more terms of the --grammar list, each at most once
    #[arg(long, requires = "grammar")]
    pub distinct_terms: bool,

    /// Choose one token at a time under the grammar, as other engines do, and not whole terms
    #[arg(long, requires = "grammar")]
    pub plain_masking: bool,

    /// Let a reasoning model think freely for this many tokens before the grammar applies
    #[arg(long, value_name = "N", requires = "grammar")]
    pub thinking_budget: Option<u32>,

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

    /// The same seed gives the same answer; -1 draws one [default: -1]
    #[arg(long, value_name = "N", value_parser = seed, help_heading = SAMPLING)]
    seed: Option<i128>,

    /// Print one JSON object with the text, tokens, log-probabilities and statistics
    #[arg(long, help_heading = OUTPUT)]
    pub json: bool,

    /// After the text, list each token with its log-probability
    #[arg(long, help_heading = OUTPUT)]
    logprobs: bool,

    /// Also give the N likeliest tokens at each place
    #[arg(long, value_name = "N", help_heading = OUTPUT)]
    top_logprobs: Option<u32>,

    /// Also score the prompt's tokens, from the second on
    #[arg(long, help_heading = OUTPUT)]
    prompt_logprobs: bool,

    /// Keep the prompt's state on the disk, for later prompts that begin the same way
    #[arg(long, help_heading = OUTPUT)]
    keep_prefix: bool,

    /// No progress and no summary on stderr
    #[arg(short, long, help_heading = OUTPUT)]
    pub quiet: bool,

    #[command(flatten)]
    pub engine: EngineFlags,
}

impl Args {
    /// The request, apart from its grammar.
    pub fn request(&self, max_prompt_bytes: usize) -> Result<Request> {
        let top_logprobs = self.top_logprobs.unwrap_or(0);
        let params = Params {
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
                seed: self.seed.and_then(|seed| seed.try_into().ok()),
                ..SamplingOptions::default()
            },
            stop: self.stop.clone(),
            ignore_eos: self.ignore_eos,
            logprobs: self.logprobs || self.json || top_logprobs > 0,
            top_logprobs,
            prompt_logprobs: self.prompt_logprobs,
            ..Params::default()
        };
        Ok(Request {
            params,
            keep_prefix: self.keep_prefix,
            ..Request::new(self.prompt(max_prompt_bytes)?)
        })
    }

    fn prompt(&self, max_bytes: usize) -> Result<Prompt> {
        let text = match self.prompt.as_deref() {
            None if std::io::stdin().is_terminal() => {
                return Err(bad_input!("no prompt: give one as an argument, or - to read stdin"));
            }
            None | Some("-") if self.grammar.as_deref().is_some_and(input::is_stdin) => {
                return Err(bad_input!("the prompt and --grammar cannot both come from stdin"));
            }
            None | Some("-") => input::read_text(Path::new("-"), max_bytes)?,
            Some(text) => text.to_owned(),
        };
        if text.is_empty() {
            return Err(bad_input!("the prompt is empty"));
        }
        if self.raw {
            return Ok(Prompt::Raw(text));
        }
        let system = self.system.clone().map(|text| Message::new("system", text));
        Ok(Prompt::Chat(system.into_iter().chain([Message::new("user", text)]).collect()))
    }
}

fn seed(text: &str) -> Result<i128, String> {
    let seed = text.parse().ok().filter(|seed| (-1..=u64::MAX.into()).contains(seed));
    seed.ok_or_else(|| format!("expected a whole number from -1 to {}", u64::MAX))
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
