//! The tokenizer's memory beside its stated bounds, and beside the `tokenizers` crate's own model.
//!
//! `cargo bench --features bench --bench text -- [MODEL]...`. Linux only.

use std::path::Path;
use std::time::Instant;

use queuellm_base::memory::system;
use queuellm_formats::{Checkpoint, TextSource};
use queuellm_hub::resolve;
use queuellm_text::{Message, Tokenizer};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const TEXT_BYTES: usize = 1_000_000;
/// Prose, then what costs most: one long word, a token for each byte, tags, a word for each
/// byte, and text that normalisers expand.
const REPEATED: [&str; 9] =
    ["The sky is blue. ", " ", "1", "<", "<1", "日", "한", "\u{1D160}", "\u{FDFA}<1<1<1<1<1<1<1<1"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    system::configure_allocator();
    let mut models: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    models.extend(models.is_empty().then(|| DEFAULT_MODEL.into()));
    for model in models {
        println!(
            "{model}\n{:24} {:>9} {:>9} {:>9} {:>9}",
            "", "ms", "peak MiB", "kept MiB", "bound MiB"
        );
        let path = resolve(&model)?;
        let source = match path.is_dir() {
            true => TextSource::Folder(path.clone()),
            false => Checkpoint::open(&path)?.1,
        };
        let tokenizer = measure("load", None, || Tokenizer::load(source))?;
        for unit in REPEATED {
            let content = format!("x{}x", unit.repeat(TEXT_BYTES / unit.len()));
            let bound = tokenizer.encoding_bytes(content.len());
            let messages = [Message::new("user", content)];
            let name = format!("1 MB of {}", unit.escape_default());
            if let Err(error) =
                measure(&name, Some(bound), || tokenizer.encode_chat(&messages, Default::default()))
            {
                println!("  refused: {error}");
            }
        }
        baseline(&path.join("tokenizer.json"));
    }
    Ok(())
}

fn baseline(file: &Path) {
    if file.exists() {
        let tokenizer =
            measure("tokenizers: load", None, || tokenizers::Tokenizer::from_file(file).unwrap());
        let prose = REPEATED[0].repeat(TEXT_BYTES / REPEATED[0].len());
        measure("tokenizers: 1 MB prose", None, || tokenizer.encode_fast(prose, false).unwrap());
    }
}

fn measure<T>(name: &str, bound: Option<u64>, work: impl FnOnce() -> T) -> T {
    system::release_free_pages();
    std::fs::write("/proc/self/clear_refs", "5").expect("this is Linux, which can reset the peak");
    let (before, start) = (system::resident_bytes(), Instant::now());
    let result = work();
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    let peak = system::peak_resident_bytes().saturating_sub(before);
    system::release_free_pages();
    let kept = system::resident_bytes().saturating_sub(before);
    let mib = |bytes: u64| format!("{:.1}", bytes as f64 / f64::from(1 << 20));
    let stated = bound.map(mib).unwrap_or_default();
    println!("{name:24.24} {milliseconds:9.0} {:>9} {:>9} {stated:>9}", mib(peak), mib(kept));
    assert!(bound.is_none_or(|bound| peak <= bound), "the bound does not hold");
    result
}
