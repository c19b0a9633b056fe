//! QueueLLM runs language models far larger than memory by streaming their weights off an SSD.
//!
//! The supported interfaces are the command line, gRPC and HTTP. `docs/architecture.md` maps the modules.
// A fuzzer's build leaves out all that its targets do not reach, which makes it quick.
#![cfg_attr(fuzzing, allow(dead_code, unused_imports))]

mod backend;
mod checkpoint;
mod cli;
mod config;
mod disk;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod grammar;
mod journal;
mod kv;
mod machine;
mod memory;
mod model;
mod net;
mod openai;
mod server;
mod show;
mod stream;
mod telemetry;
mod text;

#[cfg(not(fuzzing))]
pub use cli::main;

#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench {
    pub use crate::backend::cpu::{Cpu, Isa};
    pub use crate::backend::cuda::Cuda;
    pub use crate::backend::{
        AttentionShape, Backend, Band, CARRY, HeadPart, HeadProduct, KvType, PAGE_SLOTS, PageRef,
        Segment, Span,
    };
    pub use crate::checkpoint::{Checkpoint, Factors, Tensor, TextSource, WeightType, resolve};
    pub use crate::grammar::{Format, Grammar, Matcher, Vocabulary};
    pub use crate::memory::{Ledger, Region, system};
    pub use crate::stream::{
        BandSource, DeviceMemory, IoChoice, Matrix, Placing, ReadPlan, Streamer, StreamerSettings,
        WeightFiles,
    };
    pub use crate::text::{Message, Tokenizer};
}
