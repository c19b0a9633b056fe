//! Rewrites the fixtures' weight files, for tests of odd and damaged ones.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::{edit_json, model, random_model, temp_dir};

pub struct Safetensors {
    path: PathBuf,
    pub header: Map<String, Value>,
    data: Vec<u8>,
}

impl Safetensors {
    /// Rewrites `model.safetensors`. Its data then starts at an offset that is 2 past a multiple of
    /// 8: the format allows it, and it suits no type but the 16-bit ones.
    pub fn edit(folder: &Path, edit: impl FnOnce(&mut Self)) {
        let path = folder.join("model.safetensors");
        let bytes = fs::read(&path).unwrap();
        let (length, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let header = serde_json::from_slice(header).unwrap();
        let mut file = Self { path, header, data: data.to_vec() };
        edit(&mut file);

        let mut header = serde_json::to_vec(&file.header).unwrap();
        header.resize(header.len().next_multiple_of(8) + 2, b' ');
        let length = (header.len() as u64).to_le_bytes();
        fs::write(file.path, [&length[..], &header, &file.data].concat()).unwrap();
    }

    /// Appends a vector of F32 zeros.
    pub fn add(&mut self, name: &str, len: usize) {
        let range = [self.data.len(), self.data.len() + 4 * len];
        self.data.resize(range[1], 0);
        let entry = json!({"dtype": "F32", "shape": [len], "data_offsets": range});
        self.header.insert(name.to_owned(), entry);
    }

    /// Appends zeros with the type and the shape of an entry of the header.
    pub fn add_zeros_like(&mut self, name: &str, like: &Value) {
        let [start, end] = [0, 1].map(|at| like["data_offsets"][at].as_u64().unwrap() as usize);
        let (range, mut entry) = ([self.data.len(), self.data.len() + end - start], like.clone());
        self.data.resize(range[1], 0);
        entry["data_offsets"] = json!(range);
        self.header.insert(name.to_owned(), entry);
    }

    /// Adds an F32 vector.
    pub fn add_values(&mut self, name: &str, values: &[f32]) {
        let start = self.data.len();
        self.add(name, values.len());
        self.data.splice(start.., values.iter().flat_map(|value| value.to_le_bytes()));
    }

    /// The bytes of one row of a matrix.
    pub fn row(&mut self, name: &str, index: usize) -> &mut [u8] {
        let number = |key: &str, at: usize| self.header[name][key][at].as_u64().unwrap() as usize;
        let (start, end) = (number("data_offsets", 0), number("data_offsets", 1));
        let len = (end - start) / number("shape", 0);
        &mut self.data[start + index * len..][..len]
    }

    /// Replaces a matrix of 16-bit floats by a larger one, which is zero wherever it has grown.
    pub fn pad(&mut self, name: &str, [rows, cols]: [usize; 2]) {
        let old_rows = self.header[name]["shape"][0].as_u64().unwrap() as usize;
        let mut padded = vec![0; 2 * rows * cols];
        for (index, row) in padded.chunks_mut(2 * cols).take(old_rows).enumerate() {
            let old = self.row(name, index);
            row[..old.len()].copy_from_slice(old);
        }
        let range = [self.data.len(), self.data.len() + padded.len()];
        self.data.extend(padded);
        self.header[name]["shape"] = json!([rows, cols]);
        self.header[name]["data_offsets"] = json!(range);
    }

    /// Replaces tensors of one type by a tensor of their values, one after another.
    pub fn join(&mut self, parts: impl Iterator<Item = String>, name: &str, shape: &[usize]) {
        let (start, mut dtype) = (self.data.len(), Value::Null);
        for part in parts {
            let mut entry = self.header.remove(&part).expect(&part);
            let [from, to]: [usize; 2] =
                serde_json::from_value(entry["data_offsets"].take()).unwrap();
            self.data.extend_from_within(from..to);
            dtype = entry["dtype"].take();
        }
        let range = [start, self.data.len()];
        self.header
            .insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": range}));
    }

    pub fn rename(&mut self, rename: impl Fn(&str) -> String) {
        self.header.remove("__metadata__");
        self.header =
            self.header.iter().map(|(name, entry)| (rename(name), entry.clone())).collect();
    }
}

/// Random models in FP8, in MLX's 4 bits and in MXFP4, each with about `bytes` of weights. Their
/// codes and factors are the first bytes of a larger BF16 model's tensors.
pub fn random_quantised_models(bytes: u64) -> [TempDir; 3] {
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let (mlx, fp4) = (json!({"bits": 4, "group_size": 64}), json!({"quant_method": "mxfp4"}));
    [(fp8, 2), (mlx, 4), (fp4, 4)].map(|(settings, shrinks)| {
        let (folder, is_mlx) = (random_model(bytes * shrinks), settings["bits"] == 4);
        let is_fp4 = settings["quant_method"] == "mxfp4";
        edit_json(&folder.path().join("config.json"), |config| {
            config["quantization_config"] = settings
        });
        Safetensors::edit(folder.path(), |file| {
            for (name, entry) in file.header.clone() {
                let module = name.trim_end_matches(".weight");
                if !(module.ends_with("_proj") || is_mlx && module.ends_with("embed_tokens")) {
                    continue;
                }
                let [rows, cols]: [u64; 2] =
                    serde_json::from_value(entry["shape"].clone()).unwrap();
                let factors = |part| (part, "BF16", 2, [rows, cols / 64]);
                let parts = match is_mlx {
                    true => vec![
                        ("weight", "U32", 4, [rows, cols / 8]),
                        factors("scales"),
                        factors("biases"),
                    ],
                    false if is_fp4 => vec![
                        ("weight", "U8", 1, [rows, cols / 2]),
                        ("scale", "U8", 1, [rows, cols / 32]),
                    ],
                    false => vec![
                        ("weight", "F8_E4M3", 1, [rows, cols]),
                        ("weight_scale_inv", "BF16", 2, [rows / 128, cols / 128]),
                    ],
                };
                let mut start = entry["data_offsets"][0].as_u64().unwrap();
                for (part, dtype, size, shape) in parts {
                    let range = [start, start + size * shape[0] * shape[1]];
                    let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": range});
                    file.header.insert(format!("{module}.{part}"), entry);
                    start = range[1];
                    if part == "scale" {
                        let scales = &mut file.data[range[0] as usize..range[1] as usize];
                        scales.iter_mut().for_each(|scale| *scale = 118 + *scale % 3);
                    }
                }
            }
        });
        folder
    })
}

/// A folder with a copy of `llama3.gguf` as `model.gguf`, in which `bytes` overwrite what lies
/// `skip` bytes after the first `landmark`.
pub fn patched_gguf(landmark: &str, skip: usize, bytes: &[u8]) -> TempDir {
    let mut file = fs::read(model("llama3.gguf")).unwrap();
    let found = file.windows(landmark.len()).position(|window| window == landmark.as_bytes());
    file[found.unwrap() + landmark.len() + skip..][..bytes.len()].copy_from_slice(bytes);
    let folder = temp_dir();
    fs::write(folder.path().join("model.gguf"), file).unwrap();
    folder
}
