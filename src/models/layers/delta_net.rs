//! A recurrent layer in place of attention: gated delta net, or KDA with its decay for each channel.
//! [`DeltaShape`] has the recurrence itself. Its result is normalised head by head, gated and projected.

use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INTERMEDIATE, KEYS, Norm, Pass, Recurrence, VALUES, Weight};
use queuellm_backend::{Activation, ConvolutionShape, DeltaShape, HeadPart, Rule};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, Format, Tensor};

/// What the layer projects from its input. The recurrence takes all but the last, in this order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Queries,
    Keys,
    Values,
    Decays,
    Betas,
    OutputGate,
}

impl Field {
    /// Its first column among the recurrence's inputs, and its width.
    fn columns(self, shape: DeltaShape) -> (usize, usize) {
        let (keys, values) = (shape.key_heads * shape.key_dim, shape.output_width());
        let widths = [keys, keys, values, shape.decays(), shape.value_heads, values];
        (widths[..self as usize].iter().sum(), widths[self as usize])
    }
}

/// A matrix whose rows are some fields, one after another.
#[derive(Clone, Copy)]
pub struct Projection {
    pub name: Name<'static>,
    pub fields: &'static [Field],
    /// Each key head's share of every field comes before the next head's.
    pub is_by_key_head: bool,
    /// A matrix that comes first, down to a key's width.
    pub bottleneck: Option<Name<'static>>,
}

impl Projection {
    pub const fn of(name: Name<'static>, fields: &'static [Field]) -> Self {
        Self { name, fields, is_by_key_head: false, bottleneck: None }
    }
}

pub struct DeltaNetNames<'a> {
    /// Each field comes from the first of these that the file has.
    pub projections: &'a [Projection],
    /// One for all the channels, or one each for the queries, the keys and the values.
    pub convolutions: &'a [Name<'a>],
    /// A folder has the logarithm of each head's rate of decay, and a GGUF the rate's negative.
    pub rates: Name<'a>,
    pub decay_bias: Name<'a>,
    pub norm: Name<'a>,
    pub output: Name<'a>,
}

/// The tensors of a rule's parameters.
pub struct StoredRecurrence {
    pub rule: Rule,
    /// Decides the size of its page.
    pub shape: DeltaShape,
    /// The convolutions, each a channel after another; then the rates, perhaps padded; and then the biases.
    pub tensors: Vec<Tensor>,
    has_log_rates: bool,
}

impl StoredRecurrence {
    pub fn convolution(shape: ConvolutionShape, weights: Tensor, page: DeltaShape) -> Self {
        Self {
            rule: Rule::Convolution(shape),
            shape: page,
            tensors: vec![weights],
            has_log_rates: false,
        }
    }

    /// The parameters, given the tensors' values one after another.
    pub fn parameters(&self, stored: &[f32]) -> Vec<f32> {
        let shape = match self.rule {
            Rule::Delta(shape) => shape,
            Rule::Convolution(shape) => return by_tap(stored, shape.taps).collect(),
        };
        let (convolution, rest) = stored.split_at(shape.taps * shape.channels());
        let (rates, biases) = rest.split_at(rest.len() - shape.decays());
        // In f64, whose exponential rounds to the same f32 on any platform.
        let rate = |&it: &f32| if self.has_log_rates { -f64::from(it).exp() as f32 } else { it };
        let rates = rates[..shape.value_heads]
            .iter()
            .map(rate)
            .flat_map(|it| std::iter::repeat_n(it, shape.head_decays()));
        by_tap(convolution, shape.taps).chain(rates).chain(biases.iter().copied()).collect()
    }
}

/// A convolution's weights, from one channel after another to one tap after another.
fn by_tap(weights: &[f32], taps: usize) -> impl Iterator<Item = f32> {
    (0..taps).flat_map(move |tap| weights[tap..].iter().step_by(taps).copied())
}

/// Refuses a shape that the backends do not have. `fields` gave it.
pub fn check_delta_shape(fields: &Fields, shape: DeltaShape) -> Result<()> {
    let DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, .. } = shape;
    let (most_dim, most_taps) = (DeltaShape::MOST_DIM, DeltaShape::MOST_TAPS);
    let problem = if !value_heads.is_multiple_of(key_heads) {
        format!("{value_heads} recurrent value heads cannot share {key_heads} key heads evenly")
    } else if [key_dim, value_dim].iter().any(|dim| !(1..=most_dim).contains(dim)) {
        format!(
            "a recurrent head is {key_dim} by {value_dim}, but each must be from 1 to {most_dim}"
        )
    } else if !(2..=most_taps).contains(&taps) {
        format!("the convolution has {taps} taps, but must have from 2 to {most_taps}")
    } else {
        return Ok(());
    };
    Err(fields.problem(problem))
}

struct Input {
    projection: Projection,
    bottleneck: Option<Weight>,
    weight: Weight,
}

pub struct DeltaNet {
    shape: DeltaShape,
    inputs: Vec<Input>,
    recurrence: Recurrence,
    norm: Norm,
    /// Of the output gate.
    activation: Activation,
    output: Weight,
}

impl DeltaNet {
    pub fn load(
        loader: &mut Loader,
        names: &DeltaNetNames,
        shape: DeltaShape,
        activation: Activation,
    ) -> Result<Self> {
        let inputs = load_inputs(loader, names.projections, shape)?;
        let channels = match names.convolutions.len() {
            1 => vec![shape.channels()],
            _ => [Field::Queries, Field::Keys, Field::Values].map(|it| it.columns(shape).1).into(),
        };
        let convolutions = names.convolutions.iter().zip(channels);
        let shapes = convolutions.map(|(&name, channels)| (name, [channels, shape.taps]));
        // Kimi K3's folders pad the rates to a head's width.
        let is_padded =
            shape.decay_per_channel && loader.shape(names.rates) == [shape.key_dim as u64];
        let rates = shape.value_heads.max(if is_padded { shape.key_dim } else { 0 });
        let others = [(names.rates, [rates, 1]), (names.decay_bias, [shape.decays(), 1])];
        let tensors = shapes.chain(others).map(|(name, shape)| loader.squeezed(name, &shape));
        let tensors = tensors.collect::<Result<_>>()?;
        let has_log_rates = loader.format == Format::Transformers;
        Ok(Self {
            shape,
            inputs,
            recurrence: loader.recurrence(StoredRecurrence {
                rule: shape.into(),
                shape,
                tensors,
                has_log_rates,
            }),
            // These weights are plain, even where a family's other norms add one to theirs.
            norm: Norm {
                weight: loader.vector(names.norm, shape.value_dim)?,
                eps: loader.config.norm_eps,
            },
            activation,
            output: loader.matrix(names.output, &[loader.config.hidden, shape.output_width()])?,
        })
    }

    /// Replaces `x` with the result.
    pub fn forward(&self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        let ([projected, packed], gate, spare) = (INTERMEDIATE, KEYS, VALUES);
        for &Input { projection, bottleneck, weight } in &self.inputs {
            if let Some(bottleneck) = bottleneck {
                pass.project(x, &[(bottleneck, spare)])?;
            }
            pass.project(if bottleneck.is_some() { spare } else { x }, &[(weight, projected)])?;
            let heads = if projection.is_by_key_head { self.shape.key_heads } else { 1 };
            let mut from =
                HeadPart { stride: rows(projection, self.shape) / heads, start: 0, len: 0 };
            for &field in projection.fields {
                let (start, len) = field.columns(self.shape);
                from = HeadPart { start: from.start + from.len, len: len / heads, ..from };
                let to = HeadPart { stride: self.shape.input_width(), start, len };
                if field == Field::OutputGate {
                    pass.copy_heads(projected, from, HeadPart::whole(from.len), gate);
                } else if heads == 1 {
                    pass.copy_heads(projected, from, to, packed);
                } else {
                    pass.copy_heads(projected, from, HeadPart::whole(from.len), spare);
                    pass.copy_heads(spare, HeadPart::whole(len), to, packed);
                }
            }
        }
        let (result, normalised) = (projected, packed);
        pass.recur(self.recurrence, packed, result);
        pass.norm(result, self.norm, normalised);
        pass.gate(gate, self.activation, Some(normalised));
        pass.project(gate, &[(self.output, x)])
    }
}

fn rows(projection: Projection, shape: DeltaShape) -> usize {
    projection.fields.iter().map(|field| field.columns(shape).1).sum()
}

fn load_inputs(
    loader: &mut Loader,
    choices: &[Projection],
    shape: DeltaShape,
) -> Result<Vec<Input>> {
    use Field::{Betas, Decays, Keys, OutputGate, Queries, Values};
    let mut inputs: Vec<Input> = Vec::new();
    for field in [Queries, Keys, Values, OutputGate, Decays, Betas] {
        if inputs.iter().any(|input| input.projection.fields.contains(&field)) {
            continue;
        }
        let mut choices = choices.iter().filter(|choice| choice.fields.contains(&field));
        // If the file has none, the first that its format names is reported as missing.
        let is_named = |it: &&Projection| loader.is_named(it.name);
        let found = choices.clone().find(|choice| loader.has(choice.name));
        let &projection =
            found.or_else(|| choices.find(is_named)).expect("a family names every field");
        let hidden = loader.config.hidden;
        let bottleneck =
            projection.bottleneck.map(|name| loader.matrix(name, &[shape.key_dim, hidden]));
        let (bottleneck, rows) = (bottleneck.transpose()?, rows(projection, shape));
        let cols = if bottleneck.is_some() { shape.key_dim } else { hidden };
        inputs.push(Input {
            projection,
            bottleneck,
            weight: loader.matrix(projection.name, &[rows, cols])?,
        });
    }
    Ok(inputs)
}
