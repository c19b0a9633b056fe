//! The operations of a pass, computed on a backend with weights that arrive a band at a time.

use std::cell::{Ref, RefMut};
use std::ops::Range;

use super::pass::{
    Buffer, Mixture, Ngrams, Norm, Pass, Pooling, Recurrence, Rope, Sparse, Vector, Weight,
};
use super::{Model, Workspace};
use queuellm_backend::{
    Activation, AttentionShape, Backend, Band, HeadPart, HeadProduct, Sinkhorn, StreamUpdate,
    Weighing,
};
use queuellm_base::error::Result;
use queuellm_cache::{Candidates, LayerCaches, Selector};
use queuellm_io::Matrix;

pub struct Run<'a, 'c, B: Backend> {
    pub model: &'a Model<B>,
    /// Unset outside a layer.
    pub caches: Option<&'a mut LayerCaches<'c, B>>,
    pub work: &'a mut Workspace<B>,
}

impl<B: Backend> Run<'_, '_, B> {
    pub fn read(&self, buffer: Buffer) -> Ref<'_, B::Rows> {
        self.work.buffers[buffer.0].borrow()
    }

    pub fn write(&self, buffer: Buffer) -> RefMut<'_, B::Rows> {
        self.work.buffers[buffer.0].borrow_mut()
    }

    pub fn gather(&mut self, x: Buffer, rows: &[usize], out: Buffer) {
        self.model.backend.gather(&self.read(x), rows, &mut self.write(out));
    }

    pub fn download(&mut self, buffer: Buffer) -> Result<&[f32]> {
        self.model.backend.download(self.work.buffers[buffer.0].get_mut())
    }

    /// Multiplies `x` by a matrix ahead of its turn. False if that would take a read.
    pub fn project_if_resident(&mut self, x: Buffer, weight: Weight, out: Buffer) -> Result<bool> {
        let (backend, matrix) = (&self.model.backend, self.model.matrices[weight.0]);
        backend.prepare(self.work.buffers[x.0].get_mut(), matrix.ty, &mut self.work.operand);
        for (band, rows) in matrix.bands() {
            let mut multiply = |buffer: &B::Buffer, start| {
                let band = Band::of(matrix, rows.clone(), buffer, start);
                backend.product(&self.work.operand, band, matrix.rows, &mut self.write(out));
                backend.fence(buffer)
            };
            if !self.model.bands.visit_if_loaded(band, &mut multiply)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn each_band(&self, matrix: Matrix, mut work: impl FnMut(Band<'_, B::Buffer>)) -> Result<()> {
        matrix.bands().try_for_each(|(band, rows)| {
            self.work.held.visit(&*self.model.bands, band, &mut |buffer, start| {
                work(Band::of(matrix, rows.clone(), buffer, start));
                self.model.backend.fence(buffer)
            })
        })
    }
}

impl<B: Backend> Pass for Run<'_, '_, B> {
    fn norm(&mut self, x: Buffer, Norm { weight, eps }: Norm, out: Buffer) {
        let weight = &self.model.vectors[weight.0];
        self.model.backend.rms_norm(&self.read(x), weight, eps, &mut self.write(out));
    }

    fn center(&mut self, x: Buffer) {
        self.model.backend.center(&mut self.write(x));
    }

    fn project(&mut self, x: Buffer, products: &[(Weight, Buffer)]) -> Result<()> {
        let (backend, mut prepared_for) = (&self.model.backend, None);
        for &(weight, out) in products {
            let matrix = self.model.matrices[weight.0];
            let earlier = prepared_for.replace(matrix.ty);
            if earlier.is_none_or(|ty| ty != matrix.ty && B::GROUP_ROWS == 0) {
                let Workspace { buffers, operand, .. } = self.work;
                backend.prepare(buffers[x.0].get_mut(), matrix.ty, operand);
            }
            let (operand, out) = (&self.work.operand, &mut *self.write(out));
            self.each_band(matrix, |band| backend.product(operand, band, matrix.rows, out))?;
        }
        Ok(())
    }

    fn project_rows(
        &mut self,
        x: Buffer,
        products: &[(Weight, Range<usize>, Buffer)],
    ) -> Result<()> {
        let Model { backend, matrices, .. } = self.model;
        let Workspace { buffers, operand, .. } = self.work;
        backend.prepare(buffers[x.0].get_mut(), matrices[products[0].0.0].ty, operand);
        for (weight, rows, out) in products {
            let (matrix, operand, out) =
                (matrices[weight.0], &self.work.operand, &mut *self.write(*out));
            self.each_band(matrix, |band| {
                backend.product_of_rows((operand, rows.clone()), band, matrix.rows, out);
            })?;
        }
        Ok(())
    }

    fn project_heads(
        &mut self,
        x: Buffer,
        weight: Weight,
        map: HeadProduct,
        out: Buffer,
    ) -> Result<()> {
        let (x, out) = (&*self.read(x), &mut *self.write(out));
        let multiply = |band: Band<'_, _>| self.model.backend.head_product(x, band, map, out);
        self.each_band(self.model.matrices[weight.0], multiply)
    }

    fn copy_heads(&mut self, x: Buffer, from: HeadPart, to: HeadPart, out: Buffer) {
        self.model.backend.copy_heads(&self.read(x), from, to, &mut self.write(out));
    }

    fn rope(&mut self, x: Buffer, Rope { table, pairing, head_dim }: Rope) {
        self.model.backend.rope(&mut self.write(x), &self.work.angles[table], head_dim, pairing);
    }

    fn attend(
        &mut self,
        shape: AttentionShape,
        qkv: [Buffer; 3],
        sinks: Option<Vector>,
        out: Buffer,
    ) -> Result<()> {
        let Workspace { buffers, softmax, .. } = self.work;
        let shape = AttentionShape { kv_type: self.model.kv_type, ..shape };
        let [q, k, v] = qkv.map(|buffer| buffers[buffer.0].borrow());
        let caches = self.caches.as_mut().expect("only a layer attends");
        let sinks = sinks.map(|sinks| &self.model.vectors[sinks.0]);
        caches.attend(shape, [&q, &k, &v], sinks, softmax, &mut buffers[out.0].borrow_mut())
    }

    fn pool(
        &mut self,
        pooling: Pooling,
        values: Buffer,
        gates: Option<Buffer>,
        out: Buffer,
    ) -> Result<()> {
        let buffers = &self.work.buffers;
        let inputs =
            Vec::from_iter([Some(values), gates].iter().flatten().map(|it| buffers[it.0].borrow()));
        let bias = pooling.bias.map(|bias| &self.model.vectors[bias.0]);
        let caches = self.caches.as_mut().expect("only a layer pools");
        let inputs = Vec::from_iter(inputs.iter().map(|input| &**input));
        caches.pool((pooling.tokens, &inputs), bias, &mut buffers[out.0].borrow_mut())
    }

    fn select_among(
        &mut self,
        choice: (Selector, Candidates),
        q: Buffer,
        keys: Option<Buffer>,
        weights: Option<Buffer>,
    ) -> Result<()> {
        let Workspace { buffers, sparse, .. } = self.work;
        let [keys, weights] = [keys, weights].map(|it| it.map(|buffer| buffers[buffer.0].borrow()));
        let caches = self.caches.as_mut().expect("only a layer selects");
        caches.select(choice, (&buffers[q.0].borrow(), weights.as_deref()), keys.as_deref(), sparse)
    }

    fn attend_sparse(
        &mut self,
        _shape: AttentionShape,
        keys: Sparse,
        qkv: [Buffer; 3],
        sinks: Option<Vector>,
        out: Buffer,
    ) -> Result<()> {
        let Workspace { buffers, softmax, sparse, .. } = self.work;
        let [q, k, v] = qkv.map(|buffer| buffers[buffer.0].borrow());
        let keys = keys.map(|entries| buffers[entries.0].borrow());
        let sinks = sinks.map(|sinks| &self.model.vectors[sinks.0]);
        let caches = self.caches.as_mut().expect("only a layer attends");
        let (keys, out) =
            (keys.as_ref().map(|entries| &**entries), &mut buffers[out.0].borrow_mut());
        caches.attend_sparse(keys, [&q, &k, &v], sinks, (softmax, sparse), out)
    }

    fn recur(&mut self, recurrence: Recurrence, input: Buffer, out: Buffer) {
        let (buffers, (shape, parameters)) =
            (&self.work.buffers, &self.model.recurrences[recurrence.0]);
        let caches = self.caches.as_mut().expect("only a layer recurs");
        caches.recur(
            *shape,
            parameters,
            &buffers[input.0].borrow(),
            &mut buffers[out.0].borrow_mut(),
        );
    }

    fn look_up(&mut self, table: Ngrams, out: Buffer) -> Result<()> {
        let Workspace { lookups, staging, buffers, tile, .. } = self.work;
        self.model.bands.count_reads(lookups[table.0].fill(tile.clone(), staging)?);
        self.model.backend.upload(
            staging,
            self.model.tables[table.0].width,
            buffers[out.0].get_mut(),
        );
        Ok(())
    }

    fn gate(&mut self, x: Buffer, activation: Activation, up: Option<Buffer>) {
        let up = up.map(|up| self.read(up));
        self.model.backend.gate(&mut self.write(x), activation, up.as_deref());
    }

    fn multiply(&mut self, x: Buffer, factors: Vector) {
        let factors = Some(&self.model.vectors[factors.0]);
        self.model.backend.gate(&mut self.write(x), Activation::Identity, factors);
    }

    fn sinkhorn(&mut self, x: Buffer, shape: Sinkhorn, parameters: [Vector; 2]) {
        let parameters = parameters.map(|vector| &self.model.vectors[vector.0]);
        self.model.backend.sinkhorn(&mut self.write(x), shape, parameters);
    }

    fn sum_streams(&mut self, x: Buffer, streams: usize, weights: Option<Buffer>, out: Buffer) {
        let (x, weights) = (self.read(x), weights.map(|weights| self.read(weights)));
        self.model.backend.sum_streams(&x, streams, weights.as_deref(), &mut self.write(out));
    }

    fn add_to_streams(&mut self, x: Buffer, y: Buffer, weights: Buffer, update: StreamUpdate) {
        let (y, weights) = (self.read(y), self.read(weights));
        self.model.backend.add_to_streams(&mut self.write(x), &y, &weights, update);
    }

    fn weigh_streams(&mut self, x: Buffer, streams: usize, how: Weighing, out: Buffer) {
        self.model.backend.weigh_streams(&self.read(x), streams, how, &mut self.write(out));
    }

    fn add(&mut self, x: Buffer, y: Buffer) {
        self.model.backend.add(&mut self.write(x), &self.read(y));
    }

    fn add_scaled(&mut self, x: Buffer, y: Buffer, scale: f32) {
        let (rows, scales) = (Vec::from_iter(0..self.work.rows), vec![scale; self.work.rows]);
        self.model.backend.scatter_add(&mut self.write(x), &self.read(y), &rows, &scales);
    }

    fn add_bias(&mut self, x: Buffer, bias: Vector) {
        self.model.backend.add(&mut self.write(x), &self.model.vectors[bias.0]);
    }

    fn add_stacked_bias(&mut self, x: Buffer, stack: Vector, rows: &[usize], scratch: Buffer) {
        self.model.backend.gather(&self.model.vectors[stack.0], rows, &mut self.write(scratch));
        self.add(x, scratch);
    }

    fn experts(
        &mut self,
        routed_by: Buffer,
        x: Buffer,
        mixture: Mixture,
        out: Buffer,
    ) -> Result<()> {
        self.run_mixture([routed_by, x, out], mixture.0)
    }
}
