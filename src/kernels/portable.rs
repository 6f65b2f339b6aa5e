//! What each of the [`Kernels`](super::Kernels) computes, in stock Burn operations on f32.

use burn::tensor::activation::{log_softmax, sigmoid, silu, softmax};
use burn::tensor::{DType, ElementConversion, Int, Tensor, TensorData, backend::Backend, s};

use super::{AdamW, Heads, Linear, Lora, LoraTrace, Matrix, Rotation, Span, Trained, Vector};

pub fn indices<B: Backend>(values: impl IntoIterator<Item = u32>, device: &B::Device) -> Tensor<B, 1, Int> {
    let values: Vec<u32> = values.into_iter().collect();
    Tensor::from_data(TensorData::from(values.as_slice()), device)
}

fn wide<B: Backend>(weight: &Matrix<B>) -> Matrix<B> {
    weight.clone().cast(DType::F32)
}

fn row<B: Backend>(vector: &Vector<B>) -> Matrix<B> {
    vector.clone().unsqueeze()
}

fn halves<B: Backend, const D: usize>(x: Tensor<B, D>) -> (Tensor<B, D>, Tensor<B, D>) {
    let half = x.dims()[D - 1] / 2;
    (x.clone().narrow(D - 1, 0, half), x.narrow(D - 1, half, half))
}

fn rms<B: Backend>(x: &Matrix<B>, epsilon: f32) -> Matrix<B> {
    (x.clone().square().mean_dim(1) + epsilon).sqrt()
}

pub fn norm<B: Backend>(x: Matrix<B>, weight: &Vector<B>, epsilon: f32) -> Matrix<B> {
    x.clone() / rms(&x, epsilon) * row(weight)
}

pub fn norm_backward<B: Backend>(x: Matrix<B>, weight: &Vector<B>, epsilon: f32, dy: Matrix<B>) -> Matrix<B> {
    let rms = rms(&x, epsilon);
    let (unit, dy) = (x / rms.clone(), dy * row(weight));
    (dy.clone() - unit.clone() * (unit * dy).mean_dim(1)) / rms
}

pub fn project<B: Backend>(
    x: Matrix<B>,
    linear: &Linear<B>,
    lora: Option<Lora<B>>,
    residual: Option<Matrix<B>>,
) -> (Matrix<B>, Option<LoraTrace<B>>) {
    let trace = lora.map(|lora| {
        let low = x.clone().matmul(lora.a.clone().transpose()) * lora.scale;
        LoraTrace { lora, low }
    });
    let parts = linear.parts().enumerate().map(|(part, (weight, columns))| {
        let y = x.clone().matmul(wide(weight).transpose());
        let Some(LoraTrace { lora, low }) = &trace else { return y };
        let rank = lora.b.dims()[0];
        y + low.clone().narrow(1, part * rank, rank).matmul(lora.b.clone().slice(s![.., columns]))
    });
    let y = Tensor::cat(parts.collect(), 1);
    let y = linear.gain.iter().fold(y, |y, gain| y * row(gain));
    let y = linear.bias.iter().map(row).chain(residual).fold(y, |y, term| y + term);
    (y, trace)
}

pub fn project_backward<B: Backend>(
    linear: &Linear<B>,
    LoraTrace { lora, low }: LoraTrace<B>,
    x: Matrix<B>,
    dy: Matrix<B>,
    want_dx: bool,
) -> (Option<Matrix<B>>, [Matrix<B>; 2]) {
    let dy = linear.gain.iter().fold(dy, |dy, gain| dy * row(gain));
    let rank = lora.b.dims()[0];
    let (dlow, db) = (linear.parts().enumerate())
        .map(|(part, (_, columns))| {
            let dy = dy.clone().slice(s![.., columns.clone()]);
            let dlow = dy.clone().matmul(lora.b.clone().slice(s![.., columns]).transpose());
            (dlow, low.clone().narrow(1, part * rank, rank).transpose().matmul(dy))
        })
        .unzip();
    let dlow = Tensor::cat(dlow, 1) * lora.scale;
    let dx = want_dx.then(|| {
        let weights = Tensor::cat(linear.weights.iter().map(wide).collect(), 0);
        dy.matmul(weights) + dlow.clone().matmul(lora.a)
    });
    (dx, [dlow.transpose().matmul(x), Tensor::cat(db, 1)])
}

pub fn rotate<B: Backend>(qkv: Matrix<B>, heads: Heads, rotation: &Rotation<B>) -> Matrix<B> {
    let (tokens, width) = (qkv.dims()[0], heads.query_width() + heads.key_width());
    let turned = qkv.clone().narrow(1, 0, width).reshape([tokens, width / heads.size, heads.size]);
    let (first, second) = halves(turned);
    let [cos, sin] = [&rotation.cos, &rotation.sin].map(|part| part.clone().unsqueeze_dim::<3>(1));
    let turned = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
    Tensor::cat(vec![Tensor::cat(turned, 2).reshape([tokens, width]), qkv.slice(s![.., width..])], 1)
}

pub fn store<B: Backend>(cache: Matrix<B>, first: usize, qkv: Matrix<B>) -> Matrix<B> {
    let ([tokens, width], stored) = (qkv.dims(), cache.dims()[1]);
    cache.slice_assign(s![first..first + tokens, ..], qkv.narrow(1, width - stored, stored))
}

/// Attention's operands as `[key-value heads, query heads of each, tokens, head size]`.
struct Attention<B: Backend> {
    query_rows: Tensor<B, 1, Int>,
    queries: Tensor<B, 4>,
    keys: Tensor<B, 4>,
    values: Tensor<B, 4>,
    weights: Tensor<B, 4>,
}

fn split_heads<B: Backend>(x: Matrix<B>, heads: Heads) -> Tensor<B, 4> {
    let [tokens, width] = x.dims();
    x.reshape([tokens, heads.key_value, width / heads.key_width(), heads.size]).permute([1, 2, 0, 3])
}

fn join_heads<B: Backend>(x: Tensor<B, 4>) -> Matrix<B> {
    x.permute([2, 0, 1, 3]).flatten(1, 3)
}

impl<B: Backend> Attention<B> {
    fn new(qkv: Matrix<B>, memory: Matrix<B>, heads: Heads, spans: &[Span]) -> Self {
        let (device, [slots, width]) = (qkv.device(), memory.dims());
        let mut mask = Vec::new();
        for span in spans {
            for token in 0..span.rows.len() {
                let mut line = vec![f32::NEG_INFINITY; slots];
                span.keys[..span.visible(token)].iter().for_each(|&key| line[key as usize] = 0.0);
                mask.extend(line);
            }
        }
        let shape = [1, 1, mask.len() / slots, slots];
        let mask = Tensor::<B, 4>::from_data(TensorData::new(mask, shape), &device);
        let query_rows =
            indices(spans.iter().flat_map(|span| span.rows.clone()).map(|row| row as u32), &device);
        let queries = split_heads(qkv.select(0, query_rows.clone()).narrow(1, 0, heads.query_width()), heads);
        let (keys, values) = halves(memory.slice(s![.., width - 2 * heads.key_width()..]));
        let (keys, values) = (split_heads(keys, heads), split_heads(values, heads));
        let scores = queries.clone().matmul(keys.clone().transpose()) / (heads.size as f32).sqrt();
        Self { query_rows, queries, keys, values, weights: softmax(scores + mask, 3) }
    }
}

pub fn attend<B: Backend>(qkv: Matrix<B>, memory: Matrix<B>, heads: Heads, spans: &[Span]) -> Matrix<B> {
    let Attention { weights, values, .. } = Attention::new(qkv, memory, heads, spans);
    join_heads(weights.matmul(values))
}

pub fn attend_backward<B: Backend>(qkv: Matrix<B>, heads: Heads, spans: &[Span], dy: Matrix<B>) -> Matrix<B> {
    let dq = Tensor::zeros([qkv.dims()[0], heads.query_width()], &qkv.device());
    let Attention { query_rows, queries, keys, values, weights } =
        Attention::new(qkv.clone(), qkv, heads, spans);
    let dy = split_heads(dy, heads);
    let dweights = dy.clone().matmul(values.transpose());
    let centred = dweights.clone() - (dweights * weights.clone()).sum_dim(3);
    let dscores = weights.clone() * centred / (heads.size as f32).sqrt();
    let dq = dq.select_assign(
        0,
        query_rows,
        join_heads(dscores.clone().matmul(keys)),
        burn::tensor::IndexingUpdateOp::Add,
    );
    let dk = join_heads(dscores.transpose().matmul(queries).sum_dim(1));
    let dv = join_heads(weights.transpose().matmul(dy).sum_dim(1));
    Tensor::cat(vec![dq, dk, dv], 1)
}

pub fn gate<B: Backend>(gate_up: Matrix<B>) -> Matrix<B> {
    let (gate, up) = halves(gate_up);
    silu(gate) * up
}

pub fn gate_backward<B: Backend>(gate_up: Matrix<B>, dy: Matrix<B>) -> Matrix<B> {
    let (gate, up) = halves(gate_up);
    let (open, active) = (sigmoid(gate.clone()), silu(gate));
    let slope = open.clone() + active.clone() * (1.0 - open);
    Tensor::cat(vec![dy.clone() * up * slope, dy * active], 1)
}

pub fn nll<B: Backend>(
    x: Matrix<B>,
    head: &Matrix<B>,
    targets: &[u32],
    want_slope: bool,
) -> (Matrix<B>, Option<Matrix<B>>) {
    let (head, targets) = (wide(head), indices(targets.iter().copied(), &x.device()));
    let log_p = log_softmax(x.matmul(head.clone().transpose()), 1);
    let slope =
        want_slope.then(|| log_p.clone().exp().matmul(head.clone()) - head.select(0, targets.clone()));
    (-log_p.gather(1, targets.unsqueeze_dim(1)), slope)
}

pub fn likeliest<B: Backend>(logits: Matrix<B>) -> Vec<u32> {
    logits.argmax(1).into_data().iter().collect()
}

pub fn softmax_weights<B: Backend>(logits: Matrix<B>, temperature: f32) -> Matrix<B> {
    ((logits.clone() - logits.max_dim(1)) / temperature).exp()
}

pub fn global_norm<B: Backend>(matrices: &[Matrix<B>]) -> f32 {
    let sums = matrices.iter().map(|matrix| matrix.clone().square().sum()).collect();
    Tensor::cat(sums, 0).sum().sqrt().into_scalar().elem()
}

pub fn adamw<B: Backend>(
    trained: Vec<Trained<B>>,
    gradients: Vec<Matrix<B>>,
    step: AdamW,
) -> Vec<Trained<B>> {
    let (mean_correction, variance_correction) = step.corrections();
    let update = |(old, gradient): (Trained<B>, Matrix<B>)| {
        let gradient = gradient * step.gradient_scale;
        let mean = old.mean * AdamW::BETA1 + gradient.clone() * (1.0 - AdamW::BETA1);
        let variance = old.variance * AdamW::BETA2 + gradient.square() * (1.0 - AdamW::BETA2);
        let spread = (variance.clone() * variance_correction).sqrt() + AdamW::EPSILON;
        let decayed = old.value * (1.0 - step.learning_rate * step.weight_decay);
        let value = decayed - mean.clone() * (step.learning_rate * mean_correction) / spread;
        Trained { value, mean, variance }
    };
    trained.into_iter().zip(gradients).map(update).collect()
}
