//! The options of `run`, and the request that they describe.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use crate::cli::generation::{Generation, SAMPLING};
use crate::cli::input;
use queuellm_base::error::{Result, bad_input};
use queuellm_config::EngineFlags;
use queuellm_engine::{Params, Prompt, Request};
use queuellm_text::Message;

const OUTPUT: &str = "Output";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// What to answer. With `-`, or with none and a pipe, it is read from stdin
    prompt: Option<String>,

    #[command(flatten)]
    generation: Generation,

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
        let mut params = Params {
            logprobs: self.logprobs || self.json || top_logprobs > 0,
            top_logprobs,
            prompt_logprobs: self.prompt_logprobs,
            ..self.generation.params()
        };
        params.sampling.seed = self.seed.and_then(|seed| seed.try_into().ok());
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
        if self.generation.raw {
            return Ok(Prompt::Raw(text));
        }
        let system = self.generation.system.clone().map(|text| Message::new("system", text));
        Ok(Prompt::Chat(system.into_iter().chain([Message::new("user", text)]).collect()))
    }
}

fn seed(text: &str) -> Result<i128, String> {
    let seed = text.parse().ok().filter(|seed| (-1..=u64::MAX.into()).contains(seed));
    seed.ok_or_else(|| format!("expected a whole number from -1 to {}", u64::MAX))
}
