//! What each of the [`Kernels`](super::Kernels) computes, in stock Burn operations on f32.
//! Burn's own differentiation of these defines each backward.

use burn::tensor::activation::{log_softmax, silu, softmax};
use burn::tensor::{ElementConversion, Int, Tensor, TensorData, backend::Backend, s};

use super::{AdamW, Heads, Linear, Lora, Matrix, Rotation, Span, Trained, Vector};

pub fn indices<B: Backend>(values: impl IntoIterator<Item = u32>, device: &B::Device) -> Tensor<B, 1, Int> {
    let values: Vec<u32> = values.into_iter().collect();
    Tensor::from_data(TensorData::from(values.as_slice()), device)
}

fn row<B: Backend>(vector: &Vector<B>) -> Matrix<B> {
    vector.clone().unsqueeze()
}

fn halves<B: Backend, const D: usize>(x: Tensor<B, D>) -> (Tensor<B, D>, Tensor<B, D>) {
    let half = x.dims()[D - 1] / 2;
    (x.clone().narrow(D - 1, 0, half), x.narrow(D - 1, half, half))
}

pub fn norm<B: Backend>(x: Matrix<B>, weight: &Vector<B>, epsilon: f32) -> Matrix<B> {
    x.clone() / (x.square().mean_dim(1) + epsilon).sqrt() * row(weight)
}

pub fn project<B: Backend>(
    x: Matrix<B>,
    linear: &Linear<B>,
    lora: Lora<B>,
    residual: Option<Matrix<B>>,
) -> Matrix<B> {
    let lows = (x.clone().matmul(lora.a.transpose()) * lora.scale).split(lora.b.dims()[0], 1);
    let updates = lows
        .into_iter()
        .zip(linear.parts())
        .map(|(low, columns)| low.matmul(lora.b.clone().slice(s![.., columns])));
    let y = x.matmul(Tensor::cat(linear.weights.clone(), 0).transpose()) + Tensor::cat(updates.collect(), 1);
    let y = linear.gain.iter().fold(y, |y, gain| y * row(gain));
    linear.bias.iter().map(row).chain(residual).fold(y, |y, term| y + term)
}

pub fn norm_heads<B: Backend>(qkv: Matrix<B>, heads: Heads, weights: &Matrix<B>, epsilon: f32) -> Matrix<B> {
    let mut parts = qkv.split_with_sizes(vec![heads.query_width(), heads.key_width(), heads.key_width()], 1);
    for (part, weight) in parts.iter_mut().zip(weights.clone().split(1, 0)) {
        *part = norm(part.clone().reshape([-1, heads.size as i32]), &weight.flatten(0, 1), epsilon)
            .reshape(part.dims());
    }
    Tensor::cat(parts, 1)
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

pub fn attend<B: Backend>(qkv: Matrix<B>, memory: Matrix<B>, heads: Heads, spans: &[Span]) -> Matrix<B> {
    let (device, [slots, width]) = (qkv.device(), memory.dims());
    let mut mask = Vec::new();
    for span in spans {
        for token in 0..span.rows.len() {
            let mut line = vec![f32::NEG_INFINITY; slots];
            span.keys[..span.visible(token)]
                .iter()
                .rev()
                .take(heads.window)
                .for_each(|&key| line[key as usize] = 0.0);
            mask.extend(line);
        }
    }
    let shape = [1, 1, mask.len() / slots, slots];
    let mask = Tensor::<B, 4>::from_data(TensorData::new(mask, shape), &device);
    // As `[key-value heads, query heads of each, tokens, head size]`.
    let split = |x: Matrix<B>| {
        let [tokens, width] = x.dims();
        x.reshape([tokens, heads.key_value, width / heads.key_width(), heads.size]).permute([1, 2, 0, 3])
    };
    let rows = indices(spans.iter().flat_map(|span| span.rows.clone()).map(|row| row as u32), &device);
    let queries = split(qkv.select(0, rows).narrow(1, 0, heads.query_width()));
    let (keys, values) = halves(memory.slice(s![.., width - 2 * heads.key_width()..]));
    let scores = queries.matmul(split(keys).transpose()) / (heads.size as f32).sqrt();
    softmax(scores + mask, 3).matmul(split(values)).permute([2, 0, 1, 3]).flatten(1, 3)
}

pub fn gate<B: Backend>(gate_up: Matrix<B>) -> Matrix<B> {
    let (gate, up) = halves(gate_up);
    silu(gate) * up
}

pub fn nll<B: Backend>(x: Matrix<B>, head: Matrix<B>, targets: &[u32]) -> Matrix<B> {
    let targets = indices(targets.iter().copied(), &x.device());
    -log_softmax(x.matmul(head.transpose()), 1).gather(1, targets.unsqueeze_dim(1))
}

pub fn likeliest<B: Backend>(logits: Matrix<B>) -> Vec<u32> {
    logits.argmax(1).into_data().iter().collect()
}

pub fn sample<B: Backend>(logits: Matrix<B>, temperature: f32, draws: &[f32]) -> Vec<u32> {
    let draws = Vector::<B>::from_data(draws, &logits.device()).unsqueeze_dim(1);
    (softmax(logits / temperature, 1).cumsum(1) - draws)
        .lower_equal_elem(0.0)
        .int()
        .sum_dim(1)
        .into_data()
        .iter()
        .collect()
}

pub fn global_norm<B: Backend>(matrices: &[Matrix<B>]) -> f32 {
    let sums = matrices.iter().map(|matrix| matrix.clone().square().sum()).collect();
    Tensor::cat(sums, 0).sum().sqrt().into_scalar().elem()
}

pub fn adamw<B: Backend>(old: Trained<B>, gradient: Matrix<B>, step: AdamW) -> Trained<B> {
    let ([kept, rate, variance_correction], gradient) = (step.factors(), gradient * step.gradient_scale);
    let mean = old.mean * AdamW::BETA1 + gradient.clone() * (1.0 - AdamW::BETA1);
    let variance = old.variance * AdamW::BETA2 + gradient.square() * (1.0 - AdamW::BETA2);
    let spread = (variance.clone() * variance_correction).sqrt() + AdamW::EPSILON;
    Trained { value: old.value * kept - mean.clone() * rate / spread, mean, variance }
}
