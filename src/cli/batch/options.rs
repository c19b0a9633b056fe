//! The options that say what `batch` asks of each row or line. `plan --input` takes them too.

use std::path::PathBuf;

use clap::value_parser;

use crate::cli::generation::{Generation, SAMPLING, explain};
use crate::cli::grammar::GrammarFile;
use queuellm_base::disk::text::Encoding;
use queuellm_base::error::{Result, bad_input};
use queuellm_config::Settings;
use queuellm_engine::{Params, Prompt, Request};
use queuellm_jobs::batch::{Defaults, Options, RowOptions, Scope, Shard};
use queuellm_text::Message;

const TABLES: &str = "Tables";

#[derive(clap::Args, Default, PartialEq)]
pub struct InputOptions {
    /// What to ask of each row, with columns in braces: "Summarise: {text}" [default: the column
    /// `prompt` or `messages`]
    #[arg(long, value_name = "TEMPLATE", allow_hyphen_values = true, help_heading = TABLES)]
    prompt: Option<String>,

    /// Answer with the likeliest of these, and give each one's probability. `\,` is a comma in a choice
    #[arg(long, value_name = "A,B", allow_hyphen_values = true, help_heading = TABLES)]
    #[arg(conflicts_with_all = ["grammar", "samples"])]
    choices: Option<String>,

    /// That of an input which is neither UTF-8 nor UTF-16, such as windows-1252
    #[arg(long, value_name = "NAME", help_heading = TABLES)]
    encoding: Option<String>,

    /// Take only the first N rows or lines
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    limit: Option<u64>,

    /// Take only part I of N consecutive parts of the input, counted from 0
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,

    #[command(flatten)]
    pub generation: Generation,

    /// A GBNF grammar, a JSON Schema or a list of terms (*.txt), for every request that has none of its own
    #[arg(long, value_name = "FILE")]
    pub grammar: Option<PathBuf>,

    /// Answer with one or more terms of the --grammar list, each at most once
    #[arg(long, requires = "grammar")]
    distinct_terms: bool,

    /// Choose one token at a time under a grammar, as other engines do, and not whole terms
    #[arg(long)]
    plain_masking: bool,

    /// Let a reasoning model think freely for this many tokens before --grammar applies
    #[arg(long, value_name = "N", requires = "grammar")]
    thinking_budget: Option<u32>,

    /// Answer each request this many times. A table gives every answer, and the majority
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=128), help_heading = SAMPLING)]
    samples: Option<u8>,

    /// A request with no seed gets one made of this and its custom_id, or its row's prompt
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = SAMPLING)]
    seed: u64,
}

impl InputOptions {
    pub fn read_grammar(&self, settings: &Settings) -> Result<Option<GrammarFile<'_>>> {
        GrammarFile::read(self.grammar.as_deref(), self.distinct_terms, settings.model()?)
    }

    /// Makes every check that needs neither the input nor the model.
    pub fn resolve(&self, settings: &Settings, grammar: Option<&GrammarFile>) -> Result<Options> {
        let params = Params { plain_masking: self.plain_masking, ..self.generation.params() };
        let any = Request::new(Prompt::Chat(vec![Message::new("user", "")]));
        Request { params: params.clone(), ..any }.check_options().map_err(explain)?;
        let encoding = self.encoding.as_deref().map(|name| {
            Encoding::named(name).ok_or_else(|| {
                bad_input!("--encoding {name:?} is unknown; try windows-1252, shift_jis or gbk")
            })
        });
        let defaults = Defaults {
            model: settings.model()?.into(),
            max_tokens: settings.limits().default_max_tokens,
            grammar_id: grammar.map(GrammarFile::id),
            thinking_budget: self.thinking_budget,
            seed: self.seed,
            params,
            system: self.generation.system.clone(),
            samples: self.samples.map(usize::from),
            ..Defaults::default()
        };
        let rows = RowOptions {
            template: self.prompt.clone(),
            raw: self.generation.raw,
            choices: self.choices.as_deref().map_or(Ok(Vec::new()), choices)?,
            encoding: encoding.transpose()?,
            schema: grammar.and_then(GrammarFile::schema),
        };
        let scope = Scope { limit: self.limit, shard: self.shard, redo: false };
        Ok(Options { defaults, scope, rows })
    }

    /// For `plan` with no input, which takes only the grammar, and `--max-tokens` beside a prompt's size.
    pub fn check_unused(&self, has_prompt_size: bool) -> Result<()> {
        let (grammar, distinct_terms) = (self.grammar.clone(), self.distinct_terms);
        let mut allowed = Self { grammar, distinct_terms, ..Self::default() };
        allowed.generation.max_tokens = self.generation.max_tokens.filter(|_| has_prompt_size);
        if *self == allowed {
            return Ok(());
        }
        Err(bad_input!("the options of `batch`, such as --prompt and --max-tokens, need --input"))
    }
}

fn choices(list: &str) -> Result<Vec<String>> {
    // An argument cannot hold a zero byte.
    let list = list.replace("\\,", "\0");
    let choices = Vec::from_iter(list.split(',').map(|choice| choice.trim().replace('\0', ",")));
    if choices.len() < 2 || choices.iter().any(String::is_empty) {
        return Err(bad_input!("--choices takes two or more answers between commas, as in yes,no"));
    }
    match choices.iter().enumerate().find(|&(at, choice)| choices[..at].contains(choice)) {
        Some((_, choice)) => Err(bad_input!("--choices has {choice:?} twice")),
        None => Ok(choices),
    }
}
