//! The kernels, and the Metal source that MLX compiles for each when it is first launched.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::launch::ARGUMENT_WORDS;
use super::weights;
use queuellm_formats::WeightType;

/// Metal's 31 buffer arguments, less the table and the two tokens.
pub const MOST_BUFFERS: usize = 28;

macro_rules! functions {
    ($($name:ident: $function:ident($arguments:ident $(, $shared:ident)?), $buffers:expr, $($file:literal),+;)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Function {
            $($name,)+
        }

        impl Function {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($function),)+
                }
            }

            /// How many buffers a launch may have.
            pub fn buffers(self) -> usize {
                match self {
                    $(Self::$name => $buffers,)+
                }
            }

            /// The types of its arguments and of any threadgroup memory, and its files.
            fn parts(self) -> (&'static [&'static str], &'static [&'static str]) {
                match self {
                    $(Self::$name => (
                        &[stringify!($arguments) $(, stringify!($shared))?],
                        &[$(include_str!(concat!("kernels/", $file, ".metal"))),+],
                    ),)+
                }
            }
        }
    };
}

functions! {
    // Name: function(arguments, threadgroup memory), buffers, files.
    CopyRows: copy_rows(RowCopy), 2, "copy";
    CopyScattered: copy_scattered(Moves), MOST_BUFFERS, "copy";
    RmsNorm: rms_norm(Norm, Sums), 3, "rows";
    Center: center(Centering, Sums), 1, "rows";
    Rope: rope(Rotation), 2, "rows";
    Gate: gate(Gating), 2, "rows";
    AddRows: add_rows(Addition), 2, "rows";
    AddTerms: add_terms(Terms), 2, "rows";
    Sinkhorn: sinkhorn(Balancing), 3, "streams";
    SumStreams: sum_streams(Streams), 3, "streams";
    AddToStreams: add_to_streams(Streams), 3, "streams";
    WeighStreams: weigh_streams(Weighing), 2, "streams";
    Multiply: multiply(Product, SliceSums), 4, "weights", "product";
    MultiplyTiles: multiply_tiles(Product, InputTile), 4, "weights", "product";
    MultiplyTransposed: multiply_transposed(Product), 4, "weights", "product";
    FillSlots: fill_slots(Fillings), MOST_BUFFERS, "rounding", "pages";
    Attend: attend(Attention, AttentionTile), MOST_BUFFERS, "attention";
    FoldBlocks: fold_blocks(Attention), 5, "attention";
    WriteEntries: write_entries(EntryWrites), MOST_BUFFERS, "rounding", "entries";
    PoolEntries: pool_entries(Pools), MOST_BUFFERS, "rounding", "entries";
    ScoreEntries: score_entries(Scoring), MOST_BUFFERS, "scores";
    Convolve: convolve(Convolution), MOST_BUFFERS, "walks", "convolution";
    DeltaGates: delta_gates(Delta), MOST_BUFFERS, "walks", "delta";
    DeltaRule: delta_rule(Delta), MOST_BUFFERS, "walks", "delta";
}

/// A function, with what is fixed when it is compiled. None of that follows the number of rows.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub function: Function,
    pub constants: Vec<(&'static str, usize)>,
    pub weights: Option<WeightType>,
}

impl From<Function> for Kernel {
    fn from(function: Function) -> Self {
        function.with([])
    }
}

impl Function {
    pub fn with<const N: usize>(self, constants: [(&'static str, usize); N]) -> Kernel {
        Kernel { function: self, constants: constants.into(), weights: None }
    }
}

/// What MLX is given. It writes the kernel's signature between the header and the body.
pub struct Source {
    /// MLX keeps libraries by name, so this follows from the text.
    pub name: String,
    pub inputs: Vec<String>,
    pub header: String,
    pub body: String,
}

impl Kernel {
    pub fn source(&self) -> Source {
        let (function, buffers) = (self.function.name(), self.function.buffers());
        let (types, files) = self.function.parts();

        // MLX's safe math mode rules out reordering, but not the fusing of a product with a sum.
        let mut header = "#include <metal_simdgroup_matrix>\n#include <metal_stdlib>\n\
            #pragma METAL fp contract(off)\n#pragma clang fp contract(off)\nusing namespace metal;\n"
            .to_owned();
        let numbers = self.constants.iter().copied().chain([("BUFFERS", buffers)]);
        let numbers = numbers.map(|(name, value)| (name, format!("{value}u")));
        for (name, value) in numbers.chain(self.weights.into_iter().flat_map(weights::constants)) {
            let _ = writeln!(header, "#define {name} {value}");
        }
        header += "namespace queuellm {\n";
        // MLX copies and compares the text for every launch.
        let files = [include_str!("kernels/common.metal")].into_iter().chain(files.iter().copied());
        for line in files.flat_map(str::lines).map(str::trim) {
            if !line.is_empty() && !line.starts_with("//") {
                header.extend([line, "\n"]);
            }
        }
        // MLX declares every input as const, and a kernel writes to some. The table, which alone has
        // the type int32_t, stays const, so that its loads can leave the loops.
        header += "typedef const uint Word;\n}\n#define const\n#define int32_t queuellm::Word\n";

        let names = Vec::from_iter((0..buffers).map(|index| format!("buffer{index}")));
        let pointers = Vec::from_iter(names.iter().map(|name| format!("(device uchar*){name}")));
        let (pointers, arguments) = (pointers.join(", "), types[0]);
        let (memory, held) = match types.get(1) {
            Some(ty) => (format!("threadgroup queuellm::{ty} held;\n"), ", held"),
            None => Default::default(),
        };
        let body = format!(
            "#undef const\n#undef int32_t\n{memory}\
            static_assert(sizeof(queuellm::{arguments}) <= 4 * {ARGUMENT_WORDS}, \"too many arguments\");\n\
            queuellm::Launch launch = {{table, {{{pointers}}}, threadgroup_position_in_grid, \
            threads_per_threadgroup.x, simdgroup_index_in_threadgroup, thread_index_in_simdgroup, \
            32 * simdgroup_index_in_threadgroup + thread_index_in_simdgroup}};\n\
            queuellm::{function}(launch, queuellm::item<queuellm::{arguments}>(launch, 0, 0){held});"
        );

        let mut hasher = DefaultHasher::new();
        (&header, &body).hash(&mut hasher);
        let inputs = ["table", "last_token"].map(String::from).into_iter().chain(names).collect();
        Source { name: format!("{function}_{:016x}", hasher.finish()), inputs, header, body }
    }
}
