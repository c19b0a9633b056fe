//! From a checkpoint to a model: first a blueprint, which costs nothing, and then the model itself.

use std::rc::Rc;

use super::network::{Network, attention_shape};
use super::{Capacity, Device, Model, Widths};
use queuellm_backend::{AttentionShape, Backend, Band, HeadProduct, KvType, blocks};
use queuellm_base::error::Result;
use queuellm_base::memory::Region;
use queuellm_cache::KvLayout;
use queuellm_formats::{Checkpoint, Tensor, WeightType};
use queuellm_io::{BandSource, Extent, Matrix, Mixture, Placing, ReadPlan, Resident, WeightFiles};

/// What a family names its weights to.
pub struct Loader<'a, Vector> {
    pub checkpoint: &'a Checkpoint,
    /// The matrices that are multiplied a head at a time.
    pub by_heads: Vec<(Matrix, HeadProduct)>,
    plan: ReadPlan,
    /// Each matrix as the file has it, and the type that the model holds it in.
    matrices: Vec<(Matrix, WeightType)>,
    quantize: bool,
    load_vector: &'a mut dyn FnMut(&[f32]) -> Result<Vector>,
    /// Unset while the model is only being measured.
    files: Option<&'a WeightFiles>,
    /// The memory of the vectors, wherever they are held.
    vector_bytes: u64,
}

impl<Vector> Loader<'_, Vector> {
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vector> {
        let values = self.values(name, len)?;
        (self.load_vector)(&values)
    }

    /// A vector that stays on the host.
    pub fn values(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let Tensor { file, offset, ty, .. } = self.checkpoint.tensor(name, 1, len)?;
        self.vector_bytes += Region::footprint(4 * len);
        let Some(files) = self.files else { return Ok(Vec::new()) };
        let (extent, mut values) =
            (Extent { file, offset, len: ty.row_bytes(len) }, vec![0.0; len]);
        files.read_now(extent, |bytes| blocks::dequantize(ty, bytes, &mut values))?;
        Ok(values)
    }

    pub fn matrix(&mut self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let matrix = self.plan.add(self.checkpoint.tensor(name, rows, cols)?);
        Ok(self.hold(matrix))
    }

    /// A matrix of which a pass looks up a few rows.
    pub fn table(&mut self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(self.on_demand(self.checkpoint.tensor(name, rows, cols)?))
    }

    /// A matrix that is outside the cycle of reads, since a pass may not need it.
    pub fn on_demand(&mut self, tensor: Tensor) -> Matrix {
        let matrix = self.plan.add_table(tensor);
        self.hold(matrix)
    }

    /// Says that the latest matrices are a layer's routed experts, and returns their mixture.
    pub fn mixture(&mut self, mixture: Mixture) -> usize {
        self.plan.mixtures.push(mixture);
        self.plan.mixtures.len() - 1
    }

    fn hold(&mut self, stored: Matrix) -> Matrix {
        // Eight bits halve a draft's memory and time. Four would cost it too many right guesses.
        let (quantized, mut held) = (WeightType::Q8_0, stored);
        if self.quantize && stored.ty.is_float() && stored.cols.is_multiple_of(quantized.block().0)
        {
            held.ty = quantized;
        }
        self.matrices.push((stored, held.ty));
        held
    }
}

/// Which of a pass's rows a matrix multiplies, and how.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    EveryRow,
    ByHeads(HeadProduct),
    /// Those that chose its expert.
    Routed,
    Logits,
}

/// A model whose every tensor has been found and checked, with nothing read yet.
pub struct Blueprint<B: Backend> {
    pub checkpoint: Checkpoint,
    pub plan: ReadPlan,
    pub kv: KvLayout,
    pub widths: Widths,
    backend: Rc<B>,
    by_heads: Vec<(Matrix, HeadProduct)>,
    matrices: Vec<(Matrix, WeightType)>,
    quantize: bool,
    vector_bytes: u64,
}

impl<B: Backend> Blueprint<B> {
    /// A model that computes with its weights exactly as they are stored.
    pub fn exact(backend: Rc<B>, checkpoint: Checkpoint, kv_type: KvType) -> Result<Self> {
        Self::new(backend, checkpoint, kv_type, false)
    }

    /// A model that only proposes, so that its float weights may be quantised as they load.
    pub fn approximate(backend: Rc<B>, checkpoint: Checkpoint, kv_type: KvType) -> Result<Self> {
        Self::new(backend, checkpoint, kv_type, true)
    }

    fn new(
        backend: Rc<B>,
        checkpoint: Checkpoint,
        kv_type: KvType,
        quantize: bool,
    ) -> Result<Self> {
        let mut discard = |_: &[f32]| Ok(());
        let mut loader = Self::loader(&checkpoint, quantize, None, &mut discard);
        Network::load(&checkpoint.config, &mut loader)?;
        let Loader { by_heads, plan, matrices, vector_bytes, .. } = loader;
        let config = &checkpoint.config;
        let shape = AttentionShape { kv_type, ..attention_shape(config) };
        let kv = KvLayout::new(&*backend, shape, config.layers);
        let widths = Widths::of(config);
        Ok(Self {
            checkpoint,
            plan,
            kv,
            widths,
            backend,
            by_heads,
            matrices,
            quantize,
            vector_bytes,
        })
    }

    fn loader<'a, Vector>(
        checkpoint: &'a Checkpoint,
        quantize: bool,
        files: Option<&'a WeightFiles>,
        load_vector: &'a mut dyn FnMut(&[f32]) -> Result<Vector>,
    ) -> Loader<'a, Vector> {
        let plan = ReadPlan::new(B::BAND_BYTES);
        Loader {
            checkpoint,
            by_heads: Vec::new(),
            plan,
            matrices: Vec::new(),
            quantize,
            load_vector,
            files,
            vector_bytes: 0,
        }
    }

    /// The memory of the model without its matrices, its activations and its KV.
    pub fn fixed_bytes(&self) -> u64 {
        self.vector_bytes
            + self.backend.overhead_bytes(self.kv.shape)
            + self.plan.bands.len() as u64 * B::BUFFER_PADDING
    }

    /// At least what the norms and biases take of a device, which rounds its allocations up.
    pub fn vector_bytes(&self) -> u64 {
        self.vector_bytes / 8 * 9
    }

    pub fn workspace_bytes(&self, capacity: Capacity) -> u64 {
        self.widths.workspace_bytes(&*self.backend, capacity)
    }

    /// Every matrix that a pass may multiply by.
    pub fn products(&self) -> impl Iterator<Item = (Matrix, Role)> {
        let (cycle, first_expert) = (self.plan.cycle, self.plan.first_expert_band());
        let last_band = |matrix: Matrix| matrix.bands().last().map_or(0, |(band, _)| band);
        let mut by_heads = self.by_heads.iter().peekable();
        self.matrices.iter().filter_map(move |&(matrix, _)| {
            let band = last_band(matrix);
            let role = match by_heads.next_if(|(own, _)| last_band(*own) == band) {
                Some(&(_, map)) => Role::ByHeads(map),
                None if band + 1 < cycle => Role::EveryRow,
                None if band + 1 == cycle => Role::Logits,
                None if band >= first_expert => Role::Routed,
                None => return None,
            };
            Some((matrix, role))
        })
    }

    /// The memory that [`Blueprint::load_resident`] keeps.
    pub fn resident_bytes(&self) -> u64 {
        Region::footprint(self.resident_len())
    }

    fn resident_len(&self) -> usize {
        let held_len = |&(matrix, ty): &(Matrix, WeightType)| match ty == matrix.ty {
            true => matrix.bands().map(|(band, _)| self.plan.bands[band].span()).sum(),
            false => matrix.rows * ty.row_bytes(matrix.cols),
        };
        self.matrices.iter().map(held_len).sum()
    }

    /// Reads every matrix into memory, with one band's buffer to spare.
    pub fn load_resident(&self, files: &WeightFiles) -> Result<Resident<B::Buffer>> {
        let mut buffer = self.backend.buffer_allocator()(self.resident_len())?;
        let mut stored = Region::new(self.plan.buffer_len())?;
        let (mut starts, mut filled) = (Vec::new(), 0);
        for &(matrix, ty) in &self.matrices {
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

    /// At least what [`Blueprint::copy_to_device`] takes there.
    pub fn device_bytes(&self) -> u64 {
        /// What aligns a band's parts.
        const BAND_PADDING: usize = 1 << 10;
        self.backend.rows_bytes((self.resident_len() + BAND_PADDING * self.plan.bands.len()) / 4)
    }

    /// Gives resident matrices a copy in the device's own memory, if there is room.
    pub fn copy_to_device(&self, resident: &mut Resident<B::Buffer>) -> Result<()> {
        let Some(device) = self.backend.device_memory() else { return Ok(()) };
        let mut parts = Vec::new();
        for &(mut matrix, ty) in &self.matrices {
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

    /// Reads the norms, and joins them to a source of the bands in [`Blueprint::plan`].
    pub fn build(
        &self,
        files: &WeightFiles,
        weights: impl BandSource<B::Buffer> + 'static,
    ) -> Result<Model<B>> {
        let Self { ref checkpoint, kv, widths, ref backend, quantize, .. } = *self;
        let mut upload = |values: &[f32]| {
            let mut vector = backend.new_rows(values.len())?;
            backend.upload(values, values.len(), &mut vector);
            Ok(vector)
        };
        let mut loader = Self::loader(checkpoint, quantize, Some(files), &mut upload);
        let network = Network::load(&checkpoint.config, &mut loader)?;
        let device = Device { backend: Rc::clone(backend), weights: Box::new(weights) };
        Ok(Model { config: checkpoint.config.clone(), kv, widths, device, network })
    }
}
