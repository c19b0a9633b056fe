//! Grammar compiling and masking, beside llguidance, with a real vocabulary.
//!
//! `cargo bench --features bench --bench grammar [-- MODEL]`
#![allow(unsafe_code, reason = "an allocator that counts")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fmt::Write;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use queuellm_base::memory::Ledger;
use queuellm_formats::Checkpoint;
use queuellm_grammar::{Format, Grammar, Matcher, Vocabulary};
use queuellm_hub::resolve;
use queuellm_text::Tokenizer;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const RUNS: usize = 5;

const ITERATIVE: &str = r#"root ::= term (", " term)* ".""#;
const RIGHT_RECURSIVE: &str = r#"root ::= term (", " root | ".")"#;
const JSON: &str = r#"
root   ::= value
value  ::= (object | array | string | number | "true" | "false" | "null") ws
object ::= "{" ws (member ("," ws member)*)? "}"
member ::= string ws ":" ws value
array  ::= "[" ws (value ("," ws value)*)? "]"
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
ws     ::= [ \t\n]{0,20}
"#;
const SCHEMA: &str = r#"{"type": "array", "items": {"type": "object",
  "properties": {"name": {"type": "string"}, "depths": {"type": "array", "items": {"type": "number"}}},
  "required": ["name", "depths"], "additionalProperties": false}}"#;

struct Counting;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

fn count(freed: usize, allocated: usize) {
    let change = allocated.wrapping_sub(freed);
    let live = LIVE.fetch_add(change, Relaxed).wrapping_add(change);
    if live > PEAK.load(Relaxed) {
        PEAK.store(live, Relaxed);
    }
}

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(0, layout.size());
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(layout.size(), size);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout.size(), 0);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The result, the time, and the most that was allocated beyond what was before, in MB.
fn measure<T>(work: impl FnOnce() -> T) -> (T, Duration, f64) {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let start = Instant::now();
    let result = work();
    (result, start.elapsed(), (PEAK.load(Relaxed) - before) as f64 / 1e6)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Microseconds for each token: its mask, and then reading it.
fn walk(matcher: &mut Matcher, tokens: &[u32]) -> f64 {
    let start = Instant::now();
    for &token in tokens {
        assert!(black_box(matcher.mask(matcher.committed()).unwrap()).allows(token));
        matcher.commit(token).unwrap();
    }
    start.elapsed().as_secs_f64() * 1e6 / tokens.len() as f64
}

struct Bench {
    tokenizer: Tokenizer,
    vocabulary: Arc<Vocabulary>,
    ledger: Arc<Ledger>,
    seed: u64,
}

impl Bench {
    fn below(&mut self, bound: usize) -> usize {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.seed >> 33) as usize % bound
    }

    /// Distinct terms, each of one to four of the vocabulary's own words.
    fn terms(&mut self, count: usize) -> Vec<String> {
        let words: Vec<String> = (0..self.tokenizer.vocab_size() as u32)
            .filter_map(|token| {
                str::from_utf8(self.tokenizer.token_bytes(token)).ok()?.strip_prefix(' ')
            })
            .filter(|word| word.len() > 2 && word.chars().all(char::is_alphabetic))
            .map(String::from)
            .collect();
        let (mut terms, mut seen) = (Vec::new(), std::collections::HashSet::new());
        while terms.len() < count {
            let parts = (0..=self.below(4)).map(|_| words[self.below(words.len())].as_str());
            let term = parts.collect::<Vec<_>>().join(" ");
            if seen.insert(term.clone()) {
                terms.push(term);
            }
        }
        terms
    }

    fn list(&mut self, terms: &[String], count: usize) -> String {
        (0..count).map(|_| terms[self.below(terms.len())].as_str()).collect::<Vec<_>>().join(", ")
    }

    fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode_fragment(text).unwrap()
    }

    fn compile(&self, format: Format, source: &str) -> Arc<Grammar> {
        Grammar::compile(format, source, &self.vocabulary, &self.ledger).unwrap()
    }

    /// With its default slices, and its limits raised so that it takes the large lists.
    fn llguidance(&self) -> ParserFactory {
        let spelling = |token| {
            let marker: &[u8] = if self.tokenizer.is_control(token) { &[0xFF] } else { &[] };
            [marker, self.tokenizer.token_bytes(token)].concat()
        };
        let words: Vec<_> = (0..self.tokenizer.vocab_size() as u32).map(spelling).collect();
        let info = TokRxInfo::new(words.len() as u32, self.tokenizer.end_tokens()[0]);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words)));
        let mut factory = ParserFactory::new_simple(&tokens).unwrap();
        let limits = factory.quiet().limits_mut();
        (limits.initial_lexer_fuel, limits.step_lexer_fuel) = (1 << 40, 1 << 40);
        (limits.max_lexer_states, limits.max_grammar_size) = (1 << 30, 1 << 30);
        factory
    }

    /// Each run compiles afresh and walks one text, so no mask was seen in an earlier run.
    fn term_lists(&mut self) {
        println!(
            "\n| Terms | Engine | Compile, ms | Peak, MB | Mean token, µs |\n|---|---|---|---|---|"
        );
        let factory = self.llguidance();
        for count in [1000, 10_000, 100_000] {
            let terms = self.terms(count);
            let list = self.list(&terms, 1000);
            let tokens = self.encode(&list);
            let gbnf = format!("{ITERATIVE}\nterm ::= {}", alternatives(&terms));
            let lark = format!("start: TERM (\", \" TERM)* \".\"\nTERM: {}", alternatives(&terms));
            let ours = || {
                let (grammar, time, peak) = measure(|| self.compile(Format::Gbnf, &gbnf));
                [time.as_secs_f64() * 1e3, peak, walk(&mut grammar.matcher(), &tokens)]
            };
            let theirs = || {
                let grammar = TopLevelGrammar::from_lark(lark.clone());
                let (parser, time, peak) = measure(|| factory.create_parser(grammar));
                let mut matcher = llguidance::Matcher::new(parser);
                let start = Instant::now();
                for &token in &tokens {
                    assert!(matcher.compute_mask().unwrap().is_allowed(token));
                    matcher.consume_token(token).unwrap();
                }
                let mean = start.elapsed().as_secs_f64() * 1e6 / tokens.len() as f64;
                [time.as_secs_f64() * 1e3, peak, mean]
            };
            let runs: Vec<_> = (0..RUNS).map(|_| [ours(), theirs()]).collect();
            for (engine, name) in ["QueueLLM", "llguidance"].iter().enumerate() {
                let [compile, peak, mean] = [0, 1, 2]
                    .map(|figure| median(runs.iter().map(|run| run[engine][figure]).collect()));
                println!("| {count} | {name} | {compile:.0} | {peak:.1} | {mean:.1} |");
            }
        }
    }

    /// The text repeats a unit, so the same tokens are timed at both places.
    fn growth(&self, name: &str, format: Format, source: &str, opening: &str, unit: &str) {
        let grammar = self.compile(format, source);
        let (opening, unit) = (self.encode(opening), self.encode(unit));
        let [mut early, mut late] = [(); 2].map(|()| grammar.matcher());
        let go_to = |matcher: &mut Matcher, place: usize| {
            walk(matcher, &opening);
            walk(matcher, &unit.repeat(place.div_ceil(unit.len())));
        };
        go_to(&mut late, 100_000);
        let (mut at_early, mut at_late) = (Vec::new(), Vec::new());
        for _ in 0..41 {
            go_to(&mut early, 100);
            at_early.push(walk(&mut early, &unit));
            walk(&mut late, &unit);
            at_late.push(walk(&mut late, &unit));
            early = grammar.matcher();
        }
        let (early, late) = (median(at_early), median(at_late));
        println!("| {name} | {early:.2} | {late:.2} | {:.2} |", late / early);
    }

    /// What is allocated, against what the budget is told.
    fn memory(&self, name: &str, format: Format, source: &str, text: &str) {
        let tokens = self.encode(text);
        let before = LIVE.load(Relaxed);
        let (grammar, time, compiling) = measure(|| self.compile(format, source));
        let compiled = (LIVE.load(Relaxed) - before) as f64 / 1e6;
        let (mean, _, growth) = measure(|| walk(&mut grammar.matcher(), &tokens));
        let held = (grammar.memory_bytes() + grammar.matcher_bytes()) as f64 / 1e6;
        let reserved = grammar.peak_bytes() as f64 / 1e6;
        let (count, used, time) = (tokens.len(), compiled + growth, time.as_secs_f64() * 1e3);
        println!(
            "| {name} | {count} | {mean:.1} | {time:.0} | {compiling:.1} of {reserved:.1} | {used:.1} of {held:.1} |"
        );
    }
}

fn alternatives(terms: &[String]) -> String {
    format!("\"{}\"\n", terms.join("\" | \""))
}

fn records(terms: &[String]) -> String {
    let mut text = String::new();
    for (index, term) in terms.iter().enumerate() {
        write!(text, r#"{{"name": "{term}", "depths": [{index}, 2.5]}}, "#).unwrap();
    }
    text
}

fn main() {
    let model = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let path = resolve(model.as_deref().unwrap_or(DEFAULT_MODEL)).unwrap();
    let tokenizer = Tokenizer::load(Checkpoint::open(&path).unwrap().1).unwrap();
    let ledger = Ledger::new(u64::MAX);
    let vocabulary = Vocabulary::new(&tokenizer, &ledger).unwrap();
    println!("{} tokens, held in {:.1} MB", tokenizer.vocab_size(), ledger.promised() as f64 / 1e6);
    let mut bench = Bench { tokenizer, vocabulary, ledger, seed: 1 };
    bench.term_lists();

    let terms = bench.terms(100_000);
    let with_terms =
        |root: &str, count| format!("{root}\nterm ::= {}", alternatives(&terms[..count]));
    let unit = format!(", {}", bench.list(&terms, 30));
    println!("\n| Grammar | Token 100, µs | Token 100,000, µs | Ratio |\n|---|---|---|---|");
    for (name, root) in [("iterative", ITERATIVE), ("right-recursive", RIGHT_RECURSIVE)] {
        let name = format!("100,000 terms, {name}");
        bench.growth(&name, Format::Gbnf, &with_terms(root, 100_000), &terms[0], &unit);
    }
    bench.growth("JSON in GBNF", Format::Gbnf, JSON, "[", &records(&terms[..5]));
    bench.growth("JSON Schema", Format::JsonSchema, SCHEMA, "[", &records(&terms[..5]));

    println!(
        "\n| Grammar | Tokens | Mean token, µs | Compile, ms | Compiling, MB | Running, MB |\n|---|---|---|---|---|---|"
    );
    let (list, json) = (bench.list(&terms, 20_000), format!("[{}", records(&terms[..500])));
    let prose = terms[..80].join(" ");
    bench.memory("100,000 terms", Format::Gbnf, &with_terms(ITERATIVE, 100_000), &list);
    bench.memory("JSON in GBNF", Format::Gbnf, JSON, &json);
    bench.memory("JSON Schema", Format::JsonSchema, SCHEMA, &json);
    bench.memory("`[^,]{1,2000}`", Format::Gbnf, "root ::= [^,]{1,2000}", &prose);
    let bounded = r#"{"type": "string", "maxLength": 2000}"#;
    bench.memory(
        "A string with `maxLength` 2,000",
        Format::JsonSchema,
        bounded,
        &format!("\"{prose}"),
    );
    let sentence = format!("\"{}\"", terms[..3].join(" "));
    bench.memory(
        "A string with `maxLength` 80",
        Format::JsonSchema,
        &bounded.replace("2000", "80"),
        &sentence,
    );
    let link = r#"{"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083}"#;
    let path = format!(
        "\"https://example.org/{}",
        prose.replace(|it: char| !it.is_ascii_alphabetic(), "/")
    );
    bench.memory("A `uri` with `maxLength` 2,083", Format::JsonSchema, link, &path);
    let members = terms[..1000].iter().map(|term| format!("\"{term}\": 1"));
    let members = format!("{{{}}}", members.collect::<Vec<_>>().join(", "));
    bench.memory(
        "An object of 1,000 free keys",
        Format::JsonSchema,
        r#"{"type": "object"}"#,
        &members,
    );
    let declared =
        terms[..1000].iter().map(|term| (term.clone(), serde_json::json!({"type": "integer"})));
    let declared =
        serde_json::json!({"type": "object", "properties": serde_json::Map::from_iter(declared)});
    bench.memory("1,000 optional properties", Format::JsonSchema, &declared.to_string(), &members);
    let anywhere = with_terms(r#"root ::= [^.]* term ".""#, 100_000);
    bench.memory("Free text, then one of 100,000 terms", Format::Gbnf, &anywhere, &prose);
    let choices = serde_json::json!({"type": "array", "items": {"enum": terms[..10_000]}});
    let chosen = serde_json::json!(terms[..1000]).to_string().replace(',', ", ");
    bench.memory("An `enum` of 10,000 terms", Format::JsonSchema, &choices.to_string(), &chosen);
}
