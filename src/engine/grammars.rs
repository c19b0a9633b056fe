//! The grammars of requests. A request that waits holds only a source, and its grammar is compiled
//! when it is admitted. So the queue's grammars never take the memory that the first in line needs.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::lookahead::CandidateCache;
use queuellm_base::memory::{Ledger, Reservation, Shortfall, system};
use queuellm_grammar::{self as grammar, Format, Grammar, GrammarError, Vocabulary};
use queuellm_text::Tokenizer;

/// How long loading a grammar waits for running requests to release memory.
const LOAD_PATIENCE: Duration = Duration::from_secs(5);
/// A source's own structures, and its entry in the table.
const SOURCE_BYTES: u64 = 512;

/// A grammar's text, shared by all who name or send the same one.
pub struct GrammarSource {
    id: String,
    format: Format,
    text: String,
    descriptions: String,
    /// Locked while it compiles, so that it does so once.
    compiled: Mutex<Weak<Grammar>>,
    need: Mutex<Need>,
    loaded: Mutex<Weak<LoadedGrammar>>,
    is_charged: AtomicBool,
    pub(crate) candidates: CandidateCache,
    memory: Reservation,
}

/// The free memory that it takes to compile a grammar and to run one request under it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Need {
    pub bytes: u64,
    /// Compiling stopped for lack of memory, so it may take more, or be invalid.
    pub is_lower_bound: bool,
}

impl GrammarSource {
    /// A hash of the format and the text.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Those of a schema, as lines for a prompt.
    pub fn descriptions(&self) -> &str {
        &self.descriptions
    }

    /// Its memory the first time, unless it is loaded, and nothing after that.
    pub(crate) fn charge_once(&self) -> u64 {
        let is_paid = self.is_charged.swap(true, Relaxed) || self.loaded.lock().strong_count() > 0;
        if is_paid { 0 } else { self.memory.bytes() }
    }

    /// What one more request needs now. A grammar that is compiled stays so while this is held.
    pub(crate) fn need_now(&self) -> (u64, Option<Arc<Grammar>>) {
        let grammar = self.compiled.try_lock().and_then(|compiled| compiled.upgrade());
        (grammar.as_deref().map_or(self.need.lock().bytes, Grammar::matcher_bytes), grammar)
    }

    /// What a request needs with nothing else running.
    pub(crate) fn need_alone(&self) -> Need {
        match self.loaded.lock().upgrade() {
            Some(loaded) => Need { bytes: loaded.grammar.matcher_bytes(), is_lower_bound: false },
            None => *self.need.lock(),
        }
    }
}

/// A grammar that stays compiled whether or not a request runs under it.
pub struct LoadedGrammar {
    pub source: Arc<GrammarSource>,
    pub grammar: Arc<Grammar>,
    all_loaded_bytes: Arc<AtomicU64>,
}

impl LoadedGrammar {
    pub fn memory_bytes(&self) -> u64 {
        self.grammar.memory_bytes() + self.source.text.len() as u64
    }
}

impl Drop for LoadedGrammar {
    fn drop(&mut self) {
        self.all_loaded_bytes.fetch_sub(self.memory_bytes(), Relaxed);
    }
}

pub struct Grammars {
    ledger: Arc<Ledger>,
    /// Built for the first grammar, and kept.
    vocabulary: Mutex<Option<Arc<Vocabulary>>>,
    sources: Mutex<HashMap<String, Weak<GrammarSource>>>,
    loaded_bytes: Arc<AtomicU64>,
}

impl Grammars {
    pub fn new(ledger: &Arc<Ledger>) -> Self {
        Self {
            ledger: Arc::clone(ledger),
            vocabulary: Mutex::default(),
            sources: Mutex::default(),
            loaded_bytes: Arc::default(),
        }
    }

    /// What is held even while no request runs.
    pub fn loaded_bytes(&self) -> u64 {
        self.loaded_bytes.load(Relaxed)
    }

    pub fn source(&self, format: Format, text: &str) -> Result<Arc<GrammarSource>, Shortfall> {
        let id = grammar::content_id(format, text);
        if let Some(known) = self.sources.lock().get(&id).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let size = text.len() as u64;
        let is_described = format == Format::JsonSchema && text.contains("\"description\"");
        let working = u64::from(is_described) * grammar::DESCRIBING_BYTES * size;
        let mut memory = self.ledger.reserve_soon(SOURCE_BYTES + size + working)?;
        let descriptions = if is_described { grammar::descriptions(text) } else { String::new() };
        memory.shrink(SOURCE_BYTES + size + descriptions.len() as u64);

        let mut sources = self.sources.lock();
        if let Some(known) = sources.get(&id).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let source = Arc::new(GrammarSource {
            id: id.clone(),
            format,
            text: text.to_owned(),
            descriptions,
            compiled: Mutex::default(),
            need: Mutex::new(Need { bytes: 0, is_lower_bound: true }),
            loaded: Mutex::default(),
            is_charged: AtomicBool::new(false),
            candidates: CandidateCache::default(),
            memory,
        });
        if sources.len() == sources.capacity() {
            sources.retain(|_, source| source.strong_count() > 0);
        }
        sources.insert(id, Arc::downgrade(&source));
        Ok(source)
    }

    /// Never waits for memory. Whatever the outcome, the source learns what it needs.
    pub fn compile(
        &self,
        source: &GrammarSource,
        tokenizer: &Tokenizer,
    ) -> Result<Arc<Grammar>, GrammarError> {
        let mut compiled = source.compiled.lock();
        if let Some(grammar) = compiled.upgrade() {
            return Ok(grammar);
        }
        let outcome = self.vocabulary(tokenizer).and_then(|vocabulary| {
            Grammar::compile(source.format, &source.text, &vocabulary, &self.ledger)
        });
        system::release_free_pages();
        let mut need = source.need.lock();
        match &outcome {
            Ok(grammar) => {
                *compiled = Arc::downgrade(grammar);
                let bytes =
                    grammar.peak_bytes().max(grammar.memory_bytes() + grammar.matcher_bytes());
                *need = Need { bytes, is_lower_bound: false };
            }
            Err(GrammarError::Memory(shortfall)) => need.bytes = need.bytes.max(shortfall.wanted),
            Err(_) => {}
        }
        outcome
    }

    /// Compiles a source that has not been yet, so that a bad one is refused before it waits in the
    /// queue. If there is no memory for that now, admission finds out.
    pub fn check(&self, source: &GrammarSource, tokenizer: &Tokenizer) -> Result<(), GrammarError> {
        if !source.need.lock().is_lower_bound {
            return Ok(());
        }
        match self.compile(source, tokenizer) {
            Ok(_) | Err(GrammarError::Memory(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// An amount that is enough, if one can be had without the memory to compile.
    pub fn bound(&self, source: &GrammarSource, tokenizer: &Tokenizer) -> Option<u64> {
        let vocabulary = self.vocabulary(tokenizer).ok()?;
        grammar::memory_need(source.format, &source.text, &vocabulary, &self.ledger).ok()
    }

    /// Waits a little for memory, unless it needs more than `most_bytes`, which will never be free.
    pub fn load(
        &self,
        source: Arc<GrammarSource>,
        tokenizer: &Tokenizer,
        most_bytes: u64,
    ) -> Result<Arc<LoadedGrammar>, GrammarError> {
        const MOST_WAITS: usize = 32;
        let mut outcome = self.compile(&source, tokenizer);
        for _ in 0..MOST_WAITS {
            let Err(GrammarError::Memory(Shortfall { wanted, .. })) = outcome else { break };
            if wanted > most_bytes {
                break;
            }
            drop(self.ledger.reserve_within(wanted, LOAD_PATIENCE)?);
            outcome = self.compile(&source, tokenizer);
        }
        let (grammar, mut known) = (outcome?, source.loaded.lock());
        Ok(known.upgrade().unwrap_or_else(|| {
            let (source, all_loaded_bytes) = (Arc::clone(&source), Arc::clone(&self.loaded_bytes));
            let loaded = Arc::new(LoadedGrammar { source, grammar, all_loaded_bytes });
            self.loaded_bytes.fetch_add(loaded.memory_bytes(), Relaxed);
            *known = Arc::downgrade(&loaded);
            loaded
        }))
    }

    fn vocabulary(&self, tokenizer: &Tokenizer) -> Result<Arc<Vocabulary>, GrammarError> {
        let mut built = self.vocabulary.lock();
        if let Some(vocabulary) = &*built {
            return Ok(Arc::clone(vocabulary));
        }
        let vocabulary = Vocabulary::new(tokenizer, &self.ledger)?;
        self.loaded_bytes.fetch_add(vocabulary.memory_bytes(), Relaxed);
        Ok(Arc::clone(built.insert(vocabulary)))
    }
}

/// Finds what grammars need before there is an engine, within the memory that the budget has left.
pub struct GrammarGauge {
    ledger: Arc<Ledger>,
    vocabulary: Result<Arc<Vocabulary>, GrammarError>,
}

impl GrammarGauge {
    pub fn new(tokenizer: &Tokenizer, free_bytes: u64) -> Self {
        let ledger = Ledger::new(free_bytes);
        Self { vocabulary: Vocabulary::new(tokenizer, &ledger), ledger }
    }

    /// For all of them loaded at once, with the vocabulary. An invalid one counts for nothing, since
    /// it is refused when it is loaded.
    pub fn need<'a>(&self, grammars: impl Iterator<Item = (Format, &'a str)>) -> Need {
        let vocabulary = match &self.vocabulary {
            Ok(vocabulary) => vocabulary,
            Err(GrammarError::Memory(Shortfall { wanted, .. })) => {
                return Need { bytes: *wanted, is_lower_bound: true };
            }
            Err(_) => return Need::default(),
        };
        let mut need = Need { bytes: vocabulary.memory_bytes(), is_lower_bound: false };
        for (format, text) in grammars {
            need.bytes += 2 * text.len() as u64;
            match grammar::memory_need(format, text, vocabulary, &self.ledger) {
                Ok(bytes) => need.bytes += bytes,
                Err(GrammarError::Memory(shortfall)) => {
                    need = Need { bytes: need.bytes + shortfall.wanted, is_lower_bound: true };
                }
                Err(_) => {}
            }
        }
        Need { bytes: need.bytes.max(vocabulary.peak_bytes), ..need }
    }
}
