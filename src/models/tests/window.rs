//! The sliding window that GGUF files of the first Mistral leave out.

use std::io::Write;

use tempfile::NamedTempFile;

use super::open;

/// A sparse GGUF of one layer with Mistral-7B's widths. `changes` replace or add keys.
fn mistral(tokenizer: &str, theta: f32, changes: &[(&str, u32)]) -> NamedTempFile {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let pair =
        |key: &str, kind: u32, value: &[u8]| [&text(key), &kind.to_le_bytes()[..], value].concat();
    let mut counts = std::collections::BTreeMap::from([
        ("block_count", 1),
        ("context_length", 32768),
        ("embedding_length", 4096),
        ("feed_forward_length", 14336),
        ("attention.head_count", 32),
        ("attention.head_count_kv", 8),
    ]);
    counts.extend(changes.iter().copied());
    let mut pairs = vec![
        pair("general.architecture", 8, &text("llama")),
        pair("tokenizer.ggml.model", 8, &text(tokenizer)),
        pair("llama.rope.freq_base", 6, &theta.to_le_bytes()),
        pair("llama.attention.layer_norm_rms_epsilon", 6, &1e-5f32.to_le_bytes()),
    ];
    pairs.extend(counts.iter().map(|(key, n)| pair(&format!("llama.{key}"), 4, &n.to_le_bytes())));
    let wide = u64::from(counts["feed_forward_length"]);
    let tensors: [(&str, &[u64]); 11] = [
        ("token_embd", &[4096, 32000]),
        ("output_norm", &[4096]),
        ("blk.0.attn_norm", &[4096]),
        ("blk.0.ffn_norm", &[4096]),
        ("blk.0.attn_q", &[4096, 4096]),
        ("blk.0.attn_k", &[4096, 1024]),
        ("blk.0.attn_v", &[4096, 1024]),
        ("blk.0.attn_output", &[4096, 4096]),
        ("blk.0.ffn_gate", &[4096, wide]),
        ("blk.0.ffn_up", &[4096, wide]),
        ("blk.0.ffn_down", &[wide, 4096]),
    ];
    let lengths = [tensors.len(), pairs.len()].map(|count| (count as u64).to_le_bytes());
    let mut header = [&b"GGUF\x03\0\0\0"[..], &lengths.concat(), &pairs.concat()].concat();
    let mut offset = 0u64;
    for (name, shape) in tensors {
        header.extend(text(&format!("{name}.weight")));
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().flat_map(|size| size.to_le_bytes()));
        header.extend([&0u32.to_le_bytes()[..], &offset.to_le_bytes()].concat());
        offset += 4 * shape.iter().product::<u64>();
    }
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(&header).unwrap();
    file.as_file().set_len(header.len().next_multiple_of(32) as u64 + offset).unwrap();
    file
}

#[test]
fn only_the_first_mistral_is_given_a_window() {
    for (tokenizer, theta, changes, window) in [
        ("llama", 1e4, &[][..], Some(4096)),
        ("llama", 1e4, &[("context_length", 8192)], Some(4096)),
        ("llama", 1e6, &[], None),
        ("gpt2", 1e4, &[], None),
        ("llama", 1e4, &[("feed_forward_length", 11008)], None),
        ("llama", 1e4, &[("context_length", 4096)], None),
        ("llama", 1e4, &[("attention.sliding_window", 0)], None),
        ("llama", 1e4, &[("attention.sliding_window", 512)], Some(512)),
    ] {
        let windows = open(mistral(tokenizer, theta, changes).path()).windows();
        assert_eq!(windows, [window], "{tokenizer} {theta} {changes:?}");
    }
}

/// Prefixes that were stored without the window must not be reused with it.
#[test]
fn a_supplied_window_is_named_for_the_numerics_id() {
    for (theta, correction) in [(1e4, Some("window4096")), (1e6, None)] {
        let config = open(mistral("llama", theta, &[]).path()).config;
        assert_eq!(config.correction.as_deref(), correction);
    }
}
