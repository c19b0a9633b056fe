//! What `config.json` says of a model's quantisation. The tensors themselves tell which of a method's
//! types each one has, so this only refuses what we lack, and reads what shapes cannot tell.

use std::collections::HashMap;

use serde_json::Value;

use crate::ScaleGrid;
use crate::fields::Fields;
use queuellm_base::error::Result;

const SUPPORTED: &str = "which is not supported; quantised safetensors may be fp8, mxfp8, mxfp4, \
                         modelopt, compressed-tensors or MLX's. Use the unquantised model or a GGUF";
pub const WIDTHS: [u8; 6] = [2, 3, 4, 5, 6, 8];
const GROUPS: [u8; 3] = [32, 64, 128];
/// MLX's modes other than affine, with the width and the group that each has.
const FLOAT_MODES: [(&str, u8, u8); 3] = [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)];
const MODELOPT_ALGORITHMS: [&str; 8] = [
    "NVFP4",
    "W4A16_NVFP4",
    "MXFP8",
    "FP8",
    "FP8_PB_WO",
    "fp8_pb_wo",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MIXED_PRECISION",
];
const COMPRESSED_FORMATS: [&str; 7] = [
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
];
/// The fewest columns that may share a scale of FP8 or INT4.
pub const FEWEST_COLS: u64 = 32;

pub enum Method {
    /// FP8, FP4 or INT4, in any of their spellings.
    Scaled {
        /// The rows and columns that share a scale, for each such shape that the config names.
        blocks: Vec<[u64; 2]>,
    },
    Mlx {
        /// Columns that share an affine scale: in most modules, and in those that differ.
        group: u8,
        overrides: HashMap<String, u8>,
    },
}

impl Method {
    /// Refuses, by name, any method that we lack.
    pub fn of(config: &Fields) -> Result<Option<Self>> {
        // MLX writes both keys, and may leave the second as its source model had it.
        let is_on = |key: &&str| config.enabled().any(|enabled| enabled == *key);
        let key = ["quantization", "quantization_config"].into_iter().find(is_on);
        let Some(fields) = key.map(|key| config.nested(key)).transpose()?.flatten() else {
            return config.nested("text_config")?.map_or(Ok(None), |inner| Self::of(&inner));
        };
        let blocks = match fields.text("quant_method")? {
            Some("fp8" | "mxfp8" | "mxfp4") => {
                one_of(&fields, "fmt", &["e4m3", "float8_e4m3fn"])?;
                Vec::from_iter(block(&fields, "weight_block_size")?)
            }
            Some("compressed-tensors") => compressed_tensors(&fields)?,
            Some("modelopt" | "modelopt_fp4" | "modelopt_mixed") => modelopt(&fields)?,
            Some(_) => return Err(fields.refuse("quant_method", SUPPORTED)),
            None if fields.get("bits").is_some() => return Self::mlx(&fields).map(Some),
            None if fields.get("quant_algo").is_some() => modelopt(&fields)?,
            None => return Err(config.refuse(key.unwrap_or_default(), SUPPORTED)),
        };
        Ok(Some(Self::Scaled { blocks }))
    }

    fn mlx(fields: &Fields) -> Result<Self> {
        let group = mlx_group(fields)?.ok_or_else(|| fields.missing("group_size"))?;
        let mut overrides = HashMap::new();
        for module in fields.enabled().filter(|key| fields.get(key).is_some_and(Value::is_object)) {
            if let Some(own) = fields.nested(module)? {
                overrides.insert(module.to_owned(), mlx_group(&own)?.unwrap_or(group));
            }
        }
        Ok(Self::Mlx { group, overrides })
    }
}

/// The value of a key, which must be among the `supported` ones if it is there.
fn one_of<T>(fields: &Fields, key: &str, supported: &[T]) -> Result<Option<T>>
where
    T: Copy + std::fmt::Debug,
    Value: PartialEq<T>,
{
    let refusal = || fields.refuse(key, &format!("but the supported ones are {supported:?}"));
    let find = |value: &Value| supported.iter().copied().find(|known| value == known);
    fields.get(key).map(|value| find(value).ok_or_else(refusal)).transpose()
}

fn is_side(length: u64, fewest: u64) -> bool {
    length.is_power_of_two() && (fewest..=ScaleGrid::WHOLE as u64).contains(&length)
}

fn block(fields: &Fields, key: &str) -> Result<Option<[u64; 2]>> {
    match fields.list::<u64>(key, "a list of two sizes")?.as_deref() {
        None => Ok(None),
        Some(&[rows, cols]) if is_side(rows, 1) && is_side(cols, FEWEST_COLS) => {
            Ok(Some([rows, cols]))
        }
        Some(_) => Err(fields.refuse(
            key,
            &format!(
                "but a block's sides must be powers of two, with {FEWEST_COLS} columns or more"
            ),
        )),
    }
}

fn modelopt(fields: &Fields) -> Result<Vec<[u64; 2]>> {
    one_of(fields, "quant_algo", &MODELOPT_ALGORITHMS).map(|_| Vec::new())
}

fn compressed_tensors(fields: &Fields) -> Result<Vec<[u64; 2]>> {
    one_of(fields, "format", &COMPRESSED_FORMATS)?;
    if fields.enabled().any(|key| key == "transform_config") {
        return Err(fields.refuse("transform_config", "but rotated weights are not supported"));
    }
    if let Some(sparsity) = fields.nested("sparsity_config")? {
        one_of(&sparsity, "format", &["dense"])?;
    }
    let groups = fields.nested("config_groups")?.ok_or_else(|| fields.missing("config_groups"))?;
    let mut blocks = Vec::new();
    for name in groups.enabled() {
        let Some(group) = groups.nested(name)? else { continue };
        one_of(&group, "format", &COMPRESSED_FORMATS)?;
        let Some(weights) = group.nested("weights")? else { continue };
        let is_float = one_of(&weights, "type", &["int", "float"])? == Some("float");
        one_of(&weights, "num_bits", if is_float { &[4, 8] } else { &[4] })?;
        one_of(&weights, "symmetric", &[true])?;
        if weights.get("actorder").is_some_and(|order| order == "group" || order == "dynamic") {
            return Err(weights.refuse("actorder", "but reordered groups are not supported"));
        }
        blocks.extend(block(&weights, "block_structure")?);
        match weights.get("group_size").and_then(Value::as_u64) {
            Some(cols) if is_side(cols, FEWEST_COLS) => blocks.push([1, cols]),
            Some(16) if is_float => {}
            Some(_) => {
                let why = format!("but it must be a power of two, and {FEWEST_COLS} or more");
                return Err(weights.refuse("group_size", &why));
            }
            None => {}
        }
    }
    Ok(blocks)
}

/// Checks the settings of a model or a module. The width itself is read off each tensor's shape.
fn mlx_group(fields: &Fields) -> Result<Option<u8>> {
    let modes = Vec::from_iter(FLOAT_MODES.iter().map(|mode| mode.0).chain(["affine"]));
    let mode = one_of(fields, "mode", &modes)?;
    let Some(&(_, bits, group)) = FLOAT_MODES.iter().find(|known| Some(known.0) == mode) else {
        one_of(fields, "bits", &WIDTHS)?;
        return one_of(fields, "group_size", &GROUPS);
    };
    one_of(fields, "bits", &[bits])?;
    // An affine module that such a model does not list can only have the least group.
    one_of(fields, "group_size", &[group]).map(|_| Some(GROUPS[0]))
}
