//! Writes a Llama with random weights, for checking a machine that has no model and no network.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use half::bf16;
use serde_json::{Map, json};

use queuellm_base::disk;

pub const WEIGHTS: &str = "model.safetensors";

const HIDDEN: usize = 512;
const FEED_FORWARD: usize = 2048;
const HEAD_DIM: usize = 64;
const KV_HEADS: usize = 2;
/// A token for each byte.
const VOCAB: usize = 256;

const LAYER: [(&str, &[usize]); 9] = [
    ("input_layernorm", &[HIDDEN]),
    ("self_attn.q_proj", &[HIDDEN, HIDDEN]),
    ("self_attn.k_proj", &[KV_HEADS * HEAD_DIM, HIDDEN]),
    ("self_attn.v_proj", &[KV_HEADS * HEAD_DIM, HIDDEN]),
    ("self_attn.o_proj", &[HIDDEN, HIDDEN]),
    ("post_attention_layernorm", &[HIDDEN]),
    ("mlp.gate_proj", &[FEED_FORWARD, HIDDEN]),
    ("mlp.up_proj", &[FEED_FORWARD, HIDDEN]),
    ("mlp.down_proj", &[HIDDEN, FEED_FORWARD]),
];

/// Fills `folder` with a checkpoint of at least `bytes`, which is the same every time.
pub fn write(folder: &Path, bytes: u64) -> io::Result<()> {
    let layers = bytes.div_ceil(LAYER.iter().map(|(_, shape)| size(shape) as u64).sum());
    let config = json!({
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": HIDDEN,
        "intermediate_size": FEED_FORWARD,
        "num_attention_heads": HIDDEN / HEAD_DIM,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCAB,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": false,
    });
    fs::write(folder.join("config.json"), config.to_string())?;

    // The characters that byte-level BPE spells the bytes with.
    let letters = ('!'..='~').chain('¡'..='¬').chain('®'..='Ń');
    let vocab: Map<_, _> =
        letters.zip(0..).map(|(letter, id)| (letter.into(), json!(id))).collect();
    let tokenizer = json!({
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;

    let mut tensors = vec![("model.embed_tokens".to_owned(), &[VOCAB, HIDDEN][..])];
    for layer in 0..layers {
        tensors.extend(LAYER.map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape)));
    }
    tensors.push(("model.norm".into(), &[HIDDEN]));
    tensors.push(("lm_head".into(), &[VOCAB, HIDDEN]));
    write_weights(&File::create(folder.join(WEIGHTS))?, &tensors)
}

fn size(shape: &[usize]) -> usize {
    size_of::<bf16>() * shape.iter().product::<usize>()
}

fn write_weights(file: &File, tensors: &[(String, &[usize])]) -> io::Result<()> {
    let (mut header, mut offset) = (Map::new(), 0);
    for (name, shape) in tensors {
        let start = offset;
        offset += size(shape);
        let entry = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, offset]});
        header.insert(format!("{name}.weight"), entry);
    }
    let header = serde_json::to_vec(&header)?;
    disk::keep_uncached(file);
    let mut out = BufWriter::with_capacity(1 << 20, file);
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;

    // No weights repeat, so that a file system which shares or compresses blocks gains little.
    let mut state = 0x2545_f491_4f6c_dd1d_u64;
    for (_, shape) in tensors {
        if let [len] = shape {
            out.write_all(&bf16::ONE.to_le_bytes().repeat(*len))?;
            continue;
        }
        for _ in 0..size(shape) / size_of::<u64>() {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            // Four weights of either sign, from 1/128 up to 1/8.
            out.write_all(&(state & 0x81ff_81ff_81ff_81ff | 0x3c00_3c00_3c00_3c00).to_le_bytes())?;
        }
    }
    out.flush()?;
    disk::settle(file)
}
