//! From a model's spec to the model itself, on one backend. The builder between them reads nothing.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;

use super::config::RopeConfig;
use super::dry_run::{RouterInput, Trace};
use super::hash_routing::ExpertTable;
use super::loader::{Parts, StoredVector};
use super::mixture::MixtureState;
use super::ngram::StoredTable;
use super::pass::{Buffer, Network, Weight};
use super::tiles::Tiling;
use super::{Capacity, Model, ModelConfig, ModelSpec, Role, Widths};
use queuellm_backend::conformance::{MatrixShape, Operations};
use queuellm_backend::{AttentionShape, Backend, Band, CacheSpec, EntryShape, KvType, blocks};
use queuellm_base::error::Result;
use queuellm_base::memory::Region;
use queuellm_cache::KvLayout;
use queuellm_formats::{Checkpoint, Tensor, WeightType};
use queuellm_io::{
    BandSource, Extent, Matrix, Mixture, Placing, ReadPlan, Resident, Table, WeightFiles,
};

/// A model's matrices cut into a backend's bands, and what it will take there.
pub struct ModelBuilder<B: Backend> {
    pub checkpoint: Checkpoint,
    pub config: ModelConfig,
    pub plan: ReadPlan,
    pub kv: KvLayout,
    pub widths: Widths,
    pub(crate) backend: Rc<B>,
    network: Rc<Network>,
    /// Without its matrices, which have become `matrices`.
    parts: Parts,
    /// By handle, each in the type that the model holds it in.
    matrices: Rc<[Matrix]>,
    /// The order of their bands. A table that is only looked up has no role.
    order: Vec<(Weight, Option<Role>)>,
    kv_type: KvType,
    caches: Vec<CacheSpec>,
    predicted_through: Vec<Option<RouterInput>>,
    carried: Vec<Vec<Buffer>>,
    /// Without the products, the caches and the rules.
    operations: Operations,
    /// The memory of the vectors, wherever they are held.
    vector_bytes: u64,
}

impl<B: Backend> ModelBuilder<B> {
    /// A model that computes with its weights exactly as they are stored.
    pub fn exact(backend: Rc<B>, spec: ModelSpec, kv_type: KvType) -> Self {
        Self::new(backend, spec, kv_type, |tensor| tensor.ty)
    }

    /// A model that only proposes, so that its float weights may be quantised as they load.
    pub fn approximate(backend: Rc<B>, spec: ModelSpec, kv_type: KvType) -> Self {
        // Eight bits halve a draft's memory and time. Four would cost it too many right guesses.
        const QUANTIZED: WeightType = WeightType::Q8_0;
        Self::new(backend, spec, kv_type, |Tensor { ty, cols, .. }| {
            if ty.is_float() && cols.is_multiple_of(QUANTIZED.block().0) { QUANTIZED } else { ty }
        })
    }

    fn new(
        backend: Rc<B>,
        spec: ModelSpec,
        kv_type: KvType,
        held_as: fn(Tensor) -> WeightType,
    ) -> Self {
        let ModelSpec { checkpoint, config, network, mut parts, trace, .. } = spec;
        let tensors = std::mem::take(&mut parts.matrices);

        // What every pass reads comes first, in the order of use. What a pass may not need follows.
        let mut order: Vec<_> = trace.cycle.iter().map(|&(it, role)| (it, Some(role))).collect();
        if !trace.cycle.iter().any(|&(weight, _)| weight == network.embedding) {
            order.push((network.embedding, None));
        }
        let routed = parts.mixtures.iter().flat_map(|experts| experts.routed.each().flatten());
        order.extend(routed.map(|&weight| (weight, Some(Role::Routed))));
        assert_eq!(order.len(), tensors.len(), "a pass uses each matrix once");

        let (mut plan, mut matrices) = (ReadPlan::new(B::BAND_BYTES), vec![None; tensors.len()]);
        for (index, &(weight, _)) in order.iter().enumerate() {
            let (tensor, is_in_cycle) = (tensors[weight.0], index < trace.cycle.len());
            let matrix = if is_in_cycle { plan.add(tensor) } else { plan.add_table(tensor) };
            matrices[weight.0].insert(matrix).ty = held_as(tensor);
        }
        let matrices: Rc<[Matrix]> =
            matrices.into_iter().map(|it| it.expect("a pass uses each matrix once")).collect();
        for experts in &parts.mixtures {
            let bands = experts.routed.each().map(|weights| {
                let [first, last] = [0, weights.len() - 1].map(|at| matrices[weights[at].0]);
                first.band_ids().start..last.band_ids().end
            });
            plan.mixtures.push(Mixture { experts: bands.collect(), used: experts.config.used });
        }

        let widths = Widths::of(&trace, &parts, tiling::<B>(&trace, &matrices, &plan));
        let caches = Vec::from_iter(trace.caches.iter().map(|&spec| match spec {
            CacheSpec::Attention(shape) => {
                CacheSpec::Attention(AttentionShape { kv_type, ..shape })
            }
            CacheSpec::Entries(shape) if shape.attention().is_some() => {
                CacheSpec::Entries(EntryShape { kv_type, ..shape })
            }
            other => other,
        }));
        let on_host = parts.mixtures.iter().flat_map(|experts| [experts.bias, experts.scales]);
        let vectors = parts.vectors.iter().map(StoredVector::len);
        let vectors = vectors.chain(parts.recurrences.iter().map(|it| it.rule.widths()[2]));
        let vectors = vectors.chain(on_host.flatten().map(|tensor| tensor.cols));
        let tables = parts.mixtures.iter().filter_map(|it| it.table).map(ExpertTable::bytes);
        let by_heads = trace.by_heads.iter().map(|&(it, map)| (shape_of(matrices[it.0]), map));
        let operations = Operations {
            head_products: distinct(by_heads),
            norm_widths: distinct(trace.operations.norm_widths),
            ..trace.operations
        };
        Self {
            operations,
            checkpoint,
            config,
            plan,
            kv: KvLayout::new(&*backend, &caches).with_first_caches(&trace.first_caches),
            widths,
            vector_bytes: vectors.map(|len| Region::footprint(4 * len)).chain(tables).sum(),
            backend,
            network,
            parts,
            matrices,
            order,
            kv_type,
            caches,
            predicted_through: trace.predicted_through,
            carried: trace.carried,
        }
    }

    /// The memory of the model without its matrices, its activations and its KV.
    pub fn fixed_bytes(&self) -> u64 {
        let overheads = self.caches.iter().map(|&spec| self.backend.overhead_bytes(spec));
        self.vector_bytes
            + self.parts.tables.iter().map(|table| Table::fixed_bytes(&table.shards)).sum::<u64>()
            + overheads.fold(0, u64::max)
            + self.plan.bands.len() as u64 * B::BUFFER_PADDING
    }

    /// The size of the n-gram tables, which are in no band.
    pub fn table_bytes(&self) -> u64 {
        self.parts.tables.iter().map(StoredTable::bytes).sum()
    }

    /// At least what the norms and biases take of a device, which rounds its allocations up.
    pub fn vector_bytes(&self) -> u64 {
        self.vector_bytes / 8 * 9
    }

    pub fn workspace_bytes(&self, capacity: Capacity) -> u64 {
        self.widths.workspace_bytes(&*self.backend, capacity)
    }

    /// The host's part of a workspace on a device.
    pub fn host_bytes(&self, capacity: Capacity) -> u64 {
        self.widths.host_bytes(&*self.backend, capacity)
    }

    /// Every matrix that a pass may multiply by.
    pub fn products(&self) -> impl Iterator<Item = (Matrix, Role)> {
        let held = |mut matrix: Matrix| {
            matrix.tensor.ty = matrix.ty;
            matrix
        };
        self.order
            .iter()
            .filter_map(move |&(weight, role)| Some((held(self.matrices[weight.0]), role?)))
    }

    /// One matrix of each type and shape that is multiplied whole, those with the most weights first.
    pub fn matrix_kinds(&self) -> Vec<Tensor> {
        let mut kinds: Vec<(Matrix, u64)> = Vec::new();
        for (matrix, _) in self.products().filter(|(_, role)| !matches!(role, Role::ByHeads(_))) {
            match kinds.iter_mut().find(|(kind, _)| shape_of(*kind) == shape_of(matrix)) {
                Some((_, bytes)) => *bytes += matrix.tensor.bytes(),
                None => kinds.push((matrix, matrix.tensor.bytes())),
            }
        }
        kinds.sort_by_key(|&(_, bytes)| Reverse(bytes));
        kinds.into_iter().map(|(matrix, _)| matrix.tensor).collect()
    }

    /// What a backend must get right to run the model.
    pub fn operations(&self) -> Operations {
        Operations {
            products: self.matrix_kinds().iter().map(|it| (it.ty, it.rows, it.cols)).collect(),
            caches: distinct(self.caches.iter().copied()),
            rules: distinct(self.parts.recurrences.iter().map(|stored| stored.rule)),
            ..self.operations.clone()
        }
    }

    /// The embedding and the output matrix.
    pub(crate) fn ends(&self) -> [Matrix; 2] {
        let output = self.order.iter().rfind(|(_, role)| *role == Some(Role::Logits));
        let (output, _) = output.expect("a pass ends with the output matrix");
        [self.network.embedding, *output].map(|weight| self.matrices[weight.0])
    }

    /// A matrix as the file has it.
    fn stored(&self, weight: Weight) -> Matrix {
        let mut matrix = self.matrices[weight.0];
        matrix.ty = matrix.tensor.ty;
        matrix
    }

    /// In the order of their bands, each stored matrix and the type that the model holds it in.
    fn conversions(&self) -> impl Iterator<Item = (Matrix, WeightType)> {
        self.order.iter().map(|&(weight, _)| (self.stored(weight), self.matrices[weight.0].ty))
    }

    /// The memory that [`ModelBuilder::load_resident`] keeps.
    pub fn resident_bytes(&self) -> u64 {
        Region::footprint(self.resident_len())
    }

    fn resident_len(&self) -> usize {
        let held_len = |(matrix, ty): (Matrix, WeightType)| match ty == matrix.ty {
            true => matrix.bands().map(|(band, _)| self.plan.bands[band].span()).sum(),
            false => matrix.rows * ty.row_bytes(matrix.cols),
        };
        self.conversions().map(held_len).sum()
    }

    /// Reads every matrix into memory, with one band's buffer to spare.
    pub fn load_resident(&self, files: &WeightFiles) -> Result<Resident<B::Buffer>> {
        let mut buffer = self.backend.buffer_allocator()(self.resident_len())?;
        let mut stored = Region::new(self.plan.buffer_len())?;
        let (mut starts, mut filled) = (Vec::new(), 0);
        for (matrix, ty) in self.conversions() {
            let mut values = vec![0.0; matrix.cols];
            for (band, _) in matrix.bands() {
                let extents = self.plan.bands[band];
                files.read_band(extents, &mut stored, false)?;
                starts.push(filled);
                let rows = &stored[extents.start()..][..extents.span()];
                if ty == matrix.ty {
                    buffer[filled..][..rows.len()].copy_from_slice(rows);
                    filled += rows.len();
                    continue;
                }
                for row in rows.chunks(matrix.ty.row_bytes(matrix.cols)) {
                    let held = &mut buffer[filled..][..ty.row_bytes(matrix.cols)];
                    filled += held.len();
                    blocks::dequantize(matrix.ty, row, &mut values);
                    blocks::quantize(&values, held);
                }
            }
        }
        Ok(Resident { buffer, starts, on_device: None })
    }

    /// At least what [`ModelBuilder::copy_to_device`] takes there.
    pub fn device_bytes(&self) -> u64 {
        /// What aligns a band's parts.
        const BAND_PADDING: usize = 1 << 10;
        self.backend.rows_bytes((self.resident_len() + BAND_PADDING * self.plan.bands.len()) / 4)
    }

    /// Gives resident matrices a copy in the device's own memory, if they fit.
    pub fn copy_to_device(&self, resident: &mut Resident<B::Buffer>) -> Result<()> {
        let Some(device) = self.backend.device_memory() else { return Ok(()) };
        let mut parts = Vec::new();
        for (mut matrix, ty) in self.conversions() {
            matrix.ty = ty;
            for (band, rows) in matrix.bands() {
                let whole = 0..rows.len();
                parts.extend(Band::of(matrix, rows, &(), resident.starts[band]).parts(whole));
            }
        }
        if let Ok(memory) = device.ledger.reserve((device.footprint)(&parts)) {
            let copy = (device.copy)(&resident.buffer, &parts, Placing::Alone)?;
            resident.on_device = copy.map(|(copy, _)| (copy, memory));
        }
        Ok(())
    }

    /// Reads the norms, and joins them to a source of the bands in [`ModelBuilder::plan`].
    pub fn build(
        &self,
        files: &Arc<WeightFiles>,
        bands: impl BandSource<B::Buffer> + 'static,
    ) -> Result<Model<B>> {
        let Parts { vectors, ropes, mixtures, recurrences, .. } = &self.parts;
        let vectors = vectors.iter().map(|vector| {
            let mut values = vector.values(read_vector(files, vector.tensor)?);
            let factors = read_vector(files, vector.factors)?;
            values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
            let mut rows = self.backend.new_rows(values.len())?;
            self.backend.upload(&values, vector.cols, &mut rows);
            Ok(rows)
        });
        let mixtures = mixtures.iter().enumerate().map(|(index, experts)| {
            Ok(MixtureState {
                experts: Rc::clone(experts),
                bias: read_vector(files, experts.bias)?,
                table: (experts.table)
                    .map(|stored| {
                        ExpertTable::read(&self.checkpoint, files, stored, experts.config)
                    })
                    .transpose()?,
                scales: read_vector(files, experts.scales)?,
                predicted_through: self.predicted_through[index],
                carried: self.carried[index].clone(),
                predictors: RefCell::default(),
            })
        });
        let recurrences = recurrences.iter().map(|stored| {
            let values = stored.tensors.iter().map(|&tensor| read_vector(files, Some(tensor)));
            let values = stored.parameters(&values.collect::<Result<Vec<_>>>()?.concat());
            let mut rows = self.backend.new_rows(values.len())?;
            self.backend.upload(&values, values.len(), &mut rows);
            Ok((stored.rule, Rc::new(rows)))
        });
        Ok(Model {
            config: self.config.clone(),
            kv: self.kv.clone(),
            kv_type: self.kv_type,
            widths: self.widths,
            backend: Rc::clone(&self.backend),
            bands: Box::new(bands),
            network: Rc::clone(&self.network),
            matrices: Rc::clone(&self.matrices),
            vectors: vectors.collect::<Result<_>>()?,
            ropes: ropes.iter().map(RopeConfig::table).collect(),
            mixtures: mixtures.collect::<Result<_>>()?,
            recurrences: recurrences.collect::<Result<_>>()?,
            tables: self
                .parts
                .tables
                .iter()
                .map(|table| table.open(files))
                .collect::<Result<_>>()?,
        })
    }
}

fn shape_of(Matrix { ty, rows, cols, .. }: Matrix) -> MatrixShape {
    (ty, rows, cols)
}

fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

fn tiling<B: Backend>(trace: &Trace, matrices: &[Matrix], plan: &ReadPlan) -> Tiling {
    let bands_of = |start: usize, end: usize| -> usize {
        trace.cycle[start..end].iter().map(|(it, _)| matrices[it.0].band_ids().len()).sum()
    };
    let starts = [&[0], &trace.layer_ends[..]].concat();
    let layers = starts.windows(2).map(|ends| bands_of(ends[0], ends[1]));
    let experts = plan.mixtures.iter().flat_map(|it| &it.experts).map(|bands| bands.len());
    // A small band may lie in a buffer that any band fits.
    let buffer_bytes = Region::footprint(plan.buffer_len()) + B::BUFFER_PADDING;
    Tiling {
        rows: B::TILE_ROWS,
        logit_rows: B::TILE_ROWS / 4,
        layer_bytes: layers.chain(experts).fold(0, usize::max) as u64 * buffer_bytes,
        head_bytes: bands_of(starts[starts.len() - 1], trace.cycle.len()) as u64 * buffer_bytes,
    }
}

/// Empty if there is no tensor.
fn read_vector(files: &WeightFiles, tensor: Option<Tensor>) -> Result<Vec<f32>> {
    let Some(Tensor { file, offset, ty, rows, cols, .. }) = tensor else { return Ok(Vec::new()) };
    let extent = Extent { file, offset, len: rows * ty.row_bytes(cols) };
    let mut values = vec![0.0; rows * cols];
    files.read_now(extent, |bytes| blocks::dequantize(ty, bytes, &mut values))?;
    Ok(values)
}
