//! Caches of which an indexer selects a part.

use super::spill::{MIB, run, tight_server};
use super::*;
use crate::budget::smallest_budget;
use crate::support::{copy_model, model, peak_rss, write_random_weights};
use crate::weights::Safetensors;

const SELECTED: usize = 64;

/// `glm_moe_dsa` or `glm5_next` with one head, and caches as wide as the published model's.
fn with_wide_caches(name: &str) -> TempDir {
    resized(name, [512, if name == "glm5_next" { 0 } else { 64 }, 128], SELECTED)
}

/// The widths are those of the latent, the rotated key and the indexer's key.
fn resized(name: &str, [latent, rotary, key]: [usize; 3], selected: usize) -> TempDir {
    let (folder, mut tensors) = (copy_model(name), Vec::new());
    edit_json(&folder.path().join("config.json"), |config| {
        let config = if name == "glm5_next" { &mut config["text_config"] } else { config };
        let changes = json!({
            "num_attention_heads": 1, "num_key_value_heads": 1, "kv_lora_rank": latent,
            "qk_rope_head_dim": rotary, "index_head_dim": key, "index_topk": selected,
            "max_position_embeddings": 16_384,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        // As in GLM-5.2, one layer in four has an indexer.
        config["indexer_types"][2] = json!("shared");
        config.get_mut("index_kpool").into_iter().for_each(|pool| *pool = json!(4));
    });
    let shapes: [(&str, &[usize]); 9] = [
        ("q_b_proj", &[6 + rotary, 20]),
        ("kv_a_proj", &[latent + rotary, 32]),
        ("kv_a_layernorm", &[latent]),
        ("kv_b_proj", &[20, latent]),
        ("indexer.wq_b", &[3 * key, 20]),
        ("indexer.wk", &[key, 32]),
        ("indexer.k_norm", &[key]),
        ("compress_gate", &[key, 32]),
        ("compress_ape", &[4, key]),
    ];
    Safetensors::edit(folder.path(), |file| {
        for (name, entry) in file.header.iter().filter(|(name, _)| *name != "__metadata__") {
            let own: Vec<usize> = serde_json::from_value(entry["shape"].clone()).unwrap();
            let shape = match shapes.iter().find(|(part, _)| name.contains(part)) {
                Some((_, shape)) => shape.to_vec(),
                // Attention's output, whose name a recurrent layer's has too.
                None if own == [32, 4 * 14] => vec![32, 14],
                None => own,
            };
            tensors.push((name.clone(), shape));
        }
    });
    write_random_weights(folder.path(), &tensors);
    folder
}

/// Capitals in no order, each a token, so that selections are spread over the whole context.
fn scattered(tokens: usize) -> String {
    let letter = |index: usize| ((index * index * 7919) % 10_007 % 26) as u8;
    (0..tokens).map(|index| char::from(b'A' + letter(index))).collect()
}

/// What a pass of decoding reads after `prompt`, which the server has seen before.
async fn read_by_a_token(server: &Server, prompt: &proto::GenerateRequest) -> u64 {
    let request = proto::GenerateRequest { max_tokens: Some(16), ..prompt.clone() };
    let finished = generate(&server.client().await, request).await.unwrap().finished;
    assert!(finished.cached_tokens as usize >= 16 * SELECTED);
    let stats = finished.stats.unwrap();
    stats.kv_bytes_read / stats.passes
}

fn sixteen_selections() -> proto::GenerateRequest {
    after((0..16 * SELECTED as u32 + 8).map(|index| index * index % 1009))
}

#[tokio::test]
async fn a_token_at_sixteen_times_the_selection_reads_under_a_quarter_of_the_spilled_kv() {
    let (folder, prompt) = (with_wide_caches("glm_moe_dsa"), sixteen_selections());
    let args = ["--no-speculation", "--prefix-quota=0"];
    let server = Server::start_command(tight_server(arg(folder.path()), 0, &args).0);
    generate(&server.client().await, prompt.clone()).await.unwrap();
    let read = read_by_a_token(&server, &prompt).await;
    // A full scan would read all of this. Both figures count the indexer's keys.
    let spilled = health(&server.client().await).await.kv_spilled_bytes;
    println!("{read} bytes of {spilled} spilled");
    assert!((spilled / 20..=spilled / 4).contains(&read), "{read} of {spilled}");
}

/// All of a kept prefix is on the disk, so the indexer's share of the reads is known.
#[tokio::test]
async fn a_token_at_sixteen_times_the_selection_reads_under_a_quarter_of_a_kept_prefix() {
    const TOKENS: u64 = 16 * SELECTED as u64;
    // The bytes of one token: in all layers that attend, and in the one indexer.
    for (name, attention, keys) in [("glm_moe_dsa", 4 * 1152, 256), ("glm5_next", 2 * 1024, 64)] {
        let (folder, state, prompt) = (with_wide_caches(name), temp_dir(), sixteen_selections());
        let model = arg(folder.path());
        let args = ["--no-speculation", "--state-dir", arg(state.path())];
        let kept = proto::GenerateRequest { keep_prefix: true, ..prompt.clone() };
        let server = Server::start(model, &args);
        generate(&server.client().await, kept).await.unwrap();
        drop(server);
        let server = Server::start_command(tight_server(model, 0, &args).0);
        let (read, whole) = (read_by_a_token(&server, &prompt).await, attention * TOKENS);
        println!("{name}: {read} bytes, with {} of index keys, of {whole} kept", keys * TOKENS);
        let selected = whole / 20..=whole / 4;
        assert!(selected.contains(&(read - keys * TOKENS)), "{name}: {read} of {whole}");
    }
}

#[test]
fn spilled_and_kept_selections_give_the_same_bits_within_the_budget() {
    for name in ["glm_moe_dsa", "glm5_next"] {
        let (folder, state, prompt) = (with_wide_caches(name), temp_dir(), scattered(1100));
        let model = arg(folder.path());
        let request = ["--raw", "--seed=3", "--temperature=0.7", "-n40", "--ignore-eos", &prompt];
        let request = [&request[..], &["--state-dir", arg(state.path())]].concat();
        let (resident, stats, _) = run(model, &[&request]);
        assert_eq!(stats["kv_bytes_read"], 0);
        // The last run reads the kept prefix where it lies.
        for (is_kept, schedule) in [
            (false, &["--draft", model, "--draft-nodes=20", "--keep-prefix"][..]),
            (true, &["--io=buffered", "--threads=3"]),
        ] {
            let budget = smallest_budget(model, &[&request, schedule].concat());
            let (answer, stats, peak) =
                run(model, &[&request, schedule, &[&format!("--memory={budget}MiB")]]);
            assert_eq!(answer, resident, "{name} with {schedule:?}");
            assert!(peak <= budget * MIB, "{name}: {peak} bytes in {budget} MiB");
            assert_ne!(stats["kv_bytes_read"], 0, "{name} with {schedule:?}");
            assert_eq!(stats["cached_tokens"].as_u64().unwrap() > 1000, is_kept, "{name}: {stats}");
        }
    }
}

#[tokio::test]
async fn preempted_requests_go_on_with_their_shared_selections() {
    compare_preempted(resized("glm_moe_dsa", [1014, 10, 10], 4), 1).await;
}

#[tokio::test]
async fn preempted_requests_go_on_with_their_pooled_keys() {
    compare_preempted(resized("glm5_next", [1024, 0, 10], 4), 2).await;
}

/// So many `tokens` take 8 KiB of KV. A long request spills so much that four short ones may join it.
/// In the end they would take 58 MiB, of 54.
pub async fn compare_preempted(folder: TempDir, tokens: u32) {
    let model = arg(folder.path());
    let request = |(index, prompt): (u32, u32)| proto::GenerateRequest {
        max_tokens: Some(420 * tokens),
        ..after((index..index + prompt * tokens).map(|index| index * index % 1009))
    };
    let requests = Vec::from_iter((0..).zip([5200, 20, 21, 22, 23]).map(request));
    let args = ["--spill-quota=43MiB", "--no-speculation", "--log-level=debug"];
    let (command, budget) = tight_server(model, 11, &args);
    let server = Server::start_command(command);
    let (answers, expected) = tokio::join!(together(&server, &requests), alone(model, &requests));
    assert!(server.log().contains("is preempted"));
    for (answer, expected) in answers.iter().zip(expected) {
        assert_same(answer.as_ref().unwrap(), &expected);
    }
    assert!(peak_rss(server.pid()).unwrap() <= budget);
}

#[tokio::test]
async fn a_prefix_is_reused_wherever_it_ends_in_a_page_or_a_pool() {
    for model in ["deepseek_v32", "glm_moe_dsa.gguf", "glm5_next"].map(model) {
        let parting = |shared: u32| after((0..shared).chain([shared; 40]));
        let requests = Vec::from_iter([300, 200, 200, 199, 198, 192].map(parting));
        let server = Server::start(&model, &["--prefill-chunk=24"]);
        let (client, mut cached) = (server.client().await, 0);
        for (request, expected) in requests.iter().zip(alone(&model, &requests).await) {
            let answer = generate(&client, request.clone()).await.unwrap();
            assert_same(&answer, &expected);
            cached += answer.finished.cached_tokens;
        }
        assert!(cached >= 4 * 192, "{model}: {cached}");
    }
}
