//! Quantised safetensors: codes, scales and biases, joined as one tensor under the name and shape
//! that the unquantised model has.

mod method;

use std::collections::BTreeSet;
use std::ops::Range;

pub use self::method::Method;
use self::method::{FEWEST_COLS, WIDTHS};
use crate::fields::Fields;
use crate::file::{excerpt, problem};
use crate::multipliers::Meaning;
use crate::stored::{Inventory, StoredTensor, byte_size};
use crate::tensor::FileOffset;
use crate::{Float, ScaleGrid, WeightType};
use queuellm_base::error::{Error, Result};

/// The names that a module's scales go by, in FP8's own layout, in compressed-tensors and ModelOpt,
/// and in DeepSeek-V4.
const SCALES: [&str; 3] = ["weight_scale_inv", "weight_scale", "scale"];
/// The names of NVFP4's scale for a whole matrix: ModelOpt's multiplies, compressed-tensors' divides,
/// and MLX's is the greatest weight, which the greatest code and block scale stand for.
const MULTIPLIERS: [(&str, Meaning); 3] = [
    ("weight_scale_2", |scale| scale),
    ("weight_global_scale", f32::recip),
    ("global_scale", |greatest| greatest / (6.0 * 448.0)),
];
/// A shape that we already know, and scales for rounding activations and the KV cache as a GPU's
/// kernels would. We keep those more exact, so they change no weight and are not needed.
const UNNEEDED: [&str; 6] =
    ["weight_shape", "input_scale", "input_global_scale", "activation_scale", "k_scale", "v_scale"];

/// Gives each quantised tensor its true type and shape, and takes its factors out of the inventory.
pub fn join(config: &Fields, inventory: &mut Inventory) -> Result<()> {
    // ModelOpt's older exports declare themselves in a file of their own, but no other has this name.
    let is_modelopt = || inventory.tensors.keys().any(|name| last_part(name) == MULTIPLIERS[0].0);
    let undeclared = || is_modelopt().then(|| Method::Scaled { blocks: Vec::new() });
    let Some(method) = Method::of(config)?.or_else(undeclared) else { return Ok(()) };
    inventory.tensors.retain(|name, _| !UNNEEDED.contains(&last_part(name)));

    let coded =
        inventory.tensors.extract_if(.., |name, (_, tensor)| method.holds_codes(name, tensor));
    let coded = Vec::from_iter(coded);
    share_table_scales(&coded, inventory)?;
    for (name, (file, tensor)) in coded {
        let mut codes = Codes { file, tensor, inventory };
        let plain_name = match &method {
            Method::Scaled { blocks } => codes.join_scaled(&name, blocks)?,
            Method::Mlx { group, overrides } => {
                let module = name.strip_suffix(".weight").unwrap_or(&name);
                codes.join_mlx(module, *overrides.get(module).unwrap_or(group))?;
                name
            }
        };
        let tensor = codes.checked()?;
        inventory.insert(plain_name, file, tensor)?;
    }
    inventory.multipliers.read(&inventory.files)
}

/// The shards of a table, `TABLE.shard_N.weight`, may have one scale between them. Each gets it as its own.
fn share_table_scales(
    coded: &[(String, (usize, StoredTensor))],
    inventory: &mut Inventory,
) -> Result<()> {
    let mut shared = BTreeSet::new();
    for module in coded.iter().filter_map(|(name, _)| name.strip_suffix(".weight")) {
        let Some((table, _)) = module.rsplit_once(".shard_") else { continue };
        let [name, own] = [table, module].map(|owner| format!("{owner}.weight_scale"));
        if let Some((file, scale)) = inventory.tensors.get(&name).cloned() {
            inventory.insert(own, file, scale)?;
            shared.insert(name);
        }
    }
    shared.iter().for_each(|name| drop(inventory.tensors.remove(name)));
    Ok(())
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// The header's word for a type that is no weight type by itself.
fn dtype(tensor: &StoredTensor) -> &str {
    tensor.ty.as_ref().err().map_or("", String::as_str)
}

impl Method {
    fn holds_codes(&self, name: &str, tensor: &StoredTensor) -> bool {
        let part = last_part(name);
        match (self, dtype(tensor)) {
            (Self::Mlx { .. }, dtype) => dtype == "U32",
            (_, "F8_E4M3") => !part.contains("scale"),
            (_, "U8" | "I8" | "F4") => {
                matches!(part, "weight" | "weight_packed") || part.ends_with("_blocks")
            }
            (_, dtype) => dtype == "I32" && part == "weight_packed",
        }
    }
}

/// A tensor of codes that is being joined to its factors.
struct Codes<'a> {
    file: usize,
    tensor: StoredTensor,
    inventory: &'a mut Inventory,
}

/// A tensor of scales or of biases.
struct Factor {
    file: usize,
    bytes: Range<u64>,
    float: Float,
    shape: Vec<u64>,
}

impl Factor {
    fn start(&self) -> FileOffset {
        FileOffset { file: self.file, offset: self.bytes.start }
    }
}

const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::BF16];

impl Codes<'_> {
    /// Returns the name that the unquantised tensor has.
    fn join_scaled(&mut self, name: &str, blocks: &[[u64; 2]]) -> Result<String> {
        // gpt-oss gives each group of 32 codes a dimension of its own.
        if let Some(plain) = name.strip_suffix("_blocks") {
            let scales = self.take(&format!("{plain}_scales"), &[Float::E8M0])?;
            if self.tensor.shape.split_last() != Some((&16, &scales.shape)) {
                return Err(self.misfit(&scales, "MXFP4's groups of 32"));
            }
            self.tensor.shape.clone_from(&scales.shape);
            self.set_type(WeightType::FP4(ScaleGrid::MX), 32, &scales)?;
            return Ok(plain.to_owned());
        }
        let plain = name.strip_suffix("_packed").unwrap_or(name);
        let module = plain.strip_suffix(".weight");
        // A fused stack of experts has no `.weight` in its name.
        let names = match module {
            Some(module) => SCALES.map(|part| format!("{module}.{part}")),
            None => SCALES.map(|part| format!("{plain}_{}", part.trim_start_matches("weight_"))),
        };
        let present = names.iter().find(|name| self.inventory.tensors.contains_key(*name));
        let scales = present.unwrap_or(&names[usize::from(plain != name)]);
        match dtype(&self.tensor) {
            "F8_E4M3" => {
                let scales = self.take(scales, &[&FLOATS[..], &[Float::E8M0]].concat())?;
                self.set_type(WeightType::FP8(self.grid(&scales, 1, blocks)?), 1, &scales)?;
            }
            "I32" => {
                let scales = self.take(scales, &FLOATS)?;
                let grid = self.grid(&scales, 8, blocks)?;
                if grid.rows() > 1 {
                    return Err(self.misfit(&scales, "groups within a row"));
                }
                self.set_type(WeightType::INT4(grid), 8, &scales)?;
            }
            packing => {
                let each = if packing == "F4" { 1 } else { 2 };
                let scales = self.take(scales, &[Float::E8M0, Float::UE4M3])?;
                let grid = if scales.float == Float::E8M0 { ScaleGrid::MX } else { ScaleGrid::NV };
                if self.groups(&scales).and_then(|(codes, groups)| ratio(codes, each, groups))
                    != Some(grid.cols() as u64)
                {
                    return Err(self.misfit(&scales, &format!("4-bit groups of {}", grid.cols())));
                }
                self.set_type(WeightType::FP4(grid), each, &scales)?;
                if grid == ScaleGrid::NV && !self.take_multipliers(module.unwrap_or(plain))? {
                    let [(first, _), (second, _), _] = MULTIPLIERS;
                    return Err(self.problem(&format!("is NVFP4, but has no {first} or {second}")));
                }
            }
        }
        Ok(plain.to_owned())
    }

    /// Which weights share a scale, where an element holds `each` codes. A block that the config
    /// names may be cut at the matrix's edges. Any other must divide the matrix.
    fn grid(&self, scales: &Factor, each: u64, blocks: &[[u64; 2]]) -> Result<ScaleGrid> {
        const WHOLE: u64 = ScaleGrid::WHOLE as u64;
        let find = || {
            let (stack, &[rows, elements]) = self.tensor.shape.split_last_chunk()?;
            let sides = [rows, elements.checked_mul(each)?];
            let counts = match *scales.shape.strip_prefix(stack)? {
                [] => [1, 1],
                [down] => [down, 1],
                [down, across] | [down, 1, across, 1] => [down, across],
                _ => return None,
            };
            let side = |axis: usize| match counts[axis] {
                1 if axis == 1 || rows > 1 && stack.is_empty() => WHOLE,
                count => ratio(sides[axis], 1, count).unwrap_or(0),
            };
            let fits = |block: &[u64; 2]| {
                let covers = |axis: usize| {
                    block[axis].is_power_of_two()
                        && sides[axis].max(block[axis]) <= WHOLE
                        && sides[axis].div_ceil(block[axis]) == counts[axis]
                };
                // A stack is one matrix of all its rows.
                let stacks = || stack.is_empty() || rows.is_multiple_of(block[0]);
                covers(0) && covers(1) && block[1] >= FEWEST_COLS && stacks()
            };
            blocks.iter().copied().chain([[side(0), side(1)]]).find(fits)
        };
        let [rows, cols] = find().ok_or_else(|| match blocks.first() {
            Some([rows, cols]) => self.misfit(scales, &format!("blocks of {rows} by {cols}")),
            None => self.misfit(scales, "any block whose sides are powers of two"),
        })?;
        Ok(ScaleGrid::new(scales.float, rows as usize, cols as usize))
    }

    fn join_mlx(&mut self, module: &str, group: u8) -> Result<()> {
        let [scales, biases] = ["scales", "biases"].map(|part| format!("{module}.{part}"));
        let has_bytes = self.inventory.tensors.get(&scales).is_some_and(|it| dtype(&it.1) == "U8");
        if has_bytes && !self.inventory.tensors.contains_key(&biases) {
            let scales = self.take(&scales, &[Float::E8M0])?;
            // Each mode has its own number of words for a scale.
            let words = self.groups(&scales).and_then(|(words, groups)| ratio(words, 1, groups));
            return match words {
                Some(2) => {
                    self.take_multipliers(module)?;
                    self.set_type(WeightType::FP4(ScaleGrid::NV), 8, &scales)
                }
                Some(4) => self.set_type(WeightType::FP4(ScaleGrid::MX), 8, &scales),
                Some(8) => self.set_type(WeightType::FP8(ScaleGrid::MX), 4, &scales),
                _ => Err(self.misfit(&scales, "nvfp4, mxfp4 or mxfp8")),
            };
        }
        let (scales, biases) = (self.take(&scales, &FLOATS)?, self.take(&biases, &FLOATS)?);
        if (biases.float, &biases.shape) != (scales.float, &scales.shape) {
            return Err(self.problem("has biases that differ from its scales in shape or type"));
        }
        let width_and_groups = self.groups(&scales).and_then(|(words, groups)| {
            let bits = ratio(words, 32, groups.checked_mul(group.into())?)?;
            Some((WIDTHS.into_iter().find(|&width| u64::from(width) == bits)?, groups))
        });
        let Some((bits, groups)) = width_and_groups else {
            return Err(self.misfit(&scales, &format!("groups of {group}")));
        };
        self.tensor.shape.pop();
        self.tensor.shape.push(groups);
        self.tensor.factors.biases = biases.start();
        let ty = WeightType::Affine { bits, group, factors: scales.float };
        self.set_type(ty, group.into(), &scales)
    }

    /// The length of a row of codes and of a row of scales, if every row has scales of its own.
    fn groups(&self, scales: &Factor) -> Option<(u64, u64)> {
        let ((&elements, rows), (&groups, scale_rows)) =
            (self.tensor.shape.split_last()?, scales.shape.split_last()?);
        (rows == scale_rows).then_some((elements, groups))
    }

    /// `each` is the weights that one step along the last dimension has so far stood for.
    fn set_type(&mut self, ty: WeightType, each: u64, scales: &Factor) -> Result<()> {
        let [_, .., cols] = &mut self.tensor.shape[..] else {
            return Err(self.problem("is quantised, but is not a matrix"));
        };
        *cols = cols.saturating_mul(each);
        if !cols.is_multiple_of(ty.block().0 as u64) {
            let what = format!("has {cols} columns, but {ty} needs a multiple of {}", ty.block().0);
            return Err(self.problem(&what));
        }
        (self.tensor.ty, self.tensor.factors.scales) = (Ok(ty), scales.start());
        Ok(())
    }

    fn take_multipliers(&mut self, module: &str) -> Result<bool> {
        for (part, meaning) in MULTIPLIERS {
            let name = format!("{module}.{part}");
            if self.inventory.take_multipliers(&name, meaning, self.file, &self.tensor)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn take(&mut self, name: &str, allowed: &[Float]) -> Result<Factor> {
        let Some((file, tensor)) = self.inventory.tensors.remove(name) else {
            return Err(self.problem(&format!("is quantised, but `{}` is missing", excerpt(name))));
        };
        let stated = tensor.ty.map_or_else(|name| name, |ty| ty.to_string());
        let float = match stated.as_str() {
            "F32" => Some(Float::F32),
            "F16" => Some(Float::F16),
            "BF16" => Some(Float::BF16),
            "U8" | "F8_E8M0" => Some(Float::E8M0),
            "F8_E4M3" => Some(Float::UE4M3),
            _ => None,
        };
        let (path, name) = (&self.inventory.files[file], excerpt(name));
        let Some(float) = float.filter(|float| allowed.contains(float)) else {
            let stated = excerpt(&stated);
            return Err(problem!(
                path,
                "tensor `{name}` has type {stated}, but the factors of such codes must be one of \
                 {allowed:?}"
            ));
        };
        let StoredTensor { shape, bytes, .. } = tensor;
        let size = shape.iter().try_fold(float.bytes() as u64, |size, &n| size.checked_mul(n));
        if size != Some(bytes.end - bytes.start) {
            return Err(problem!(path, "tensor `{name}` {MALFORMED}"));
        }
        Ok(Factor { file, bytes, float, shape })
    }

    /// The header could not check the size, since it did not know the type.
    fn checked(self) -> Result<StoredTensor> {
        let StoredTensor { ty, shape, bytes, .. } = &self.tensor;
        match ty.as_ref().is_ok_and(|&ty| byte_size(ty, shape) == Some(bytes.end - bytes.start)) {
            true => Ok(self.tensor),
            false => Err(self.problem(MALFORMED)),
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
        let path = &self.inventory.files[self.file];
        problem!(path, "tensor `{}` {what}", excerpt(&self.tensor.name))
    }
}

const MALFORMED: &str = "is malformed: its offsets do not fit its shape and type";

/// `count * each / parts`, if that is a whole number.
fn ratio(count: u64, each: u64, parts: u64) -> Option<u64> {
    let total = count.checked_mul(each)?;
    (parts > 0 && total.is_multiple_of(parts)).then(|| total / parts)
}
