//! DeepSeek-V4 and V4.1. V4's reference is long enough for two pools of 128 to close, and for an indexer to keep
//! 5 of 65 entries.

use super::ablations::*;
use super::*;
use crate::tests::{fixture, refusal};
use crate::tiles::Tiling;
use crate::{Batch, Capacity, Workspace};
use queuellm_cache::{LayerCaches, OpenPages, Slots, Tile};

const V4: &str = "deepseek_v4";
const V41: &str = "deepseek_v41";

#[test]
fn deepseek_v4_under_its_own_names_and_those_of_transformers() {
    check_forms(V4, &["deepseek_v4.gguf", "deepseek_v4.saved"], FLOAT);
}

#[test]
fn deepseek_v4_in_fp8_with_mxfp4_experts() {
    check_forms("deepseek_v4-fp8", &["deepseek_v4-fp8.gguf", "deepseek_v4-fp8.mlx"], QUANTIZED);
}

#[test]
fn deepseek_v4_without_one_of_its_settings_is_far_from_its_reference() {
    let changes = json!([
        {"sliding_window": 20}, {"index_topk": 6}, {"index_topk": 512}, {"qk_rope_head_dim": 12},
        {"rope_theta": 300}, {"compress_rope_theta": 50}, {"rope_scaling": null},
        {"hc_sinkhorn_iters": 1}, {"hc_eps": 1e-6}, {"swiglu_limit": 0}, {"routed_scaling_factor": 1},
    ]);
    let cases = changes.as_array().unwrap().iter().map(|change| json!([V4, change]));
    assert_each_change_is_far(&cases.collect());
}

#[test]
fn deepseek_v4_with_a_part_that_does_nothing_is_far_from_its_reference() {
    let cases = [
        (-1000.0, "attn_sink"),
        (1.0, "q_norm.weight kv_norm.weight 1.attn.compressor.norm.weight"),
        (1.0, "2.attn.compressor.norm.weight indexer.compressor.norm.weight weights_proj.weight"),
        (0.0, "1.attn.compressor.ape 2.attn.compressor.ape indexer.compressor.ape"),
        (0.0, "2.attn.compressor.wgate.weight indexer.compressor.wgate.weight"),
        (0.0, "hc_attn_base hc_ffn_base hc_head_base hc_attn_fn hc_ffn_fn hc_head_fn"),
        (1.0, "hc_attn_scale hc_ffn_scale hc_head_scale"),
        (0.0, "tid2eid gate.bias 0.ffn.gate.weight shared_experts.w2.weight"),
    ];
    assert_far(cases.into_iter().flat_map(|(value, endings)| {
        endings.split(' ').map(move |ending| {
            (ending.to_owned(), worst_error(V4, with_constant(V4, ending, value).path()))
        })
    }));
}

#[test]
fn a_table_that_names_no_expert_is_refused() {
    let folder = with_constant(V4, "1.ffn.gate.tid2eid", -1.0);
    let cpu = Rc::new(Cpu::new(1, None).unwrap());
    let builder = ModelBuilder::exact(cpu, open(folder.path()), KvType::F16);
    let files = Arc::new(WeightFiles::of(&builder.checkpoint, IoChoice::Auto, None).unwrap());
    let outcome = builder.build(&files, builder.load_resident(&files).unwrap());
    let message = outcome.err().unwrap().to_string();
    assert!(
        message.contains("model.safetensors") && message.contains("token 0 to an"),
        "{message}"
    );
}

/// What was done, to which mixture, and for which of its experts.
type Event = (&'static str, usize, Vec<usize>);

/// Notes each expert that is expected or requested, in order.
struct Watched {
    weights: queuellm_io::Resident<<Cpu as Backend>::Buffer>,
    events: Rc<std::cell::RefCell<Vec<Event>>>,
}

impl queuellm_io::BandSource<<Cpu as Backend>::Buffer> for Watched {
    fn visit(
        &self,
        band: usize,
        visit: &mut dyn FnMut(&<Cpu as Backend>::Buffer, usize) -> queuellm_base::error::Result<()>,
    ) -> queuellm_base::error::Result<()> {
        self.weights.visit(band, visit)
    }

    fn peek(
        &self,
        band: usize,
        bytes: std::ops::Range<usize>,
        visit: &mut dyn FnMut(&[u8]),
    ) -> queuellm_base::error::Result<()> {
        self.weights.peek(band, bytes, visit)
    }

    fn request_experts(&self, mixture: usize, _rows: usize, demands: &[queuellm_io::Demand]) {
        let experts = demands.iter().map(|demand| demand.expert).collect();
        self.events.borrow_mut().push(("requested", mixture, experts));
    }

    fn expect_experts(&self, guesses: &[queuellm_io::Guess]) {
        let experts = guesses.iter().map(|guess| guess.expert).collect();
        self.events.borrow_mut().push(("expected", guesses[0].mixture, experts));
    }

    fn lacks_experts(&self, _mixture: usize) -> bool {
        true
    }
}

#[test]
fn the_experts_of_a_table_are_asked_for_before_their_layer_begins() {
    let cpu = Rc::new(Cpu::new(1, None).unwrap());
    let builder = ModelBuilder::exact(Rc::clone(&cpu), open(&fixture(V4)), KvType::F16);
    let files = Arc::new(WeightFiles::of(&builder.checkpoint, IoChoice::Auto, None).unwrap());
    let (weights, events) = (builder.load_resident(&files).unwrap(), Rc::default());
    let model = builder.build(&files, Watched { weights, events: Rc::clone(&events) }).unwrap();
    let mut work = Workspace::new(&*cpu, model.widths, Capacity::default().plus(2)).unwrap();
    let (mut kv, mut batch) = (OpenPages::new(Rc::clone(&cpu), model.kv.clone()), Batch::default());
    kv.grow(Slots::plain(2)).unwrap();
    batch.begin_sequence(0);
    [300, 7].into_iter().for_each(|token| batch.push_token(token, false));

    model.begin(&batch, &mut work).unwrap();
    for layer in 0..2 {
        let (kind, mixture, expected) = events.take().pop().unwrap();
        assert_eq!((kind, mixture), ("expected", layer));
        let mut caches = LayerCaches::new(&*cpu, &model.kv, layer, [(&batch.segments[0], &mut kv)]);
        model.layer(layer, &mut caches, &mut work).unwrap();
        assert!(expected.len() < 7);
        assert_eq!(events.borrow()[0], ("requested", layer, expected));
    }
}

#[test]
fn a_refused_setting_of_deepseek_v4_is_named() {
    let cases = json!([
        [{"compress_ratios": [0, 4, 2, 4]}, "one of [0, 4, 128] for each of 4 layers"],
        [{"compress_ratios": [0, 4]}, "for each of 4 layers"],
        [{"compress_ratios": null}, "`compress_ratios` is missing"],
        [{"layer_types": ["full_attention"]}, "`layer_types`"],
        [{"compress_rates": {"heavily_compressed_attention": 24}}, "a power of two"],
        [{"sliding_window": null}, "has a window"],
        [{"num_key_value_heads": 2}, "share one key"],
        [{"o_groups": 4}, "cannot form 4 equal groups"],
        [{"index_head_dim": 8}, "has only 8"],
        [{"hc_mult": 9}, "from 1 to 8"],
        [{"scoring_func": "softmax"}, "sqrtsoftplus"],
        [{"norm_topk_prob": false}, "`norm_topk_prob`"],
        [{"n_shared_experts": 2}, "`n_shared_experts`"],
        [{"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 2}}, "attention_factor`"],
        [{"num_hash_layers": 3}, "layers.2.ffn.gate.tid2eid` is missing"],
        [{"num_experts_per_tok": 2}, "tid2eid` has shape"],
    ]);
    for case in cases.as_array().unwrap() {
        let message = refusal(with_json(V4, "config.json", case[0].clone()).path());
        assert!(message.contains(case[1].as_str().unwrap()), "{case}: {message}");
    }
}

/// Such a file counts the prediction layer of the checkpoint that it was made from, but not as a block.
#[test]
fn a_gguf_of_deepseek_v4_may_name_a_prediction_layer_that_it_lacks() {
    let key = "deepseek4.nextn_predict_layers";
    let file = crate::tests::config::with_key("deepseek_v4.gguf", key, 4, &1u32.to_le_bytes());
    assert_eq!(open(file.path()).config.layers, 4);
}

#[test]
fn deepseek_v41_as_llama_cpp_computes_it() {
    check_forms(V41, &["deepseek_v41.gguf"], FLOAT);
}

#[test]
fn deepseek_v41_in_fp8_with_mxfp4_experts() {
    check_forms("deepseek_v41-fp8", &["deepseek_v41-fp8.gguf"], QUANTIZED);
}

#[test]
fn deepseek_v41_without_one_of_its_features_is_far_from_its_reference() {
    let changes = json!([
        {"sliding_window": 10}, {"index_topk": 6}, {"candidate_source_layer_id": -1},
        {"candidate_topk_blocks": 5}, {"candidate_block_size": 2}, {"compress_rope_theta": 50},
        {"engram_pad_token_id": 41},
    ]);
    let cases = changes.as_array().unwrap().iter().map(|change| json!([V41, change]));
    assert_each_change_is_far(&cases.collect());
    let parts = [
        (0.0, "compressor.wgate.weight"),
        (1.0, "compressor.norm.weight"),
        (1.0, "k_norm.weight"),
        (1.0, "2.attn.indexer.weights_proj.weight"),
        (1.0, "q_weight"),
        (1.0, "k_weight"),
        (0.0, "3.engram.embed.weight"),
    ];
    let error = |value, ending| worst_error(V41, with_constant(V41, ending, value).path());
    assert_far(parts.into_iter().map(|(value, ending)| (ending.to_owned(), error(value, ending))));
}

/// Beside the residual, a row of V4.1 takes its weights for the streams from layer to layer.
#[test]
fn rows_of_deepseek_v41_keep_their_bits_when_others_leave_a_pass() {
    let cpu = Rc::new(Cpu::new(1, None).unwrap());
    let tokens = &Reference::read(V41).tokens[..20];
    let batch_of = |sequences: &[&[u32]]| {
        let mut batch = Batch::default();
        for tokens in sequences {
            batch.begin_sequence(0);
            tokens.iter().for_each(|&token| batch.push_token(token, true));
        }
        batch
    };
    let logits = |tiling: Option<Tiling>, leaves_before: usize| {
        let mut builder = ModelBuilder::exact(Rc::clone(&cpu), open(&fixture(V41)), KvType::F16);
        builder.widths.tiling = tiling.unwrap_or(builder.widths.tiling);
        let files = Arc::new(WeightFiles::of(&builder.checkpoint, IoChoice::Auto, None).unwrap());
        let model = builder.build(&files, builder.load_resident(&files).unwrap()).unwrap();
        let mut work = Workspace::new(&*cpu, model.widths, Capacity::default().plus(23)).unwrap();
        let mut pages = [0, 1].map(|_| OpenPages::new(Rc::clone(&cpu), model.kv.clone()));
        pages.iter_mut().for_each(|pages| pages.grow(Slots::plain(20)).unwrap());
        let (mut batch, mut logits) = (batch_of(&[&[5, 6, 7], tokens]), Vec::new());
        model.begin(&batch, &mut work).unwrap();
        for layer in 0..model.config.layers {
            if layer == leaves_before {
                batch = batch_of(&[tokens]);
                model.keep_rows(&Vec::from_iter(3..23), &batch, &mut work);
            }
            let pages = &mut pages[2 - batch.segments.len()..];
            let tiles = work.tile_rows().map(|rows| Tile::all(&batch.segments, rows));
            let mut caches = match &tiles {
                Some(tiles) => {
                    LayerCaches::in_tiles(&*cpu, &model.kv, layer, (tiles, &mut []), pages)
                }
                None => LayerCaches::new(&*cpu, &model.kv, layer, batch.segments.iter().zip(pages)),
            };
            model.layer(layer, &mut caches, &mut work).unwrap();
        }
        let take = |_, tile: &[f32]| {
            logits.extend(tile);
            Ok(())
        };
        model.each_logits(&batch, &mut work, take).unwrap();
        logits.split_off(logits.len() - tokens.len() * model.config.vocab)
    };
    let undisturbed: Vec<f32> = logits(None, usize::MAX);
    assert!(logits(None, 3) == undisturbed && logits(Some(SMALL_TILES), 5) == undisturbed);
}

#[test]
fn a_refused_setting_of_deepseek_v41_is_named() {
    let cases = json!([
        [{"compress_ratios": [0, 2, 2, 4, 1, 1, 1]}, "one of [0, 1, 2]"],
        [{"kv_source_layer_ids": [1]}, "layer 4 follows no source of its ratio"],
        [{"kv_source_layer_ids": [4, 1]}, "an ascending list of layers below 7"],
        [{"index_source_layer_ids": [2, 4, 5]}, "layer 1 stores entries, and so must select"],
        [{"index_source_layer_ids": [0, 1, 4]}, "layer 0 stores or selects entries"],
        [{"candidate_source_layer_id": 3}, "that layer selects nothing"],
        [{"candidate_source_layer_id": 2}, "a later layer selects at another ratio"],
        [{"candidate_topk_blocks": 2}, "may not hold 5 keys"],
        [{"engram_layer_ids": [1, 7]}, "`text_config.engram_layer_ids`"],
        [{"engram_pad_token_id": 448}, "engram_pad_token_id`"],
        [{"engram_vocab_size": 30}, "engram.embed.weight` has shape"],
        [{"engram_compressed_vocab_size": 448}, "not the one that the n-gram tables were made for"],
    ]);
    for case in cases.as_array().unwrap() {
        let message = refusal(with_json(V41, "config.json", case[0].clone()).path());
        assert!(message.contains(case[1].as_str().unwrap()), "{case}: {message}");
    }
}
