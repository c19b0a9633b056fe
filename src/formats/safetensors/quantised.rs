//! Quantised safetensors: what `config.json` says of them, and their codes, scales and biases
//! joined as one tensor of the shape that the model knows.

use std::collections::HashMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::fields::Fields;
use crate::file::{excerpt, problem};
use crate::stored::{Inventory, StoredTensor, byte_size};
use crate::tensor::Place;
use crate::{FP8_BLOCK, Float, WeightType};
use queuellm_base::error::{Error, Result};

const SUPPORTED: &str = "which is not supported; quantised safetensors may be block-scaled fp8, or \
                         MLX's affine. Use the unquantised model or a GGUF";
const WIDTHS: [u8; 6] = [2, 3, 4, 5, 6, 8];
const GROUPS: [u8; 3] = [32, 64, 128];

pub enum Method {
    Fp8,
    /// Columns that share a scale: in most modules, and in those that differ.
    Affine {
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
        match fields.text("quant_method")? {
            Some("fp8") => Self::fp8(&fields),
            Some(_) => Err(fields.refuse("quant_method", SUPPORTED)),
            None if fields.get("bits").is_some() => Self::affine(&fields),
            None => Err(config.refuse(key.unwrap_or_default(), SUPPORTED)),
        }
        .map(Some)
    }

    fn fp8(fields: &Fields) -> Result<Self> {
        if fields.get("weight_block_size") != Some(&json!([FP8_BLOCK, FP8_BLOCK])) {
            let why = format!("but fp8 is supported only in blocks of {FP8_BLOCK} by {FP8_BLOCK}");
            return Err(fields.refuse("weight_block_size", &why));
        }
        for (key, supported) in [("fmt", "e4m3"), ("activation_scheme", "dynamic")] {
            if fields.text(key)?.is_some_and(|stated| stated != supported) {
                return Err(fields.refuse(key, &format!("but only {supported} is supported")));
            }
        }
        Ok(Self::Fp8)
    }

    fn affine(fields: &Fields) -> Result<Self> {
        let group = affine_group(fields)?.ok_or_else(|| fields.missing("group_size"))?;
        let mut overrides = HashMap::new();
        for module in fields.enabled().filter(|key| fields.get(key).is_some_and(Value::is_object)) {
            if let Some(own) = fields.nested(module)? {
                overrides.insert(module.to_owned(), affine_group(&own)?.unwrap_or(group));
            }
        }
        Ok(Self::Affine { group, overrides })
    }
}

/// Checks the settings of a model or a module. The width itself is read off each tensor's shape.
fn affine_group(fields: &Fields) -> Result<Option<u8>> {
    if fields.text("mode")?.is_some_and(|mode| mode != "affine") {
        return Err(fields.refuse("mode", "but the only supported mode of MLX is affine"));
    }
    let one_of = |key: &str, supported: &[u8]| {
        let why = || format!("but the supported ones are {supported:?}");
        let find = |value: &Value| supported.iter().copied().find(|&known| *value == known);
        fields
            .get(key)
            .map(|value| find(value).ok_or_else(|| fields.refuse(key, &why())))
            .transpose()
    };
    one_of("bits", &WIDTHS)?;
    one_of("group_size", &GROUPS)
}

/// Gives each quantised tensor its true type and shape, and takes its factors out of the inventory.
pub fn join(config: &Fields, inventory: &mut Inventory) -> Result<()> {
    let Some(method) = Method::of(config)? else { return Ok(()) };
    let dtype = if matches!(method, Method::Fp8) { "F8_E4M3" } else { "U32" };
    let is_coded = |tensor: &StoredTensor| tensor.ty.as_ref().is_err_and(|name| name == dtype);
    let coded = inventory.tensors.extract_if(.., |_, (_, tensor)| is_coded(tensor));
    for (name, (file, tensor)) in coded.collect::<Vec<_>>() {
        let mut codes = Codes { path: inventory.files[file].clone(), tensor, inventory };
        match &method {
            Method::Fp8 => codes.join_fp8()?,
            Method::Affine { group, overrides } => {
                let module = name.strip_suffix(".weight").unwrap_or(&name);
                codes.join_affine(module, *overrides.get(module).unwrap_or(group))?;
            }
        }
        let tensor = codes.checked()?;
        inventory.insert(name, file, tensor)?;
    }
    Ok(())
}

/// A tensor of codes that is being joined to its factors.
struct Codes<'a> {
    path: PathBuf,
    tensor: StoredTensor,
    inventory: &'a mut Inventory,
}

/// A tensor of scales or of biases.
struct Factor {
    place: Place,
    float: Float,
    shape: Vec<u64>,
}

impl Codes<'_> {
    fn join_fp8(&mut self) -> Result<()> {
        let scales = self.take(&format!("{}_scale_inv", self.tensor.name))?;
        let blocks = self.tensor.shape.iter().map(|length| length.div_ceil(FP8_BLOCK as u64));
        if scales.shape.len() != 2 || !blocks.eq(scales.shape.iter().copied()) {
            return Err(self.misfit(&scales, &format!("blocks of {FP8_BLOCK} by {FP8_BLOCK}")));
        }
        self.tensor.ty = Ok(WeightType::FP8(scales.float));
        self.tensor.factors.scales = scales.place;
        Ok(())
    }

    fn join_affine(&mut self, module: &str, group: u8) -> Result<()> {
        let scales = self.take(&format!("{module}.scales"))?;
        let biases = self.take(&format!("{module}.biases"))?;
        if (biases.float, &biases.shape) != (scales.float, &scales.shape) {
            return Err(self.problem("has biases that differ from its scales in shape or type"));
        }
        let width_and_cols = || {
            let (words, rows) = self.tensor.shape.split_last()?;
            let (groups, _) = scales.shape.split_last().filter(|(_, outer)| *outer == rows)?;
            let cols = groups.checked_mul(group.into())?;
            let fits = |&bits: &u8| (cols / 32).checked_mul(bits.into()) == Some(*words);
            Some((WIDTHS.into_iter().find(fits)?, cols))
        };
        let Some((bits, cols)) = width_and_cols() else {
            return Err(self.misfit(&scales, &format!("groups of {group}")));
        };
        self.tensor.shape.pop();
        self.tensor.shape.push(cols);
        self.tensor.ty = Ok(WeightType::Affine { bits, group, factors: scales.float });
        (self.tensor.factors.scales, self.tensor.factors.biases) = (scales.place, biases.place);
        Ok(())
    }

    fn take(&mut self, name: &str) -> Result<Factor> {
        let Some((file, StoredTensor { shape, ty, bytes, .. })) =
            self.inventory.tensors.remove(name)
        else {
            return Err(self.problem(&format!("is quantised, but `{}` is missing", excerpt(name))));
        };
        let float = match ty {
            Ok(WeightType::F32) => Float::F32,
            Ok(WeightType::F16) => Float::F16,
            Ok(WeightType::BF16) => Float::BF16,
            other => {
                return Err(problem!(
                    &self.inventory.files[file],
                    "tensor `{}` has type {}, but scales and biases must be F32, F16 or BF16",
                    excerpt(name),
                    excerpt(&other.map_or_else(|name| name, |ty| ty.to_string()))
                ));
            }
        };
        Ok(Factor { place: Place { file, offset: bytes.start }, float, shape })
    }

    /// The header could not check the size, since it did not know the type.
    fn checked(self) -> Result<StoredTensor> {
        let StoredTensor { ty, shape, bytes, .. } = &self.tensor;
        match ty.as_ref().is_ok_and(|&ty| byte_size(ty, shape) == Some(bytes.end - bytes.start)) {
            true => Ok(self.tensor),
            false => Err(self.problem("is malformed: its offsets do not fit its shape and type")),
        }
    }

    fn misfit(&self, scales: &Factor, sharing: &str) -> Error {
        let [own, theirs] =
            [&self.tensor.shape, &scales.shape].map(|shape| excerpt(&format!("{shape:?}")));
        self.problem(&format!(
            "has shape {own} and scales of shape {theirs}, which do not fit {sharing}"
        ))
    }

    fn problem(&self, what: &str) -> Error {
        problem!(&self.path, "tensor `{}` {what}", excerpt(&self.tensor.name))
    }
}
