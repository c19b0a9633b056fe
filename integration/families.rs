//! What the families beside Llama add to loading and prompting, through the real binary.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::server::{Server, chat, generate, proto};
use crate::support::{arg, copy_model, edit_json, model, refusal, run_command, run_json};
use crate::weights::Safetensors;

fn answer(model: &str) -> [Value; 2] {
    let output = run_json(model, &["--temperature=0", "--max-tokens=6", "Hello"]);
    ["token_ids", "logprobs"].map(|key| output[key].clone())
}

fn edited(name: &str, edit: impl FnOnce(&mut Safetensors)) -> TempDir {
    let folder = copy_model(name);
    Safetensors::edit(folder.path(), edit);
    folder
}

#[test]
fn experts_stacked_as_mlx_or_as_transformers_holds_them() {
    type Stack = (&'static str, &'static [&'static str], [usize; 3]);
    let layouts: [&[Stack]; 2] = [
        &[
            ("switch_mlp.gate_proj.weight", &["gate"], [8, 16, 32]),
            ("switch_mlp.up_proj.weight", &["up"], [8, 16, 32]),
            ("switch_mlp.down_proj.weight", &["down"], [8, 32, 16]),
        ],
        &[
            ("experts.gate_up_proj", &["gate", "up"], [8, 32, 32]),
            ("experts.down_proj", &["down"], [8, 32, 16]),
        ],
    ];
    for stacks in layouts {
        let folder = edited("qwen3_moe", |file| {
            for mlp in ["model.layers.0.mlp", "model.layers.1.mlp"] {
                for (name, parts, shape) in stacks {
                    let of_expert = |id| {
                        parts
                            .iter()
                            .map(move |part| format!("{mlp}.experts.{id}.{part}_proj.weight"))
                    };
                    file.join((0..8).flat_map(of_expert), &format!("{mlp}.{name}"), shape);
                }
            }
        });
        assert_eq!(answer(arg(folder.path())), answer(&model("qwen3_moe")));
    }
}

#[test]
fn glm_5_flash_under_the_names_that_mlx_conversions_have() {
    let folder = edited("glm5_next", |file| {
        for layer in [0, 3] {
            let name =
                |part| format!("model.language_model.layers.{layer}.self_attn.{part}conv1d.weight");
            file.join(["q_", "k_", "v_"].into_iter().map(name), &name(""), &[108, 4, 1]);
        }
        file.rename(|name| {
            let name = name.replace("hc_attn_", "attn_hc.").replace("hc_ffn_", "ffn_hc.");
            let in_gate = ["f_a_proj", "f_b_proj", "A_log", "dt_bias"];
            in_gate
                .iter()
                .fold(name, |name, part| name.replace(part, &format!("forget_gate.{part}")))
        });
    });
    assert_eq!(answer(arg(folder.path())), answer(&model("glm5_next")));
}

#[test]
fn any_missing_or_misshapen_tensor_is_named_at_start() {
    for (name, tensor) in [
        ("qwen2", "model.layers.1.self_attn.v_proj.bias"),
        ("qwen3", "model.layers.1.self_attn.k_norm.weight"),
        ("qwen3_moe", "model.layers.1.mlp.experts.7.down_proj.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.6.w3.weight"),
        ("granitemoe", "model.layers.1.block_sparse_moe.input_linear.weight"),
        ("deepseek_v2", "model.layers.2.mlp.shared_experts.up_proj.weight"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj.weight"),
        ("deepseek_v3", "model.layers.2.mlp.gate.e_score_correction_bias"),
        ("deepseek_v3", "model.layers.2.mlp.experts.11.gate_proj.weight"),
    ] {
        let renamed = edited(name, |file| file.rename(|own| own.replace(tensor, "other")));
        let reshaped = edited(name, |file| {
            file.header[tensor]["shape"].as_array_mut().unwrap().push(json!(1));
        });
        for (folder, cause) in [(renamed, "is missing"), (reshaped, "has shape")] {
            let message = refusal(&mut run_command(arg(folder.path()), &["Hello"]));
            assert!(message.contains(&format!("`{tensor}` {cause}")), "{message}");
        }
    }
}

#[test]
fn only_a_prediction_layer_is_passed_over() {
    // DeepSeek's has copies of these, under names that resemble the model's own.
    let whole = edited("deepseek_v3", |file| {
        file.add("model.layers.3.embed_tokens.weight", 8);
        file.add("model.layers.3.shared_head.head.weight", 8);
    });
    assert_eq!(answer(arg(whole.path())), answer(&model("deepseek_v3")));

    let folder = copy_model("deepseek_v3");
    edit_json(&folder.path().join("config.json"), |config| config["num_hidden_layers"] = json!(2));
    let message = refusal(&mut run_command(arg(folder.path()), &["Hello"]));
    assert!(message.contains("model.layers.2.") && message.contains("2 layers"), "{message}");
}

const OPEN: u64 = 446;
const CLOSE: u64 = 447;

/// `thinker` with a template that opens a thought only if it is asked to, as DeepSeek-V3.1's does.
fn switchable() -> TempDir {
    let folder = copy_model("thinker");
    let template = "{{ messages[0].content }}{{ '<think>' if thinking else '</think>' }}";
    edit_json(&folder.path().join("tokenizer_config.json"), |config| {
        config["chat_template"] = json!(template);
    });
    folder
}

/// The thinking marks in the prompt, and whether the output began as thinking.
fn marks(model: &str, args: &[&str]) -> (Vec<u64>, bool) {
    let output = run_json(model, &[args, &["--temperature=0", "--max-tokens=3", "Hello"]].concat());
    let ids = output["prompt_token_ids"].as_array().unwrap().iter().filter_map(Value::as_u64);
    let thought = output["reasoning"].as_str().is_some_and(|text| !text.is_empty());
    (ids.filter(|id| [OPEN, CLOSE].contains(id)).collect(), thought)
}

#[test]
fn the_thinking_switch_reaches_the_template() {
    let folder = switchable();
    let model = arg(folder.path());
    assert_eq!(marks(model, &[]), (vec![CLOSE], false));
    assert_eq!(marks(model, &["--thinking", "on"]), (vec![OPEN], true));
    assert_eq!(marks(model, &["--thinking=off"]), (vec![CLOSE], false));

    let grammar = folder.path().join("digits.gbnf");
    std::fs::write(&grammar, "root ::= [0-9]+").unwrap();
    let locked = ["--grammar", arg(&grammar), "--thinking-budget=5"];
    assert_eq!(marks(model, &locked), (vec![OPEN], true));
    let message = refusal(run_command(model, &locked).args(["--thinking=off", "Hello"]));
    assert!(message.contains("--thinking must agree"), "{message}");
}

#[test]
fn switching_off_closes_a_thought_that_the_template_always_opens() {
    assert_eq!(marks(&model("thinker"), &[]), (vec![OPEN], true));
    assert_eq!(marks(&model("thinker"), &["--thinking=off"]), (vec![OPEN, CLOSE], false));
    assert!(!marks(&model("llama"), &["--thinking=on"]).1);
}

#[tokio::test]
async fn the_thinking_switch_over_grpc() {
    let folder = switchable();
    let server = Server::start(arg(folder.path()), &[]);
    let client = server.client().await;
    for on in [false, true] {
        let request = proto::GenerateRequest { thinking: Some(on), ..chat("Hello", 3) };
        assert_eq!(generate(&client, request).await.unwrap().reasoning.is_empty(), !on);
    }
    let raw = proto::GenerateRequest {
        prompt: Some("Hello".into()),
        thinking: Some(true),
        ..Default::default()
    };
    let status = generate(&client, raw).await.err().unwrap();
    assert_eq!(status.message(), "thinking applies only to a conversation");
}
