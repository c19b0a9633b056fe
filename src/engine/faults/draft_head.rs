//! Answers need nothing of a draft head: not its bytes, and not the memory that it holds.

use super::*;
use queuellm_base::disk::faults::FaultyDisk;

fn start(model: &Path, max_batch: usize) -> Engine {
    let limits = Limits { max_batch, ..Limits::default() };
    // With no spill, a request's KV has to fit in memory.
    let kv = KvSettings { spill_quota: Some(0), ..settings(model).kv };
    let settings = EngineSettings { no_speculation: false, limits, kv, ..settings(model) };
    Engine::start(EngineSettings { draft_nodes: Some(4), ..settings }).unwrap()
}

/// The nodes in each pass of a request, whose answer must be this one.
fn nodes_per_pass(outcome: Outcome, expected: &Bits) -> u64 {
    assert_eq!(&outcome.bits, expected, "{:?}", outcome.end);
    let stats = outcome.end.unwrap().stats;
    stats.drafted_tokens.div_ceil(stats.decode_passes)
}

#[test]
fn a_head_that_cannot_be_read_fails_nothing_and_comes_back() {
    let (model, request) = (copy_model("glm4_moe"), request(5, 8));
    let expected = expected(model.path(), &request);
    let bytes = fs::read(model.path().join("model.safetensors")).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let length = u64::from_le_bytes(*length);
    let header: serde_json::Value = serde_json::from_slice(&rest[..length as usize]).unwrap();
    // A norm is read as the head loads, and a matrix in a step.
    for name in ["post_attention_layernorm", "mlp.shared_experts.down_proj"] {
        let offset = &header[format!("model.layers.3.{name}.weight")]["data_offsets"][0];
        let start_byte = 8 + length + offset.as_u64().unwrap();
        let (engine, disk) = (start(model.path(), 1), FaultyDisk::under(model.path()));
        disk.spoil(start_byte..start_byte + 1);
        let nodes = nodes_per_pass(ask(&engine, &request), &expected);
        assert!(nodes <= 1, "n-grams alone give few nodes, but {name} left {nodes} a pass");
        assert_eq!(engine.status().fault, None);
        disk.heal();
        eventually("the head is back", || nodes_per_pass(ask(&engine, &request), &expected) == 4);
    }
}

#[test]
fn a_request_gets_the_memory_that_the_head_holds() {
    let (model, [short, long]) = (copy_model("glm4_moe"), [request(5, 8), request(200, 8)]);
    let expected = [&short, &long].map(|request| expected(model.path(), request));
    let engine = start(model.path(), 1);
    assert_eq!(nodes_per_pass(ask(&engine, &short), &expected[0]), 4);
    eventually("it is idle", || engine.status().running == 0);
    // Enough to queue the request, and not to run it.
    let _taken = leave(&engine, 16 << 10);
    assert_eq!(ask(&engine, &long).bits, expected[1]);
}

#[test]
fn requests_that_outgrow_memory_take_it_from_the_head_and_keep_their_bits() {
    let model = copy_model("qwen3_next");
    let requests = [20, 21, 22, 23].map(|tokens| request(tokens, 70));
    let expected = requests.each_ref().map(|request| expected(model.path(), request));
    let engine = start(model.path(), 4);
    let handles = requests.map(|request| engine.submit(request).unwrap());
    eventually("all of them decode", || engine.status().passes > 3);
    // Their next pages can come only from the head, and from each other.
    let _taken = engine.ledger().reserve(engine.ledger().available());
    for (handle, expected) in handles.into_iter().zip(&expected) {
        assert_eq!(&read(handle).bits, expected);
    }
}
