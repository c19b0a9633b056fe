//! What is refused of quantised safetensors, and what is corrected in a model's files.

use serde_json::{Value, json};

use crate::support::{arg, copy_model, edit_json, refusal, run_command, run_json};
use crate::weights::Safetensors;

#[track_caller]
fn assert_names(folder: &tempfile::TempDir, words: &[&str]) {
    let message = refusal(&mut run_command(arg(folder.path()), &["Hello"]));
    assert!(words.iter().all(|word| message.contains(word)), "{words:?}: {message}");
}

#[test]
fn other_methods_and_modes_are_refused_by_name() {
    let fp8 = |key: &str, value: Value| ("llama-fp8", "quantization_config", key.to_owned(), value);
    let mlx = |key: &str, value: Value| ("llama-mlx", "quantization", key.to_owned(), value);
    let compressed = |key: &str, value: Value| {
        ("llama-compressed", "quantization_config", key.to_owned(), value)
    };
    let weights = |value: Value| compressed("config_groups", json!({"all": {"weights": value}}));
    for ((name, section, key, value), named) in [
        (fp8("quant_method", json!("awq")), "awq"),
        (fp8("quant_method", json!("gptq")), "gptq"),
        (fp8("weight_block_size", json!([128, 48])), "[128,48]"),
        (fp8("weight_block_size", json!([16, 16])), "32 columns or more"),
        (fp8("fmt", json!("e5m2")), "e5m2"),
        (compressed("format", json!("marlin-24")), "marlin-24"),
        (compressed("transform_config", json!({"config_groups": {}})), "rotated"),
        (compressed("sparsity_config", json!({"format": "sparse-24-bitmask"})), "sparse-24"),
        (weights(json!({"type": "int", "num_bits": 8})), "num_bits"),
        (weights(json!({"symmetric": false})), "symmetric"),
        (weights(json!({"actorder": "group"})), "reordered"),
        (weights(json!({"group_size": 48})), "power of two"),
        (mlx("mode", json!("mxfp6")), "mxfp6"),
        (mlx("bits", json!(7)), "[2, 3, 4, 5, 6, 8]"),
        (mlx("group_size", json!(16)), "[32, 64, 128]"),
        (mlx("lm_head", json!({"mode": "nvfp4", "group_size": 32})), "[16]"),
    ] {
        let folder = copy_model(name);
        edit_json(&folder.path().join("config.json"), |config| config[section][&key] = value);
        assert_names(&folder, &["config.json", &key, named]);
    }
}

#[test]
fn codes_need_a_config_that_fits_them() {
    for (name, dtype) in [("llama-fp8", "F8_E4M3"), ("llama-mlx", "U32")] {
        let folder = copy_model(name);
        edit_json(&folder.path().join("config.json"), |config| {
            (config["quantization"], config["quantization_config"]) = (Value::Null, Value::Null);
        });
        assert_names(&folder, &[dtype, "config.json declares"]);
    }
    // Eight bits in groups of 32 take as many bytes and scales as four in groups of 64.
    let folder = copy_model("llama-mlx");
    edit_json(&folder.path().join("config.json"), |config| {
        config["quantization"]["group_size"] = json!(32);
    });
    assert_names(&folder, &["embed_tokens.weight", "[448, 64]", "[448, 128]"]);
}

#[test]
fn missing_or_misshapen_factors_are_named() {
    const MODULE: &str = "model.layers.0.mlp.down_proj";
    type Damage = fn(&mut Safetensors, &str);
    let cases: [(&str, Damage, &str); 5] = [
        (
            "scales",
            |file, name| file.rename(|own| own.replace(name, "other")),
            "scales` is missing",
        ),
        (
            "biases",
            |file, name| file.rename(|own| own.replace(name, "other")),
            "biases` is missing",
        ),
        ("biases", |file, name| file.header[name]["shape"] = json!([5, 128]), "biases that differ"),
        ("scales", |file, name| file.header[name]["dtype"] = json!("U8"), "has type U8"),
        ("weight", |file, name| file.header[name]["shape"][1] = json!(41), "groups of 64"),
    ];
    for (part, damage, named) in cases {
        let folder = copy_model("llama-mlx");
        Safetensors::edit(folder.path(), |file| damage(file, &format!("{MODULE}.{part}")));
        assert_names(&folder, &[MODULE, named]);
    }
}

#[test]
fn blocks_must_be_those_of_the_config() {
    for (sides, named) in [(json!([32, 32]), "blocks of 32 by 32"), (Value::Null, "powers of two")]
    {
        let folder = copy_model("llama-fp8");
        edit_json(&folder.path().join("config.json"), |config| {
            config["quantization_config"]["weight_block_size"] = sides;
        });
        assert_names(&folder, &["_proj.weight", named]);
    }
}

#[test]
fn damaged_fp4_is_named() {
    type Damage = fn(&mut Safetensors, &str);
    let lose: Damage = |file, name| file.rename(|own| own.replace(name, "other"));
    let cases: [(&str, Damage, &str); 6] = [
        ("up_proj.weight_scale_2", lose, "has no weight_scale_2"),
        ("down_proj.weight_scales", lose, "weight_scales` is missing"),
        (
            "up_proj.weight_scale_2",
            |file, name| file.header[name]["dtype"] = json!("I32"),
            "one F32",
        ),
        (
            "gate_proj.scale",
            |file, name| file.header[name]["shape"] = json!([80, 4]),
            "groups of 32",
        ),
        ("gate_proj.scale", |file, name| file.header[name]["shape"][1] = json!(3), "malformed"),
        (
            "down_proj.weight_blocks",
            |file, name| file.header[name]["shape"][2] = json!(8),
            "groups of 32",
        ),
    ];
    for (part, damage, named) in cases {
        let folder = copy_model("llama-microscaled");
        Safetensors::edit(folder.path(), |file| {
            damage(file, &format!("model.layers.0.mlp.{part}"))
        });
        assert_names(&folder, &[part.split('.').next().unwrap(), named]);
    }
}

/// Stored batches, journals and prefixes are matched to a model by its fingerprint, and go on
/// under other numerics.
#[test]
fn a_corrected_tokenizer_changes_the_numerics_id_and_not_the_fingerprint() {
    // What version 0.1.0, which corrects nothing, gives for the folder before and after the edit.
    const OF_FILES: [&str; 2] = [
        "6e2107858c9bfc3f6661823dd9855a6898d323360d0478a452996e5165be9966",
        "5eaa90f02065d27f305af5d4784aa090ec651edea40f7df2b189430511a9e406",
    ];
    let folder = copy_model("llama3");
    let identity = || {
        let answer = run_json(arg(folder.path()), &["-n", "1", "Hi"]);
        ["fingerprint", "numerics_id"].map(|key| answer[key].as_str().unwrap().to_owned())
    };
    let [fingerprint, numerics_id] = identity();
    assert_eq!(fingerprint, OF_FILES[0]);

    let path = folder.path().join("tokenizer.json");
    let as_tekken = r#""vocab":{"emory":16383,"ombie":65534,"Ġvaxt":131067,"#;
    let edited = std::fs::read_to_string(&path).unwrap().replacen(r#""vocab":{"#, as_tekken, 1);
    std::fs::write(path, edited).unwrap();
    assert_eq!(identity(), [OF_FILES[1], &format!("{numerics_id}+tekken")]);
}
