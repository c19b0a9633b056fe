//! What the targets in `fuzz/` do with an input. A panic is a finding.

use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use queuellm_backend::KvType;
use queuellm_backend::cpu::Cpu;
use queuellm_base::disk::DiskFile;
use queuellm_base::error::{Error, Result};
use queuellm_base::memory::{GIB, Ledger, MIB};
use queuellm_grammar::{self as grammar, Format, Grammar, TokenKind, Verdict, Vocabulary};
use queuellm_jobs::journal::{self, Journal, Problem};
use queuellm_jobs::log::Log;
use queuellm_models::{ModelBuilder, ModelSpec};
use queuellm_text::{ChatOptions, Message, Template, TokenId, Tokenizer};

/// A GGUF file. One of even length is padded with zeros, which stand for its tensors.
///
/// It is refused in one line, or else every band lies in the file, and its tokenizer and template run.
pub fn gguf(input: &[u8]) {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    let size = (input.len() as u64).max(if input.len().is_multiple_of(2) { 2 * MIB } else { 0 });
    let written = DiskFile::open_with(file.path(), std::fs::File::options().write(true));
    written.and_then(|it| it.write(0, input).and_then(|()| it.set_size(size))).expect("room");

    let open = || -> Result<()> {
        let (spec, text) = ModelSpec::open(file.path())?;
        let plan = ModelBuilder::exact(Rc::new(Cpu::new(1, None)?), spec, KvType::F16).plan;
        for (extent, _) in plan.bands.iter().flat_map(|band| band.with_offsets()) {
            assert!(extent.file == 0 && extent.offset + extent.len as u64 <= size);
        }
        let tokenizer = Tokenizer::load(text)?;
        let content = "Hello, <|im_end|> 世界 42\n".to_owned();
        for token in tokenizer.encode_raw(&content)? {
            tokenizer.token_bytes(token);
        }
        tokenizer.encode_chat(&[Message::new("user", content)], ChatOptions::default()).map(drop)
    };
    match open() {
        Ok(()) => {}
        Err(Error::Input(message)) => assert_one_line(&message),
        Err(other) => panic!("not reported as bad input: {other}"),
    }
}

const END: TokenId = 256;
const WORDS: [&str; 4] = ["ab", "\", \"", "é", "12"];
static VOCABULARY: LazyLock<Arc<Vocabulary>> = LazyLock::new(|| {
    let bytes: Vec<_> = (0..=u8::MAX).collect();
    let mut tokens: Vec<_> = bytes.chunks(1).map(|byte| (byte, TokenKind::Text)).collect();
    tokens.extend([(&b"<end>"[..], TokenKind::End), (b"<think>", TokenKind::Control)]);
    tokens.extend(WORDS.map(|word| (word.as_bytes(), TokenKind::Text)));
    Vocabulary::from_tokens(tokens.into_iter(), &Ledger::new(GIB)).expect("it fits")
});

/// A JSON Schema, a zero byte, and bytes that each choose among the allowed bytes.
///
/// The schema is refused in one line, or else it has no dead end, and a whole text is JSON that
/// `grammar check` accepts.
pub fn schema(input: &[u8]) {
    let (source, choices) =
        input.split_at(input.iter().position(|&it| it == 0).unwrap_or(input.len()));
    let (source, ledger) = (String::from_utf8_lossy(source), Ledger::new(8 * MIB));
    let grammar = match Grammar::compile(Format::JsonSchema, &source, &VOCABULARY, &ledger) {
        Ok(grammar) => grammar,
        Err(refusal) => return assert_one_line(&refusal.to_string()),
    };
    let (mut matcher, mut text) = (grammar.matcher(), Vec::new());
    for choice in choices.iter().chain(input).take(100) {
        let mask = matcher.mask(matcher.committed()).expect("a way on");
        let bytes: Vec<_> = (0..=u8::MAX).filter(|&byte| mask.allows(byte.into())).collect();
        let Some(&byte) = bytes.iter().cycle().nth(usize::from(*choice)) else { break };
        matcher.commit(byte.into()).expect("what the mask allows");
        text.push(byte);
    }
    if matcher.is_complete(matcher.committed()) {
        let text = String::from_utf8(text).expect("UTF-8");
        serde_json::from_str::<serde_json::Value>(&text).expect("JSON");
        let report = grammar::check(Format::JsonSchema, &source, Some(&text)).expect("it compiled");
        assert_eq!(report.verdict, Some(Verdict::Match), "{text}");
    }
}

/// A grammar, a zero byte and a text.
///
/// The grammar is refused in one line, or else its masks agree with its commits at every token, and
/// with `grammar check` on whether the text matches.
pub fn gbnf(input: &[u8]) {
    let input = String::from_utf8_lossy(input);
    let (source, text) = input.split_once('\0').unwrap_or((&input, ""));
    let grammar = match Grammar::compile(Format::Gbnf, source, &VOCABULARY, &Ledger::new(GIB / 2)) {
        Ok(grammar) => grammar,
        Err(refusal) => return assert_one_line(&refusal.to_string()),
    };
    let (mut matcher, mut rest) = (grammar.matcher(), text.as_bytes());
    let is_match = loop {
        // A dead end, or beyond the limit on work.
        let Ok(mask) = matcher.mask(matcher.committed()) else { return };
        matcher.forced_bytes(matcher.committed(), 8);
        let word = (END + 2..).zip(WORDS).find(|(_, word)| rest.starts_with(word.as_bytes()));
        let (token, len) = match (word, rest.first()) {
            (Some((token, word)), _) => (token, word.len()),
            (None, Some(&byte)) => (byte.into(), 1),
            (None, None) => break mask.allows(END),
        };
        match matcher.commit(token) {
            Ok(()) => assert!(mask.allows(token)),
            Err(error) if mask.allows(token) => {
                return assert!(!error.to_string().contains("allow"));
            }
            Err(_) => break false,
        }
        rest = &rest[len..];
    };
    if let Ok(report) = grammar::check(Format::Gbnf, source, Some(text)) {
        assert_eq!(report.verdict == Some(Verdict::Match), is_match);
    }
}

/// Adds the checksums, which no fuzzer could guess. A line that starts with `!` gets none.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for line in input.split_inclusive(|&byte| byte == b'\n') {
        if let (false, Some(json)) = (line.starts_with(b"!"), line.strip_suffix(b"\n")) {
            bytes.extend(journal::format::checksum(json, bytes.len() as u64).bytes());
        }
        bytes.extend(line.strip_prefix(b"!").unwrap_or(line));
    }
    bytes
}

/// A batch's log without its checksums.
///
/// It is refused and left as it is, or else it loses at most its tail. Each of its journals is then
/// refused or gives a request, and is the same after a compaction.
pub fn log(input: &[u8]) {
    let (bytes, folder) = (with_checksums(input), tempfile::tempdir().expect("a temporary folder"));
    let path = folder.path().join("lines.log");
    std::fs::write(&path, &bytes).expect("room");
    let opened = Log::open(&path, usize::MAX);
    let left = std::fs::read(&path).expect("it is still there");
    let mut log = match opened {
        Ok(log) => log.expect("it exists"),
        Err(refusal) => {
            assert!(matches!(refusal.problem, Problem::Damaged(_) | Problem::Newer(_)));
            return assert!(left == bytes);
        }
    };
    assert!(bytes.starts_with(&left));
    let keys = Vec::from_iter(log.keys());
    let counts = |log: &mut Log| {
        Vec::from_iter(keys.iter().map(|&key| {
            let found = log.find(key).ok().flatten()?;
            log.request(&found).expect("what is found gives a request");
            Some((found.summary.scores, found.summary.tokens))
        }))
    };
    let before = counts(&mut log);
    // JSON that was written tersely may be too long for a line once it is written in full.
    if log.compact(log.date()).is_ok() {
        assert_eq!((counts(&mut log), log.keys().len()), (before, keys.len()));
    }
}

/// A journal without its checksums.
///
/// It is refused and left as it is, or else it loses at most its tail and gives a request.
pub fn journal(input: &[u8]) {
    let bytes = with_checksums(input);
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, &bytes).expect("room");
    let opened = Journal::open(file.path());
    let left = std::fs::read(&file).expect("it is still there");
    let journal = match opened {
        Ok(journal) => journal.expect("it exists"),
        Err(refusal) => {
            assert!(matches!(refusal.problem, Problem::Damaged(_) | Problem::Newer(_)));
            return assert!(left == bytes);
        }
    };
    let summary = journal.summary();
    assert!(bytes.starts_with(&left) && left.len() as u64 >= summary.bytes);
    assert!(summary.request_bytes() >= 4 * u64::from(summary.opening.prompt_tokens));
    journal.request().expect("what opens gives a request");
    let (mut reader, mut tokens) = (journal.reader(), 0);
    while reader.is_before(summary.bytes) {
        for record in reader.read(summary.bytes, |_| true).expect("what opens can be replayed") {
            if let journal::Record::Tokens(more) = record {
                tokens += more.len();
            }
        }
    }
    assert_eq!(tokens, summary.tokens);
}

/// A chat template. It renders a conversation within its limits, or is refused in one line.
pub fn template(input: &[u8]) {
    let turns = [("system", "Be brief."), ("user", "Hé"), ("assistant", "<think>a</think> b")];
    let messages = turns.map(|(role, text)| Message::new(role, text));
    let options = ChatOptions { thinking: Some(true), ..ChatOptions::default() };
    let template = Template::compile(&String::from_utf8_lossy(input), Vec::new());
    match template.and_then(|template| template.render(messages.into(), options)) {
        Ok(text) => assert!(text.len() as u64 <= 2 * MIB),
        Err(refusal) => assert_one_line(&refusal.to_string()),
    }
}

fn assert_one_line(message: &str) {
    assert!(message.len() < 4000 && !message.contains(char::is_control), "{message:?}");
}

#[test]
fn the_seeds_and_what_fuzzing_has_found_pass() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/inputs");
    let targets: [fn(&[u8]); 6] = [gguf, gbnf, journal, log, schema, template];
    for (name, target) in
        ["gguf", "gbnf", "journal", "log", "schema", "template"].into_iter().zip(targets)
    {
        for entry in root.join(name).read_dir().unwrap().map(Result::unwrap) {
            eprintln!("{:?}", entry.path());
            target(&std::fs::read(entry.path()).unwrap());
        }
    }
}
