//! The header of a GGUF file: key-value pairs, then a table of tensors.

use std::io::{BufReader, Read};
use std::path::Path;

use super::MAGIC;
use crate::WeightType;
use crate::file::{ModelFile, excerpt, problem, truncated, unreadable};
use crate::metadata::{Metadata, Value};
use crate::stored::{MAX_TENSORS, StoredTensor, byte_size, check_extents, integer_bytes};
use crate::weight_type::unsupported_gguf_type;
use queuellm_base::error::{Error, Result};

// Nearly all of a header is the tokenizer. These allow for half a million tokens.
pub const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_ARRAY_ITEMS: u64 = 1 << 21;
const MAX_KEYS: u64 = 1 << 14;
const MAX_RANK: u64 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;

pub struct Header {
    pub bytes: u64,
    pub metadata: Metadata,
    pub tensors: Vec<StoredTensor>,
    /// Where the file should end, padding included.
    pub end: u64,
}

pub fn read(file: &ModelFile) -> Result<Header> {
    file.signature()?;
    let mut parser = Parser {
        path: &file.path,
        file_len: file.len,
        input: BufReader::with_capacity(256 << 10, file.reader()),
        position: 0,
        items_left: MAX_ARRAY_ITEMS,
    };
    parser.version()?;
    let tensor_count = parser.count("tensors", MAX_TENSORS as u64)?;
    let metadata = parser.metadata()?;
    let mut tensors = (0..tensor_count).map(|_| parser.tensor()).collect::<Result<Vec<_>>>()?;

    let alignment = match metadata.get("general.alignment") {
        None => DEFAULT_ALIGNMENT,
        Some(&Value::Int(n @ 1..=0xffff_ffff)) if (n as u64).is_power_of_two() => n as u64,
        Some(_) => return Err(parser.malformed("`general.alignment` is not a power of two")),
    };
    let data_start = parser.position.next_multiple_of(alignment);
    for StoredTensor { name, bytes, .. } in &mut tensors {
        match bytes.end.checked_add(data_start) {
            Some(end) if bytes.start.is_multiple_of(alignment) => {
                *bytes = bytes.start + data_start..end;
            }
            _ => return Err(parser.bad_tensor(name, "a misaligned or impossible offset")),
        }
    }
    let end = check_extents(&file.path, file.len, &mut tensors)?.unwrap_or(data_start);
    Ok(Header { bytes: parser.position, metadata, tensors, end: end.next_multiple_of(alignment) })
}

/// The type of a metadata value.
#[derive(Clone, Copy)]
enum Kind {
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Bool,
    Text,
    Array,
}

struct Parser<'a, R> {
    path: &'a Path,
    file_len: u64,
    input: R,
    position: u64,
    /// An item takes several times its stored size in memory, so all arrays share one limit.
    items_left: u64,
}

impl<R: Read> Parser<'_, R> {
    fn version(&mut self) -> Result<()> {
        if self.unsigned(4)? != u64::from(u32::from_le_bytes(*MAGIC)) {
            return Err(problem!(self.path, "is not a GGUF file: its magic number is wrong"));
        }
        match self.unsigned(4)? as u32 {
            2 | 3 => Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => {
                Err(problem!(self.path, "is a big-endian GGUF file, which is not supported"))
            }
            version => Err(problem!(
                self.path,
                "is GGUF version {version}, which is not supported; versions 2 and 3 are"
            )),
        }
    }

    fn metadata(&mut self) -> Result<Metadata> {
        let mut metadata = Metadata::new();
        for _ in 0..self.count("keys", MAX_KEYS)? {
            let key = self.text()?;
            if metadata.contains_key(&key) {
                return Err(self.malformed(&format!("key `{}` appears twice", excerpt(&key))));
            }
            let value = match self.kind()? {
                Kind::Bool => Value::Bool(self.unsigned(1)? != 0),
                Kind::Unsigned(size) => Value::Int(self.saturated(size)?),
                Kind::Signed(size) => Value::Int(self.signed(size)?),
                Kind::Float(size) => Value::Float(self.float(size)?),
                Kind::Text => Value::Text(self.text()?),
                Kind::Array => self.array(&key)?,
            };
            metadata.insert(key, value);
        }
        Ok(metadata)
    }

    fn array(&mut self, key: &str) -> Result<Value> {
        let kind = self.kind()?;
        let count = self.count("array items", self.items_left)?;
        self.items_left -= count;
        Ok(match kind {
            Kind::Bool => Value::Ints(self.repeat(count, |p| p.saturated(1))?),
            Kind::Unsigned(size) => Value::Ints(self.repeat(count, |p| p.saturated(size))?),
            Kind::Signed(size) => Value::Ints(self.repeat(count, |p| p.signed(size))?),
            Kind::Float(size) => Value::Floats(self.repeat(count, |p| Ok(p.float(size)? as f32))?),
            Kind::Text => Value::Texts(self.repeat(count, Self::text)?),
            Kind::Array => {
                let key = excerpt(key);
                return Err(problem!(
                    self.path,
                    "`{key}` is a nested array, which is not supported"
                ));
            }
        })
    }

    fn repeat<T>(&mut self, count: u64, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.require(count)?;
        let mut items = Vec::with_capacity(count as usize);
        for _ in 0..count {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn kind(&mut self) -> Result<Kind> {
        Ok(match self.unsigned(4)? {
            0 => Kind::Unsigned(1),
            1 => Kind::Signed(1),
            2 => Kind::Unsigned(2),
            3 => Kind::Signed(2),
            4 => Kind::Unsigned(4),
            5 => Kind::Signed(4),
            6 => Kind::Float(4),
            7 => Kind::Bool,
            8 => Kind::Text,
            9 => Kind::Array,
            10 => Kind::Unsigned(8),
            11 => Kind::Signed(8),
            12 => Kind::Float(8),
            other => return Err(self.malformed(&format!("a value has unknown type {other}"))),
        })
    }

    /// Its `bytes` count from the start of the data. A tensor of a type that we lack has none.
    fn tensor(&mut self) -> Result<StoredTensor> {
        let name = self.text()?;
        let rank = self.unsigned(4)?;
        if rank > MAX_RANK {
            return Err(self.bad_tensor(&name, &format!("{rank} dimensions")));
        }
        let mut shape = self.repeat(rank, |parser| parser.unsigned(8))?;
        shape.reverse();
        let id = self.unsigned(4)?;
        let ty = WeightType::from_gguf(id).ok_or_else(|| unsupported_gguf_type(id));
        let start = self.unsigned(8)?;
        let size = match (&ty, integer_bytes(&ty)) {
            (&Ok(ty), _) => byte_size(ty, &shape),
            (_, Some(each)) => shape.iter().try_fold(each as u64, |size, &n| size.checked_mul(n)),
            _ => Some(0),
        };
        match size.and_then(|size| start.checked_add(size)) {
            Some(end) => {
                Ok(StoredTensor { name, shape, ty, bytes: start..end, factors: Default::default() })
            }
            None => {
                Err(self.bad_tensor(&name, &format!("shape {shape:?}, impossible for its type")))
            }
        }
    }

    fn count(&mut self, things: &str, max: u64) -> Result<u64> {
        match self.unsigned(8)? {
            count if count <= max => Ok(count),
            count => Err(self.malformed(&format!("it declares {count} {things}, over the limit"))),
        }
    }

    /// A few published vocabularies hold tokens that are not UTF-8, and are otherwise usable.
    fn text(&mut self) -> Result<String> {
        let len = self.count("bytes in a string", MAX_HEADER_BYTES)?;
        self.require(len)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    fn unsigned(&mut self, size: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..size])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn saturated(&mut self, size: usize) -> Result<i64> {
        Ok(self.unsigned(size)?.try_into().unwrap_or(i64::MAX))
    }

    fn signed(&mut self, size: usize) -> Result<i64> {
        let unused_bits = 64 - 8 * size;
        Ok((self.unsigned(size)? << unused_bits).cast_signed() >> unused_bits)
    }

    fn float(&mut self, size: usize) -> Result<f64> {
        let bits = self.unsigned(size)?;
        Ok(if size == 4 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) })
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.require(bytes.len() as u64)?;
        self.input
            .read_exact(bytes)
            .map_err(|error| unreadable(self.path, self.position, &error))?;
        self.position += bytes.len() as u64;
        Ok(())
    }

    /// Checks that `len` more bytes can follow, before anything is allocated for them.
    fn require(&self, len: u64) -> Result<()> {
        match self.position + len {
            end if end > self.file_len => Err(truncated(self.path, self.file_len, end)),
            end if end > MAX_HEADER_BYTES => {
                Err(self.malformed(&format!("it is over the limit of {MAX_HEADER_BYTES} bytes")))
            }
            _ => Ok(()),
        }
    }

    fn malformed(&self, cause: &str) -> Error {
        problem!(self.path, "its GGUF header is malformed: {cause}")
    }

    fn bad_tensor(&self, name: &str, fault: &str) -> Error {
        self.malformed(&format!("tensor `{}` has {fault}", excerpt(name)))
    }
}
