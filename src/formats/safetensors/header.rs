//! The header of a safetensors file: a length, then JSON that places each tensor.

use std::fmt;

use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::WeightType;
use crate::file::{ModelFile, excerpt, problem, truncated};
use crate::stored::{MAX_TENSORS, StoredTensor, byte_size, check_extents};
use queuellm_base::error::Result;

const MAX_HEADER_BYTES: u64 = 32 << 20;

pub struct Header {
    pub bytes: u64,
    pub tensors: Vec<StoredTensor>,
}

/// The size that the start of a file declares for its header, or zero if that is not valid.
pub fn header_bytes(start: &[u8]) -> u64 {
    let length = start.first_chunk().copied().map(u64::from_le_bytes);
    length.filter(|&length| length <= MAX_HEADER_BYTES).map_or(0, |length| 8 + length)
}

pub fn read(file: &ModelFile) -> Result<Header> {
    let path = &file.path;
    let signature = file.signature()?;
    let Some(length) = signature.first_chunk().copied().map(u64::from_le_bytes) else {
        return Err(truncated(path, file.len, 8));
    };
    if length > MAX_HEADER_BYTES {
        return Err(problem!(
            path,
            "is not a valid safetensors file: it declares a header of {length} bytes, and the \
             limit is {MAX_HEADER_BYTES}"
        ));
    }
    let bytes = 8 + length;
    if bytes > file.len {
        return Err(truncated(path, file.len, bytes));
    }
    let Listing(listing) = serde_json::from_slice(&file.read(8..bytes)?).map_err(|error| {
        problem!(path, "its safetensors header is malformed: {}", excerpt(&error.to_string()))
    })?;

    let mut tensors = Vec::with_capacity(listing.len());
    for (name, listed) in listing {
        let Some(tensor) = listed.place(&name, bytes) else {
            let name = excerpt(&name);
            return Err(problem!(
                path,
                "is malformed: the offsets of tensor `{name}` do not fit its shape and type"
            ));
        };
        tensors.push(tensor);
    }
    let end = check_extents(path, file.len, &mut tensors)?.unwrap_or(bytes);
    if end < file.len {
        return Err(problem!(
            path,
            "has {} bytes after its last tensor; if shards were joined with `cat`, use the \
             separate shards instead",
            file.len - end
        ));
    }
    Ok(Header { bytes, tensors })
}

#[derive(Deserialize)]
struct Listed {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

impl Listed {
    fn place(self, name: &str, data_start: u64) -> Option<StoredTensor> {
        let ty = match self.dtype.as_str() {
            "F32" => Ok(WeightType::F32),
            "F16" => Ok(WeightType::F16),
            "BF16" => Ok(WeightType::BF16),
            _ => Err(self.dtype),
        };
        let [start, end] = self.data_offsets;
        let size = end.checked_sub(start)?;
        if ty.as_ref().is_ok_and(|&ty| byte_size(ty, &self.shape) != Some(size)) {
            return None;
        }
        let bytes = data_start.checked_add(start)?..data_start.checked_add(end)?;
        Some(StoredTensor {
            name: name.to_owned(),
            shape: self.shape,
            ty,
            bytes,
            factors: Default::default(),
        })
    }
}

/// The header's entries. A map would hide a repeated name, and could not skip `__metadata__`.
struct Listing(Vec<(String, Listed)>);

impl<'de> Deserialize<'de> for Listing {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Listing {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else if self.0.len() == MAX_TENSORS {
                return Err(de::Error::custom(format!("more than {MAX_TENSORS} tensors")));
            } else {
                self.0.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}
