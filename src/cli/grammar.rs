//! `queuellm grammar`: tools for writing a grammar; and the `--grammar` of other commands.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use super::{input, output};
use queuellm_base::error::{Result, bad_input, failed};
use queuellm_base::show::quoted;
use queuellm_engine::{Engine, LoadedGrammar};
use queuellm_grammar::{self as grammar, Format, GrammarError, Verdict};

const MAX_TEXT_BYTES: usize = 16 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Compile a grammar and, given a text, say whether it is a complete match
    ///
    /// The status is 0 for a good grammar or a match, 1 for a rejected text, and 2 for a bad grammar.
    Check(CheckArgs),
}

#[derive(clap::Args)]
pub struct CheckArgs {
    /// GBNF, a JSON Schema (it starts with `{` or is named *.json), or a list of terms (*.txt); - is
    /// standard input
    file: PathBuf,
    /// The file is a list of terms, of which a text has one or more, each at most once
    #[arg(long)]
    distinct_terms: bool,
    /// A text to match as it is, final line end included; - is standard input
    #[arg(long, value_name = "FILE")]
    text_file: Option<PathBuf>,
}

pub fn run(Command::Check(args): Command) -> Result<ExitCode> {
    if input::is_stdin(&args.file) && args.text_file.as_deref().is_some_and(input::is_stdin) {
        return Err(bad_input!("the grammar and the text cannot both come from standard input"));
    }
    let (format, source) = input::read_grammar(&args.file)?;
    let format = if args.distinct_terms { distinct(&args.file, format, &source)? } else { format };
    let text = args.text_file.map(|path| input::read_text(&path, MAX_TEXT_BYTES)).transpose()?;
    let report = grammar::check(format, &source, text.as_deref()).map_err(|error| match error {
        GrammarError::Stuck(cause) => failed!("the text cannot be checked: {cause}"),
        error => bad_input!("{:?}: {error}", args.file),
    })?;
    for warning in &report.summary.warnings {
        output::note(format_args!("warning: {:?}: {warning}", args.file));
    }
    match (report.verdict, text) {
        (Some(Verdict::Mismatch(mismatch)), Some(text)) => {
            output::print_line(format_args!("no match: {}", mismatch.describe(&text)))?;
            return Ok(ExitCode::FAILURE);
        }
        (Some(Verdict::Repeat(offset)), Some(text)) => {
            let rest = quoted(&text[offset..]);
            output::print_line(format_args!("no match: a term is repeated, at {rest}"))?;
            return Ok(ExitCode::FAILURE);
        }
        (Some(_), _) => output::print_line("match")?,
        (None, _) => output::print_line(match (format, report.summary.rules) {
            (Format::JsonSchema | Format::Tools, _) => "ok: JSON Schema".into(),
            (Format::Gbnf, 1) => "ok: GBNF, 1 rule".into(),
            (Format::Gbnf, rules) => format!("ok: GBNF, {rules} rules"),
            (Format::Terms | Format::DistinctTerms, _) => {
                let count = BTreeSet::from_iter(grammar::list::terms(&source)).len();
                format!("ok: a list of {count} term{}", if count == 1 { "" } else { "s" })
            }
        })?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The format that `--distinct-terms` asks for, whatever the file's name.
fn distinct(path: &Path, format: Format, source: &str) -> Result<Format> {
    if format == Format::JsonSchema || source.contains("::=") {
        return Err(bad_input!(
            "--distinct-terms needs a list of terms, but {path:?} is a grammar"
        ));
    }
    Ok(Format::DistinctTerms)
}

/// What `--grammar` names.
pub struct GrammarFile<'a> {
    path: &'a Path,
    format: Format,
    source: Arc<str>,
}

impl<'a> GrammarFile<'a> {
    /// Finds a mistake in a small grammar before `model` is downloaded. `is_distinct` is `--distinct-terms`.
    pub fn read(path: Option<&'a Path>, is_distinct: bool, model: &str) -> Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let (format, source) = input::read_grammar(path)?;
        let format = if is_distinct { distinct(path, format, &source)? } else { format };
        if !Path::new(model).exists() {
            grammar::check_early(format, &source)
                .map_err(|error| bad_input!("{path:?}: {error}"))?;
        }
        Ok(Some(Self { path, format, source: source.into() }))
    }

    pub fn id(&self) -> String {
        grammar::content_id(self.format, &self.source)
    }

    pub fn schema(&self) -> Option<Arc<str>> {
        (self.format == Format::JsonSchema).then(|| Arc::clone(&self.source))
    }

    /// As an entry of [`queuellm_engine::EngineSettings::grammars`].
    pub fn setting(&self) -> (Format, Arc<str>) {
        (self.format, Arc::clone(&self.source))
    }

    pub fn load(self, engine: &Engine) -> Result<Arc<LoadedGrammar>> {
        let Self { path, format, source } = self;
        let loaded = engine
            .load_grammar(format, &source)
            .map_err(|error| bad_input!("{path:?}: {error}"))?;
        for warning in loaded.grammar.warnings() {
            output::note(format_args!("warning: {path:?}: {warning}"));
        }
        Ok(loaded)
    }
}
