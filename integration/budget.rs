//! The second promise: the peak resident set stays within `--memory`, and so does the page cache.

use serde_json::json;

use crate::support::{
    arg, copy_model, edit_json, fixture, json_of, long_model, model, output_and_peak_rss,
    random_deepseek, random_model, read_json, refusal, run_command, run_json, stderr_of, temp_dir,
};
use crate::weights::{Safetensors, random_quantised_models};

const MIB: u64 = 1 << 20;

/// The budget, in MiB, that a refusal recommends.
pub fn smallest_budget(model: &str, args: &[&str]) -> u64 {
    let output = run_command(model, args).arg("--memory=1MiB").output().unwrap();
    let message = stderr_of(&output);
    assert_eq!(output.status.code(), Some(2), "{message}");
    let named = message.split("the smallest that works is ").nth(1).expect(&message);
    named.trim().strip_suffix("MiB").unwrap().parse().unwrap()
}

/// A short source that takes over 20 MiB to run, since all of its options are open at once.
pub fn costly_grammar() -> String {
    let options = Vec::from_iter((0..20_000).map(|option| format!("[0-9]\"{option}\"")));
    format!("root ::= {}", options.join("|"))
}

/// Runs within a budget, and returns the bytes that decoding read for each pass.
fn run_within(budget: u64, model: &str, args: &[&str]) -> u64 {
    let mut command = run_command(model, args);
    let (output, peak) = output_and_peak_rss(command.arg(format!("--memory={budget}MiB")));
    let stats = &json_of(&output)["stats"];
    assert!(peak <= budget * MIB, "{peak} bytes in {budget} MiB with {args:?}");
    stats["decode_bytes_read"].as_u64().unwrap() / stats["decode_passes"].as_u64().unwrap().max(1)
}

#[test]
fn the_smallest_budget_works_and_spare_memory_saves_reads() {
    let folder = random_model(100 * MIB);
    let (model, args) = (arg(folder.path()), ["--max-tokens=3", "--ignore-eos", "--raw", "hello"]);
    let smallest = smallest_budget(model, &args);
    assert!(smallest < 68, "{smallest}");
    let too_small = run_command(model, &args).arg(format!("--memory={}MiB", smallest - 3)).output();
    assert_eq!(too_small.unwrap().status.code(), Some(2));

    let reads = [0, 80, 160].map(|spare| run_within(smallest + spare, model, &args));
    assert!(reads[0] > 90 * MIB && reads[1] < reads[0] - 30 * MIB && reads[2] == 0, "{reads:?}");
}

#[test]
fn the_smallest_budget_holds_the_tokenizers_crates_work() {
    let folder = copy_model("llama");
    let (model, path) = (arg(folder.path()), folder.path().join("tokenizer.json"));
    for name in ["unigram-bytes", "wordpiece", "bpe-lowercase"] {
        std::fs::copy(fixture(&format!("tokenizers/{name}/tokenizer.json")), &path).unwrap();
        for unit in ["<1", "한"] {
            let args = ["--raw", &unit.repeat(60_000 / unit.len())];
            let smallest = smallest_budget(model, &args);
            let mut command = run_command(model, &args);
            let (output, peak) =
                output_and_peak_rss(command.arg(format!("--memory={smallest}MiB")));
            assert!(peak <= smallest * MIB, "{name}, {unit}: {peak} bytes in {smallest} MiB");
            // The whole text was encoded, whether or not its tokens then fit.
            let message = stderr_of(&output);
            assert!(output.status.success() || message.contains("context of"), "{message}");
        }
    }
}

#[test]
fn a_tokenizer_too_large_for_the_budget_is_refused_before_it_is_loaded() {
    let folder = copy_model("llama");
    let mut tokenizer = read_json(&fixture("tokenizers/unigram/tokenizer.json"));
    let pieces = (0..200_000_u64).map(|index| json!([format!("{:x}", index << 24), -20.0]));
    tokenizer["model"]["vocab"].as_array_mut().unwrap().extend(pieces);
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let mut command = run_command(arg(folder.path()), &["--memory=128MiB", "hi"]);
    let (output, peak) = output_and_peak_rss(&mut command);
    let message = stderr_of(&output);
    assert!(message.contains("tokenizer.json") && message.contains("raise --memory"), "{message}");
    assert!(peak <= 128 * MIB, "{peak} bytes");
}

#[test]
fn the_smallest_budget_holds_the_grammar_too() {
    let (llama, folder) = (model("llama"), temp_dir());
    let sources = [r#"{"type":"object"}"#.into(), costly_grammar()];
    for source in sources {
        let path = folder.path().join("grammar");
        std::fs::write(&path, source).unwrap();
        let args = ["--max-tokens=6", "--grammar", arg(&path), "hi"];
        let smallest = smallest_budget(&llama, &args);
        run_within(smallest, &llama, &args);
        let mut too_small = run_command(&llama, &args);
        refusal(too_small.arg(format!("--memory={}MiB", smallest - 4)));
    }
}

#[test]
fn an_answer_with_no_limit_takes_its_memory_as_it_grows() {
    let folder = long_model();
    let (long, scores) = (arg(folder.path()), "--top-logprobs=20");
    let smallest = |limit: &[&str]| smallest_budget(long, &[limit, &[scores, "hi"]].concat());
    let open = smallest(&[]);
    assert!(open <= smallest(&["-n512"]) + 1 && open + 100 < smallest(&["-n1000000"]));

    // A grammar ends it, well past its first reservation.
    let grammar = folder.path().join("digits.gbnf");
    std::fs::write(&grammar, "root ::= [0-9]{1100}").unwrap();
    let args = ["--grammar", arg(&grammar), scores, "--temperature=1", "--seed=1", "hi"];
    let budget = smallest_budget(long, &args) + 1;
    let mut command = run_command(long, &args);
    command.args([&format!("--memory={budget}MiB"), "--draft-nodes=8"]);
    let (output, peak) = output_and_peak_rss(&mut command);
    let expected = run_json(long, &[&args[..], &["-n2000", "--no-speculation"]].concat());
    assert_eq!(json_of(&output)["top_logprobs"], expected["top_logprobs"]);
    assert!(peak <= budget * MIB && expected["finish_reason"] == "stop");
}

#[test]
fn scoring_a_long_prompt_takes_pins_back() {
    let folder = random_model(30 * MIB);
    let prompt = "the sky is blue. ".repeat(60);
    let args = ["--max-tokens=2", "--prompt-logprobs", "--top-logprobs=20", &prompt];
    let smallest = smallest_budget(arg(folder.path()), &args);
    for spare in [0, 24] {
        run_within(smallest + spare, arg(folder.path()), &args);
    }
}

#[test]
fn a_draft_and_its_trees_stay_within_the_budget() {
    let (folder, draft) = (random_model(40 * MIB), random_model(MIB));
    let trees = ["--draft", arg(draft.path()), "--draft-nodes=400"];
    let args = [&trees[..], &["--max-tokens=6", "--ignore-eos", "hi"]].concat();
    let smallest = smallest_budget(arg(folder.path()), &args);
    for spare in [0, 10] {
        run_within(smallest + spare, arg(folder.path()), &args);
    }
}

#[test]
fn experts_and_latent_attention_stay_within_the_budget() {
    let (folder, prompt) = (random_deepseek(), "the sky is blue. ".repeat(12));
    let model = arg(folder.path());
    let draft = crate::support::model("deepseek_v3");
    let args = ["--max-tokens=3", "--ignore-eos", "--draft", &draft, "--draft-nodes=24", &prompt];
    let smallest = smallest_budget(model, &args);
    assert!(smallest < 80, "{smallest}");
    for spare in [0, 24] {
        run_within(smallest + spare, model, &args);
    }
}

#[test]
fn scaled_residuals_and_layers_that_differ_stay_within_the_budget() {
    let prompt = "the sky is blue. ".repeat(40);
    for model in crate::same_answer::VARIED.iter().map(|name| model(name)) {
        let args = ["--max-tokens=3", "--draft", &model, "--draft-nodes=24", &prompt];
        run_within(smallest_budget(&model, &args), &model, &args);
    }
}

#[test]
fn an_ngram_table_of_128_gb_costs_no_memory_and_a_block_for_each_row() {
    const HEADS: u64 = 4;
    const HEAD_ROWS: u64 = 1_000_000_000;
    const HEAD_BYTES: u64 = 32 * HEAD_ROWS;
    let (small, folder) = (model("qwen4_exp"), copy_model("qwen4_exp"));
    edit_json(&folder.path().join("config.json"), |config| {
        config["text_config"]["ngram_vocab_size_base"] = json!(HEAD_ROWS - 1000);
    });
    // More shards follow its three, in a hole at the end of the file.
    let path = folder.path().join("model.safetensors");
    let start = std::fs::metadata(&path).unwrap().len();
    Safetensors::edit(folder.path(), |file| {
        file.header.retain(|name, _| !name.contains("ngram_heads"));
        let table = "model.language_model.layers.2.ple.ple_embedding.ngram_embedding";
        for head in 0..HEADS {
            let offsets = [head, head + 1].map(|heads| start + heads * HEAD_BYTES);
            let entry =
                json!({"dtype": "F8_E4M3", "shape": [HEAD_ROWS, 32], "data_offsets": offsets});
            file.header.insert(format!("{table}.shard_{}.weight", 3 + head), entry);
        }
    });
    let header = u64::from_le_bytes(*std::fs::read(&path).unwrap().first_chunk().unwrap());
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.set_len(8 + header + start + HEADS * HEAD_BYTES).unwrap();

    let prompt = "the sky is blue. ".repeat(20);
    let args = ["--max-tokens=20", "--temperature=0", "--ignore-eos", "--no-speculation", &prompt];
    let (huge, smallest) = (arg(folder.path()), smallest_budget(&small, &args));
    assert!(smallest_budget(huge, &args) <= smallest + 1);
    run_within(smallest + 1, huge, &args);
    // Everything else is resident. A row may straddle two blocks.
    let read = run_within(smallest + 64, huge, &args);
    assert!((HEADS * 4096..=2 * HEADS * 4096).contains(&read), "{read}");
}

#[test]
fn fp8_mlx_and_mxfp4_stay_within_the_budget_as_target_and_as_draft() {
    let [fp8, mlx, fp4] = random_quantised_models(12 * MIB);
    for (target, draft) in [(&fp8, &mlx), (&mlx, &fp8), (&fp4, &fp4)] {
        let args = [
            "--max-tokens=3",
            "--ignore-eos",
            "--draft",
            arg(draft.path()),
            "--draft-nodes=16",
            "hi",
        ];
        let smallest = smallest_budget(arg(target.path()), &args);
        run_within(smallest + 4, arg(target.path()), &args);
    }
}

#[test]
fn spare_memory_pins_the_trunk_and_then_caches_experts() {
    /// Three experts in each of two layers, a quarter of them all.
    const ROUTED: u64 = 9 * MIB;
    const TRUNK: u64 = 39 * MIB;
    let folder = random_deepseek();
    let model = arg(folder.path());
    let sampled = ["--temperature=5", "--seed=1", "--max-tokens=12", "--ignore-eos"];
    let prompt = "the quick brown fox jumps over the lazy dog";
    let args = [&sampled[..], &["--no-speculation", "--read-ahead=1KiB", "--raw", prompt]].concat();
    let smallest = smallest_budget(model, &args);
    let reads = [0, 42, 58, 90].map(|spare| run_within(smallest + spare, model, &args));
    // What is read ahead when the run ends is counted too.
    assert!(reads[0] > TRUNK && reads[0] < TRUNK + ROUTED * 115 / 100 + MIB, "{reads:?}");
    assert!(reads[1] > ROUTED / 3 && reads[1] <= ROUTED, "{reads:?}");
    assert!(reads[2] < reads[1] * 2 / 3 && reads[3] < ROUTED / 10, "{reads:?}");
}

#[test]
fn a_large_grammar_stays_within_the_budget() {
    let folder = temp_dir();
    let grammar = folder.path().join("terms.gbnf");
    let terms: Vec<_> = (0..20_000u64).map(|n| format!("\"term {}\"", n * 7919)).collect();
    let source = format!("root ::= term (\", \" term)*\nterm ::= {}", terms.join(" | "));
    std::fs::write(&grammar, source).unwrap();
    let args =
        ["--grammar", arg(&grammar), "--max-tokens=60", "--ignore-eos", "--draft-nodes=32", "hi"];
    run_within(96, &model("llama"), &args);
}

#[test]
#[allow(unsafe_code, reason = "std cannot see the page cache")]
fn streaming_leaves_the_weights_out_of_the_page_cache() {
    let folder = random_model(60 * MIB);
    let file = std::fs::File::open(folder.path().join("model.safetensors")).unwrap();
    // SAFETY: the mapping is never read, and the file is this test's own.
    let map = unsafe { memmap2::Mmap::map(&file) }.unwrap();
    // SAFETY: sysconf takes an integer and has no effects.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let cached_share = || {
        let mut pages = vec![0u8; map.len().div_ceil(page_bytes)];
        let (start, out) = (map.as_ptr() as _, pages.as_mut_ptr().cast());
        // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
        let status = unsafe { libc::mincore(start, map.len(), out) };
        assert_eq!(status, 0);
        pages.iter().filter(|page| *page & 1 == 1).count() as f64 / pages.len() as f64
    };
    assert!(cached_share() > 0.5, "a file that was just written is cached");
    #[cfg(target_os = "macos")]
    // SAFETY: the range is mapped, and its pages are as the file has them.
    unsafe {
        libc::msync(map.as_ptr() as _, map.len(), libc::MS_INVALIDATE)
    };
    #[cfg(target_os = "linux")]
    // SAFETY: the descriptor is open, and advice touches no memory.
    unsafe {
        libc::posix_fadvise(std::os::fd::AsRawFd::as_raw_fd(&file), 0, 0, libc::POSIX_FADV_DONTNEED)
    };
    for io in ["--io=auto", "--io=buffered"] {
        let (model, args) = (arg(folder.path()), [io, "--max-tokens=2", "--raw", "hi"]);
        run_within(smallest_budget(model, &args) + 16, model, &args);
        assert!(cached_share() < 0.02, "{io} left {} cached", cached_share());
    }
}
