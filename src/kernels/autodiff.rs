//! The kernels as differentiable operations. Each backward is registered here, for every back end.
//!
//! Nothing is recorded unless an input is tracked, so inference calls the same functions for free.

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, IndexingUpdateOp, Tensor, TensorPrimitive};

use super::{Heads, Kernels, Linear, Lora, Matrix, Rotation, Vector, portable::indices};

/// A matrix that gradients can flow through.
pub type Var<B> = Matrix<Autodiff<B>>;

pub fn constant<B: Kernels>(x: Matrix<B>) -> Var<B> {
    Var::from_inner(x)
}

fn value<B: Kernels>(x: &Var<B>) -> Matrix<B> {
    x.clone().inner()
}

fn is_tracked<B: Kernels>(x: &Var<B>) -> bool {
    x.clone().into_primitive().tensor().is_tracked()
}

/// From the gradient of an operation's output to those of its inputs.
type Rule<B, const N: usize> = dyn FnOnce(Matrix<B>) -> [Option<Matrix<B>>; N] + Send;

struct Step<B: Kernels, const N: usize>(Box<Rule<B, N>>);

impl<B: Kernels, const N: usize> std::fmt::Debug for Step<B, N> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("kernel backward")
    }
}

impl<B: Kernels, const N: usize> Backward<B, N> for Step<B, N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let dy = Tensor::from_primitive(TensorPrimitive::Float(gradients.consume::<B>(&ops.node)));
        for (parent, gradient) in ops.parents.into_iter().zip((self.0)(dy)) {
            if let (Some(parent), Some(gradient)) = (parent, gradient) {
                gradients.register::<B>(parent.id, gradient.into_primitive().tensor());
            }
        }
    }
}

fn record<B: Kernels, const N: usize>(
    inputs: [&Var<B>; N],
    output: Matrix<B>,
    rule: impl FnOnce(Matrix<B>) -> [Option<Matrix<B>>; N] + Send + 'static,
) -> Var<B> {
    let nodes = inputs.map(|input| input.clone().into_primitive().tensor().node);
    match Step(Box::new(rule)).prepare::<NoCheckpointing>(nodes).compute_bound().stateful() {
        OpsKind::Tracked(step) => {
            Var::from_primitive(TensorPrimitive::Float(step.finish((), output.into_primitive().tensor())))
        }
        OpsKind::UnTracked(_) => constant(output),
    }
}

/// The input of a linear, with the means to have it again in the backward. Norms and gates are
/// computed twice, which costs far less than keeping them.
pub struct Input<B: Kernels> {
    pub var: Var<B>,
    again: Box<dyn Fn() -> Matrix<B> + Send>,
}

pub fn kept<B: Kernels>(var: Var<B>) -> Input<B> {
    let kept = value(&var);
    Input { var, again: Box::new(move || kept.clone()) }
}

pub fn norm<B: Kernels>(x: &Var<B>, weight: &Vector<B>, epsilon: f32, dtype: DType) -> Input<B> {
    let saved = (value(x), weight.clone());
    let (input, weight) = saved.clone();
    let again = Box::new(move || B::norm(saved.0.clone(), &saved.1, epsilon, dtype));
    Input {
        var: record([x], again(), move |dy| [Some(B::norm_backward(input, &weight, epsilon, dy))]),
        again,
    }
}

/// LayerNorm is the RMS norm of centred values, and a bias.
pub fn layer_norm<B: Kernels>(
    x: &Var<B>,
    [weight, bias]: [&Vector<B>; 2],
    epsilon: f32,
    dtype: DType,
) -> Input<B> {
    let centred = |x: Matrix<B>| x.clone() - x.mean_dim(1);
    let (input, weight) = (centred(value(x)), weight.clone());
    let y = (B::norm(input.clone(), &weight, epsilon, DType::F32) + bias.clone().unsqueeze()).cast(dtype);
    kept(record([x], y, move |dy| [Some(centred(B::norm_backward(input, &weight, epsilon, dy)))]))
}

/// With a `residual` the result is f32, like the stream that it joins.
///
/// Gradients flow only through a linear that has LoRA, as all do in training.
pub fn project<B: Kernels>(
    Input { var: x, again }: Input<B>,
    linear: &Linear<B>,
    lora: Option<&Lora<Autodiff<B>>>,
    residual: Option<&Var<B>>,
) -> Var<B> {
    let x = &x;
    let inner = lora.map(|lora| Lora { a: value(&lora.a), b: value(&lora.b), scale: lora.scale });
    let dtype = residual.unwrap_or(x).dtype();
    let (y, trace) = B::project(value(x), linear, inner, residual.map(value), dtype);
    let (Some(lora), Some(trace)) = (lora, trace) else {
        assert!(!is_tracked(x), "a linear without LoRA has no backward");
        return constant(y);
    };
    let (linear, want_dx, joins) = (linear.clone(), is_tracked(x), residual.is_some());
    record([x, &lora.a, &lora.b, residual.unwrap_or(x)], y, move |dy| {
        let (dx, [da, db]) = B::project_backward(&linear, trace, again(), dy.clone(), want_dx);
        [dx, Some(da), Some(db), joins.then_some(dy)]
    })
}

pub fn norm_heads<B: Kernels>(qkv: &Var<B>, heads: Heads, weights: &Matrix<B>, epsilon: f32) -> Var<B> {
    let (input, weights) = (value(qkv), weights.clone());
    let y = B::norm_heads(input.clone(), heads, &weights, epsilon, None);
    record([qkv], y, move |dy| [Some(B::norm_heads(input, heads, &weights, epsilon, Some(dy)))])
}

pub fn rotate<B: Kernels>(qkv: &Var<B>, heads: Heads, rotation: &Rotation<B>) -> Var<B> {
    let y = B::rotate(value(qkv), heads, rotation);
    let Rotation { cos, sin } = rotation.clone();
    record([qkv], y, move |dy| [Some(B::rotate(dy, heads, &Rotation { cos, sin: -sin }))])
}

pub fn attend<B: Kernels>(qkv: &Var<B>, spans: &B::Spans) -> Var<B> {
    let (input, spans) = (value(qkv), spans.clone());
    let attended = B::attend(input.clone(), input.clone(), &spans);
    record([qkv], attended[0].clone(), move |dy| [Some(B::attend_backward(input, &spans, attended, dy))])
}

pub fn gate<B: Kernels>(gate_up: &Var<B>) -> Input<B> {
    let (input, saved) = (value(gate_up), value(gate_up));
    let again = Box::new(move || B::gate(saved.clone()));
    Input { var: record([gate_up], again(), move |dy| [Some(B::gate_backward(input, dy))]), again }
}

/// GELU in its tanh form, which is `x·σ(x·(a + b·x²))`.
pub fn gelu<B: Kernels>(x: &Var<B>) -> Input<B> {
    const A: f32 = 1.595_769;
    const B3: f32 = A * 0.044_715;
    let (input, dtype) = (value(x), x.dtype());
    let with_share = |x: Matrix<B>| {
        let x = x.cast(DType::F32);
        (x.clone(), sigmoid((x.clone().square() * B3 + A) * x))
    };
    let (exact, share) = with_share(input.clone());
    kept(record([x], (exact * share).cast(dtype), move |dy| {
        let (x, share) = with_share(input);
        let slope = ((x.clone().square() * (3.0 * B3) + A) * x * (-share.clone() + 1.0) + 1.0) * share;
        [Some((slope * dy.cast(DType::F32)).cast(dtype))]
    }))
}

/// `order` gives the source of each column.
pub fn permute<B: Kernels>(x: &Var<B>, order: &[u32]) -> Var<B> {
    let mut inverse = vec![0; order.len()];
    order.iter().zip(0..).for_each(|(&source, column)| inverse[source as usize] = column);
    let [order, inverse] =
        [order, &inverse].map(|columns| indices::<B>(columns.iter().copied(), &x.device()));
    record([x], value(x).select(1, order), move |dy| [Some(dy.select(1, inverse))])
}

/// `x` with columns of ones after it, up to `width`.
pub fn widen<B: Kernels>(x: Var<B>, width: usize) -> Var<B> {
    let [rows, own] = x.dims();
    if own == width {
        return x;
    }
    let ones = Tensor::ones([rows, width - own], (&x.device(), x.dtype()));
    record([&x], Tensor::cat(vec![value(&x), ones], 1), move |dy| [Some(dy.narrow(1, 0, own))])
}

/// The given rows of the f32 residual stream; a row may be given more than once.
pub fn take_rows<B: Kernels>(x: &Var<B>, rows: &[u32]) -> Var<B> {
    let (shape, rows) = (x.dims(), indices::<B>(rows.iter().copied(), &x.device()));
    record([x], value(x).select(0, rows.clone()), move |dy| {
        [Some(Tensor::zeros(shape, &dy.device()).select_assign(0, rows, dy, IndexingUpdateOp::Add))]
    })
}

/// Each row's NLL of its target token, as a column.
///
/// Where `teacher` holds the slope that another model's NLL has for the same target, the target drops
/// out of the gradient: it is then that of the KL divergence from that model, over the whole vocabulary.
pub fn nll<B: Kernels>(x: &Var<B>, head: &Matrix<B>, targets: &[u32], teacher: Option<Matrix<B>>) -> Var<B> {
    let (nll, slope) = B::nll(value(x), head, targets, is_tracked(x));
    let (slope, dtype) = (slope.map(|slope| teacher.into_iter().fold(slope, Matrix::sub)), x.dtype());
    record([x], nll, move |dy| [slope.map(|slope| (slope * dy).cast(dtype))])
}
