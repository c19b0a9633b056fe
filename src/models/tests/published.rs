//! Configs with the keys and sizes of published models.

use std::fs;

use serde_json::Value;

use super::config::assert_close;
use super::{copy, refusal};
use crate::families;
use queuellm_formats::Fields;

#[test]
fn the_configs_of_published_models_are_accepted() {
    let path = queuellm_base::in_checkout("integration/fixtures/configs.jsonl");
    let (text, folder) = (fs::read_to_string(&path).unwrap(), copy("qwen2"));
    assert!(text.lines().count() > 10);
    for case in text.lines().map(|line| line.parse::<Value>().unwrap()) {
        let (name, keys) = (&case["name"], case["config"].as_object().unwrap());
        let definition = families::from_transformers(&Fields::new(&path, "", keys));
        let config = definition.unwrap_or_else(|error| panic!("{name}: {error}")).config;
        assert_eq!(case["windowed_layers"], config.windows.iter().flatten().count(), "{name}");
        assert_eq!(case["rotary"], config.rope.dims, "{name}");
        assert_close(&[config.attention_scale], &[case["scale"].as_f64().unwrap() as f32]);

        // The quantisation is accepted too: only the weights, which are another model's, are not.
        fs::write(folder.path().join("config.json"), case["config"].to_string()).unwrap();
        let message = refusal(folder.path());
        assert!(message.contains("embed_tokens.weight` has shape"), "{name}: {message}");
    }
}
