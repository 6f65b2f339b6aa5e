//! The CPU's kernels against the portable definitions, and every backward against Burn's own
//! differentiation of the portable forward. Shapes are ragged on purpose.

use burn::backend::Autodiff;
use burn::tensor::{DType, Tensor, TensorData};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::autodiff::{Var, constant};
use super::cpu::Cpu;
use super::*;

type M = Matrix<Cpu>;

struct Random(StdRng);

impl Random {
    fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    /// Values that bf16 and f16 hold exactly.
    fn matrix(&mut self, rows: usize, columns: usize) -> M {
        let values = (0..rows * columns).map(|_| self.0.random_range(-100..=100) as f32 / 64.0).collect();
        Tensor::from_data(TensorData::new(values, [rows, columns]), &Default::default())
    }

    fn vector(&mut self, length: usize) -> Vector<Cpu> {
        self.matrix(1, length).flatten(0, 1)
    }
}

fn operand_types() -> [DType; 2] {
    [DType::F32, Cpu::operand_type(Precision::Bf16)]
}

fn cast(x: &M, dtype: DType) -> M {
    x.clone().cast(dtype)
}

#[track_caller]
fn assert_close(actual: M, expected: &M, operand: DType) {
    assert_eq!(actual.dims(), expected.dims());
    let size = |x: M| x.square().mean().sqrt().into_scalar();
    let error = size(actual.cast(DType::F32) - expected.clone());
    let tolerance = if operand == DType::F32 { 3e-5 } else { 1.5e-2 };
    assert!(error <= tolerance * size(expected.clone()).max(0.3), "{operand:?} is off by {error}");
}

/// The output of `forward`, and by stock autodiff the gradients of its inputs, given `dy`.
fn differentiate<const N: usize>(
    inputs: [&M; N],
    dy: &M,
    forward: impl Fn([Var<Cpu>; N]) -> Var<Cpu>,
) -> (M, [M; N]) {
    let inputs = inputs.map(|input| constant(input.clone()).require_grad());
    let y = forward(inputs.clone());
    let gradients = (y.clone() * constant(dy.clone())).sum().backward();
    (y.inner(), inputs.map(|input| input.grad(&gradients).unwrap()))
}

/// A trunk, two branches from it, and a root of its own. `partial` leaves some tokens unasked.
fn forest([trunk, left, right, lone]: [usize; 4], partial: bool) -> (Vec<Span>, usize) {
    let span = |shared: usize, rows: Range<usize>| Span {
        keys: (0..shared).chain(rows.clone()).map(|row| row as u32).collect(),
        rows: if partial { rows.start + rows.len() / 2..rows.end } else { rows },
    };
    let ends = [trunk, trunk + left, trunk + left + right, trunk + left + right + lone];
    let spans =
        [(0, 0..trunk), (trunk, trunk..ends[1]), (trunk / 2, ends[1]..ends[2]), (0, ends[2]..ends[3])];
    (spans.into_iter().map(|(shared, rows)| span(shared, rows)).collect(), ends[3])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn project(
        seed: u64,
        tokens in prop_oneof![1..20usize, 180..1100usize],
        inputs in prop_oneof![1..70usize, 1000..1200usize],
        widths in prop::collection::vec(1..300usize, 1..4),
        rank in 1..20usize,
        stored in prop::sample::select(vec![DType::F32, DType::BF16, DType::F16]),
        extras: bool,
    ) {
        let mut random = Random::new(seed);
        let outputs = widths.iter().sum();
        let linear = Linear::<Cpu> {
            weights: widths.iter().map(|&width| random.matrix(width, inputs).cast(stored)).collect(),
            gain: extras.then(|| random.vector(outputs)),
            bias: extras.then(|| random.vector(outputs)),
        };
        let (x, a, b) = (random.matrix(tokens, inputs), random.matrix(widths.len() * rank, inputs), random.matrix(rank, outputs));
        let residual = extras.then(|| random.matrix(tokens, outputs));
        let dy = random.matrix(tokens, outputs).slice_fill(0..(tokens / 2).max(1), 0.0);
        let lifted = Linear::<Autodiff<Cpu>> {
            weights: linear.weights.iter().map(|weight| constant(cast(weight, DType::F32))).collect(),
            gain: linear.gain.clone().map(Tensor::from_inner),
            bias: linear.bias.clone().map(Tensor::from_inner),
        };
        let (y, expected) = differentiate([&x, &a, &b], &dy, |[x, a, b]| {
            portable::project(x, &lifted, Some(Lora { a, b, scale: 0.3 }), residual.clone().map(constant)).0
        });
        let check = |(dx, [da, db]): (Option<M>, [M; 2]), dtype| {
            [dx.unwrap(), da, db].into_iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected, dtype));
        };
        let lora = Some(Lora { a, b, scale: 0.3 });
        let trace = portable::project(x.clone(), &linear, lora.clone(), None).1.unwrap();
        check(portable::project_backward(&linear, trace, x.clone(), dy.clone(), true), DType::F32);
        for dtype in operand_types() {
            let output = if extras { DType::F32 } else { dtype };
            let (actual, trace) = Cpu::project(cast(&x, dtype), &linear, lora.clone(), residual.clone(), output);
            assert_close(actual, &y, dtype);
            check(Cpu::project_backward(&linear, trace.unwrap(), cast(&x, dtype), cast(&dy, output), true), dtype);
        }
    }

    #[test]
    fn attend(
        seed: u64,
        lengths in [1..300usize, 1..40, 1..3, 1..90],
        (key_value, group, half) in (1..3usize, 1..5usize, 1..42usize),
        partial: bool,
    ) {
        let mut random = Random::new(seed);
        let heads = Heads { query: key_value * group, key_value, size: 2 * half };
        let (spans, tokens) = forest(lengths, partial);
        let qkv = random.matrix(tokens, heads.query_width() + 2 * heads.key_width());
        let dy = random.matrix(spans.iter().map(|span| span.rows.len()).sum(), heads.query_width());
        let (y, [dx]) = differentiate([&qkv], &dy, |[qkv]| portable::attend(qkv.clone(), qkv, heads, &spans));
        assert_close(portable::attend_backward(qkv.clone(), heads, &spans, dy.clone()), &dx, DType::F32);
        let empty = M::zeros([tokens + 2, 2 * heads.key_width()], &qkv.device());
        for dtype in operand_types() {
            let cache = Cpu::store(cast(&empty, dtype), 0, cast(&qkv, dtype));
            assert_close(Cpu::attend(cast(&qkv, dtype), cache, heads, &spans), &y, dtype);
            assert_close(Cpu::attend_backward(cast(&qkv, dtype), heads, &spans, cast(&dy, dtype)), &dx, dtype);
            let stored = Cpu::store(cast(&empty, dtype), 1, cast(&qkv, dtype));
            assert_close(stored, &portable::store(empty.clone(), 1, qkv.clone()), dtype);
        }
    }

    #[test]
    fn norm_and_gate(seed: u64, tokens in 1..200usize, width in 2..200usize) {
        let mut random = Random::new(seed);
        let (x, weight, dy) = (random.matrix(tokens, width), random.vector(width), random.matrix(tokens, width));
        let gate_up = random.matrix(tokens, 2 * width) * 4.0;
        let (normed, [dx]) = differentiate([&x], &dy, |[x]| portable::norm(x, &Tensor::from_inner(weight.clone()), 1e-2));
        let (gated, [dgate_up]) = differentiate([&gate_up], &dy, |[x]| portable::gate(x));
        assert_close(portable::norm_backward(x.clone(), &weight, 1e-2, dy.clone()), &dx, DType::F32);
        assert_close(portable::gate_backward(gate_up.clone(), dy.clone()), &dgate_up, DType::F32);
        for dtype in operand_types() {
            assert_close(Cpu::norm(x.clone(), &weight, 1e-2, dtype), &normed, dtype);
            assert_close(Cpu::norm_backward(x.clone(), &weight, 1e-2, cast(&dy, dtype)), &dx, dtype);
            assert_close(Cpu::gate(cast(&gate_up, dtype)), &gated, dtype);
            assert_close(Cpu::gate_backward(cast(&gate_up, dtype), cast(&dy, dtype)), &dgate_up, dtype);
        }
    }

    #[test]
    fn rotate(seed: u64, tokens in 1..50usize, half in 1..40usize) {
        let mut random = Random::new(seed);
        let heads = Heads { query: 4, key_value: 2, size: 2 * half };
        let (qkv, angles) = (random.matrix(tokens, 16 * half), random.matrix(tokens, half));
        let rotation = Rotation { cos: angles.clone().cos(), sin: angles.sin() };
        for dtype in operand_types() {
            assert_close(Cpu::rotate(cast(&qkv, dtype), heads, &rotation), &portable::rotate(qkv.clone(), heads, &rotation), dtype);
        }
    }

    #[test]
    fn nll(seed: u64, tokens in 1..220usize, width in 1..40usize, vocabulary in 2..1500u32) {
        let mut random = Random::new(seed);
        let (x, head) = (random.matrix(tokens, width), random.matrix(vocabulary as usize, width));
        let targets: Vec<u32> = (0..tokens).map(|_| random.0.random_range(0..vocabulary)).collect();
        prop_assert_eq!(Cpu::likeliest(head.clone()), portable::likeliest(head.clone()));
        assert_close(Cpu::softmax_weights(x.clone(), 0.7), &portable::softmax_weights(x.clone(), 0.7), DType::F32);
        let ones = M::ones([tokens, 1], &x.device());
        let (nll, [slope]) = differentiate([&x], &ones, |[x]| portable::nll(x, &constant(head.clone()), &targets, false).0);
        assert_close(portable::nll(x.clone(), &head, &targets, true).1.unwrap(), &slope, DType::F32);
        for dtype in operand_types() {
            let (actual, actual_slope) = Cpu::nll(cast(&x, dtype), &head, &targets, true);
            assert_close(actual, &nll, DType::F32);
            assert_close(actual_slope.unwrap(), &slope, dtype);
        }
    }

    #[test]
    fn adamw(seed: u64, rows in 1..70usize, columns in 1..90usize, step in 1..50) {
        let mut random = Random::new(seed);
        let mut next = || random.matrix(rows, columns);
        let (trained, gradients) = (vec![Trained { value: next(), mean: next(), variance: next().abs() + 0.1 }; 2], vec![next(), next()]);
        prop_assert!((Cpu::global_norm(&gradients) / portable::global_norm(&gradients) - 1.0).abs() < 1e-5);
        let step = AdamW { step, learning_rate: 0.3, weight_decay: 0.2, gradient_scale: 0.7 };
        let expected = portable::adamw(trained.clone(), gradients.clone(), step);
        for (actual, expected) in Cpu::adamw(trained, gradients, step).into_iter().zip(expected) {
            assert_close(actual.value, &expected.value, DType::F32);
            assert_close(actual.mean, &expected.mean, DType::F32);
            assert_close(actual.variance, &expected.variance, DType::F32);
        }
    }
}
