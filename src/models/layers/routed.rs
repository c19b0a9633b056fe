//! A layer's routed experts, in any of the ways that files store them.

use std::iter::repeat_n;

use super::ExpertsConfig;
use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INTERMEDIATE, KEYS, Pass, VALUES, Vector, Weight};
use queuellm_backend::{Activation, HeadPart, HeadProduct};
use queuellm_base::error::Result;
use queuellm_formats::{Format, Tensor};

/// Projections are in the order gate, up, down.
pub struct ExpertNames {
    pub router: Name<'static>,
    /// A stack of every expert's gate and up together, and a stack of their down projections.
    pub fused: [Name<'static>; 2],
    /// A stack for each projection, as MLX and GGUF have them.
    pub stacked: [Name<'static>; 3],
    /// In a folder, a tensor for each expert, with `{}` for its id. Unset if folders are fused.
    pub apart: Option<[&'static str; 3]>,
}

pub struct RoutedExperts {
    /// Expert after expert: its gate, up and down projections, or two if the first has the gate's
    /// rows and the up's in turn.
    weights: Vec<Weight>,
    /// The outputs and inputs of each of those projections.
    shapes: Vec<[usize; 2]>,
    /// The matrices are stored with a row for each input.
    is_transposed: bool,
    /// A stack for each projection, or none.
    biases: Vec<Vector>,
    pub activation: Activation,
}

impl RoutedExperts {
    /// For [`RoutedExperts::load_interleaved`]: a few transposed rows must fit a thread's scratch memory.
    pub const MAX_INTERLEAVED_WIDTH: usize = 1 << 13;

    /// With SiLU and no biases.
    pub fn load(loader: &mut Loader, names: &ExpertNames, config: ExpertsConfig) -> Result<Self> {
        Self::load_latent(loader, names, config, loader.config.hidden)
    }

    /// The same for experts whose inputs and results have `hidden` values, not the model's number.
    pub fn load_latent(
        loader: &mut Loader,
        names: &ExpertNames,
        config: ExpertsConfig,
        hidden: usize,
    ) -> Result<Self> {
        let (width, tensors) = (config.width, projections(loader, names, config, hidden)?);
        Ok(Self::new(loader, &tensors, vec![[width, hidden], [width, hidden], [hidden, width]]))
    }

    /// From two stacks, of which the first has the gate's rows and the up's in turn. Unless they
    /// are quantised, each expert's matrix is transposed.
    pub fn load_interleaved(
        loader: &mut Loader,
        names: [Name; 2],
        ExpertsConfig { count, width, .. }: ExpertsConfig,
    ) -> Result<Self> {
        let shapes = [[2 * width, loader.config.hidden], [loader.config.hidden, width]];
        let is_transposed = loader.peek(names[0]).is_some_and(|(ty, _)| ty.is_float());
        let stacks = names.into_iter().zip(shapes).map(|(name, [outputs, inputs])| {
            let [rows, cols] = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
            loader.tensor(name, &[count, rows, cols]).map(|stack| unstack(stack, count, 0, rows))
        });
        let tensors = stacks.collect::<Result<Vec<_>>>()?;
        Ok(Self { is_transposed, ..Self::new(loader, &tensors, shapes.into()) })
    }

    /// `tensors` has a list of the experts for each projection.
    fn new(loader: &mut Loader, tensors: &[Vec<Tensor>], shapes: Vec<[usize; 2]>) -> Self {
        let by_expert = (0..tensors[0].len()).flat_map(|id| tensors.iter().map(move |it| it[id]));
        let weights = by_expert.map(|tensor| loader.weight(tensor)).collect();
        let (biases, activation) = (Vec::new(), Activation::Silu);
        Self { weights, shapes, is_transposed: false, biases, activation }
    }

    /// `names` has a stack for each projection.
    pub fn load_biases(&mut self, loader: &mut Loader, names: &[Name]) -> Result<()> {
        let count = self.each().len();
        for (&name, [outputs, _]) in names.iter().zip(&self.shapes) {
            self.biases.push(loader.stacked_vectors(name, [count, *outputs])?);
        }
        Ok(())
    }

    /// The width of an expert's input, and of its result.
    pub fn input_width(&self) -> usize {
        self.shapes[0][1]
    }

    /// Each expert's matrices, in the order of use.
    pub fn each(&self) -> std::slice::Chunks<'_, Weight> {
        self.weights.chunks(self.shapes.len())
    }

    /// Whether [`RoutedExperts::forward`] takes more than one expert.
    pub fn can_group(&self) -> bool {
        !self.is_transposed
    }

    /// Replaces `x` with the results of some experts, each of which has so many of its rows in turn.
    /// Experts that are interleaved or have biases overwrite [`KEYS`] and [`VALUES`].
    pub fn forward(&self, pass: &mut dyn Pass, group: &[(usize, usize)], x: Buffer) -> Result<()> {
        let ([gate, up], down) = (INTERMEDIATE, self.shapes.len() - 1);
        if down == 1 {
            let [even, odd] = HeadPart::split(1, 1);
            self.project(pass, group, x, &[(0, KEYS)])?;
            pass.copy_heads(KEYS, even, HeadPart::whole(1), gate);
            pass.copy_heads(KEYS, odd, HeadPart::whole(1), up);
        } else {
            self.project(pass, group, x, &[(0, gate), (1, up)])?;
        }
        pass.gate(gate, self.activation, Some(up));
        self.project(pass, group, gate, &[(down, x)])
    }

    /// Applies some of the experts' projections, given by their indices.
    fn project<const N: usize>(
        &self,
        pass: &mut dyn Pass,
        group: &[(usize, usize)],
        x: Buffer,
        outputs: &[(usize, Buffer); N],
    ) -> Result<()> {
        let weights_of = |expert: usize| &self.weights[expert * self.shapes.len()..];
        let weights = weights_of(group[0].0);
        if group.len() > 1 {
            let (mut products, mut end) = (Vec::new(), 0);
            for &(expert, rows) in group {
                end += rows;
                let product =
                    |(index, out): (usize, _)| (weights_of(expert)[index], end - rows..end, out);
                products.extend(outputs.map(product));
            }
            pass.project_rows(x, &products)?;
        } else if self.is_transposed {
            for &(index, out) in outputs {
                let [to, from] = self.shapes[index].map(HeadPart::whole);
                let as_one_head = HeadProduct { from, weights: from, to, transposed: true };
                pass.project_heads(x, weights[index], as_one_head, out)?;
            }
        } else {
            pass.project(x, &outputs.map(|(index, out)| (weights[index], out)))?;
        }
        for &(index, out) in outputs.iter().filter(|_| !self.biases.is_empty()) {
            let experts = match group {
                &[(expert, _)] => vec![expert],
                _ => group.iter().flat_map(|&(expert, rows)| repeat_n(expert, rows)).collect(),
            };
            pass.add_stacked_bias(out, self.biases[index], &experts, VALUES);
        }
        Ok(())
    }
}

/// Of each of `count` matrices in a stack, so many rows from the `first`.
fn unstack(stack: Tensor, count: usize, first: usize, rows: usize) -> Vec<Tensor> {
    let starts = (first..stack.rows).step_by(stack.rows / count);
    starts.map(|start| stack.slice(start..start + rows)).collect()
}

/// Every expert's gate, every expert's up, and every expert's down.
fn projections(
    loader: &mut Loader,
    names: &ExpertNames,
    ExpertsConfig { count, width, .. }: ExpertsConfig,
    hidden: usize,
) -> Result<[Vec<Tensor>; 3]> {
    let unstack = |stack, first, rows| unstack(stack, count, first, rows);
    let is_stacked = loader.format == Format::Gguf || loader.has(names.stacked[0]);
    if loader.has(names.fused[0]) || !is_stacked && names.apart.is_none() {
        let both = loader.tensor(names.fused[0], &[count, 2 * width, hidden])?;
        let down = loader.tensor(names.fused[1], &[count, hidden, width])?;
        return Ok([
            unstack(both, 0, width),
            unstack(both, width, width),
            unstack(down, 0, hidden),
        ]);
    }
    let mut take = |part: usize, rows: usize, cols: usize| match names.apart {
        Some(apart) if !is_stacked => {
            let name = |id: usize| apart[part].replace("{}", &id.to_string());
            (0..count).map(|id| loader.tensor([&name(id), ""], &[rows, cols])).collect()
        }
        _ => {
            loader.tensor(names.stacked[part], &[count, rows, cols]).map(|it| unstack(it, 0, rows))
        }
    };
    Ok([take(0, width, hidden)?, take(1, width, hidden)?, take(2, hidden, width)?])
}
