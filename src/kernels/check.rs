//! A device's kernels against their [`portable`] definitions on the CPU, forward and backward.

use std::ops::Range;

use burn::backend::Autodiff;
use burn::tensor::{DType, Tensor, TensorData};
use itertools::{Itertools, izip};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde::Serialize;

use super::autodiff::{Var, constant};
use super::cpu::Cpu;
use super::{AdamW, Engine, Heads, Kernels, Linear, Lora, Matrix, Rotation, Span, Trained, Vector, portable};
use crate::progress;

type Host = Matrix<Cpu>;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kernel: &'static str,
    /// In the worst case, as a share of the size of the right result.
    pub error: f32,
    pub tolerance: f32,
}

impl Finding {
    pub fn is_right(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Tries each kernel on this many seeded cases. Every fourth has round shapes, as real models do,
/// and the others are ragged on purpose.
pub fn kernels<B: Kernels>(engine: &Engine<B>, cases: usize) -> Vec<Finding> {
    let checks = [Case::norm_and_gate, Case::project, Case::heads, Case::attend, Case::logits, Case::adamw];
    let (task, mut findings) =
        (progress::task("Checking kernels", cases * checks.len(), "cases"), Vec::new());
    for (index, check) in itertools::iproduct!(0..cases, checks) {
        let mut case =
            Case { engine, index, random: ChaCha8Rng::seed_from_u64(index as u64), findings: Vec::new() };
        check(&mut case);
        findings.extend(case.findings);
        task.advance(1);
    }
    let worst = |kernel| {
        let own = findings.iter().filter(|finding| finding.kernel == kernel);
        Finding { ..*own.max_by(|a, b| a.error.abs().total_cmp(&b.error.abs())).expect("it was found") }
    };
    findings.iter().map(|finding| finding.kernel).unique().map(worst).collect()
}

struct Case<'a, B: Kernels> {
    engine: &'a Engine<B>,
    index: usize,
    random: ChaCha8Rng,
    findings: Vec<Finding>,
}

/// The output of `forward`, and by stock autodiff the gradients of its inputs, given `dy`.
fn differentiate<const N: usize>(
    inputs: [&Host; N],
    dy: &Host,
    forward: impl Fn([Var<Cpu>; N]) -> Var<Cpu>,
) -> (Host, [Host; N]) {
    let inputs = inputs.map(|input| constant(input.clone()).require_grad());
    let y = forward(inputs.clone());
    let gradients = (y.clone() * constant(dy.clone())).sum().backward();
    (y.inner(), inputs.map(|input| input.grad(&gradients).expect("each input matters")))
}

/// A trunk, two branches from it, and a root of its own. `partial` leaves some tokens unasked.
fn forest([trunk, left, right, lone]: [usize; 4], partial: bool) -> (Vec<Span>, usize) {
    let span = |(shared, rows): (usize, Range<usize>)| Span {
        keys: (0..shared).chain(rows.clone()).map(|row| row as u32).collect(),
        rows: if partial { rows.start + rows.len() / 2..rows.end } else { rows },
    };
    let ends = [trunk, trunk + left, trunk + left + right, trunk + left + right + lone];
    let spans =
        [(0, 0..trunk), (trunk, trunk..ends[1]), (trunk / 2, ends[1]..ends[2]), (0, ends[2]..ends[3])];
    (spans.map(span).into(), ends[3])
}

impl<B: Kernels> Case<'_, B> {
    fn count(&mut self, range: Range<usize>) -> usize {
        self.random.random_range(range)
    }

    /// A size of the model's, or by turns one from the `large` range.
    fn size(&mut self, small: Range<usize>, large: Range<usize>) -> usize {
        match self.index % 4 {
            0 => self.count(large).next_multiple_of(64),
            _ if self.random.random() => self.count(large),
            _ => self.count(small),
        }
    }

    /// Values that bf16 and f16 hold exactly.
    fn matrix(&mut self, rows: usize, columns: usize) -> Host {
        let values =
            (0..rows * columns).map(|_| self.random.random_range(-100..=100) as f32 / 64.0).collect();
        Tensor::from_data(TensorData::new(values, [rows, columns]), &Default::default())
    }

    fn vector(&mut self, length: usize) -> Vector<Cpu> {
        self.matrix(1, length).flatten(0, 1)
    }

    fn exact<const D: usize>(&self, x: &Tensor<Cpu, D>) -> Tensor<B, D> {
        Tensor::from_data(x.to_data(), &self.engine.device)
    }

    fn operand(&self, x: &Host) -> Matrix<B> {
        self.exact(x).cast(self.engine.operand)
    }

    fn compare(&mut self, kernel: &'static str, actual: Matrix<B>, expected: &Host) {
        let actual = Host::from_data(actual.cast(DType::F32).into_data(), &Default::default());
        let size = |x: Host| x.square().mean().sqrt().into_scalar();
        let error = size(actual - expected.clone()) / size(expected.clone()).max(0.3);
        let tolerance = match self.engine.operand {
            DType::F32 if self.engine.fixed_point && kernel.starts_with("linear") => 1e-3,
            DType::F32 => 3e-5,
            _ => 1.5e-2,
        };
        self.findings.push(Finding { kernel, error, tolerance });
    }

    fn compare_tokens(&mut self, kernel: &'static str, actual: Vec<u32>, expected: Vec<u32>, tolerance: f32) {
        let wrong = actual.iter().zip_eq(&expected).filter(|(actual, expected)| actual != expected).count();
        self.findings.push(Finding { kernel, error: wrong as f32 / expected.len() as f32, tolerance });
    }

    fn norm_and_gate(&mut self) {
        let (tokens, width) = (self.count(1..200), self.size(2..200, 500..700));
        let (x, weight, dy) = (self.matrix(tokens, width), self.vector(width), self.matrix(tokens, width));
        let (y, [dx]) =
            differentiate([&x], &dy, |[x]| portable::norm(x, &Tensor::from_inner(weight.clone()), 1e-2));
        self.compare("norm", B::norm(self.exact(&x), &self.exact(&weight), 1e-2, self.engine.operand), &y);
        self.compare(
            "norm, backward",
            B::norm_backward(self.exact(&x), &self.exact(&weight), 1e-2, self.operand(&dy)),
            &dx,
        );
        let x = self.matrix(tokens, 2 * width) * if self.index % 4 == 1 { 64.0 } else { 4.0 };
        let (y, [dx]) = differentiate([&x], &dy, |[x]| portable::gate(x));
        self.compare("gate", B::gate(self.operand(&x)), &y);
        self.compare("gate, backward", B::gate_backward(self.operand(&x), self.operand(&dy)), &dx);
    }

    fn project(&mut self) {
        let (tokens, inputs, rank) =
            (self.size(1..20, 500..1100), self.size(1..70, 500..1200), self.size(1..20, 20..64));
        let widths = (0..3 - self.index % 3).map(|_| self.size(1..70, 170..900)).collect_vec();
        let (outputs, extras) = (widths.iter().sum(), self.index % 2 == 1);
        let weights = widths.iter().map(|&width| self.matrix(width, inputs)).collect_vec();
        let [gain, bias] = [(); 2].map(|()| extras.then(|| self.vector(outputs)));
        let (x, a, b) = (
            self.matrix(tokens, inputs),
            self.matrix(widths.len() * rank, inputs),
            self.matrix(rank, outputs),
        );
        let residual = extras.then(|| self.matrix(tokens, outputs));
        let dy = self.matrix(tokens, outputs).slice_fill(0..(tokens / 2).max(1), 0.0);

        let linear = Linear::<Autodiff<Cpu>> {
            weights: weights.iter().cloned().map(constant).collect(),
            widths: widths.clone(),
            gain: gain.clone().map(Tensor::from_inner),
            bias: bias.clone().map(Tensor::from_inner),
            fixed_point: false,
        };
        let (y, expected) = differentiate([&x, &a, &b], &dy, |[x, a, b]| {
            portable::project(x, &linear, Lora { a, b, scale: 0.3 }, residual.clone().map(constant))
        });

        let stored = [DType::BF16, DType::F16, DType::F32][self.count(0..3)];
        let weights = B::frozen(weights.into_iter().map(|weight| weight.cast(stored)).collect(), self.engine);
        let [gain, bias] = [gain, bias].map(|vector| vector.map(|vector| self.exact(&vector)));
        let (linear, output) = (
            Linear { weights, widths, gain, bias, fixed_point: self.engine.fixed_point },
            if extras { DType::F32 } else { self.engine.operand },
        );
        let (lora, residual) =
            (Lora { a: self.exact(&a), b: self.exact(&b), scale: 0.3 }, residual.map(|x| self.exact(&x)));
        let (actual, trace) = B::project(self.operand(&x), &linear, Some(lora), residual, output);
        self.compare("linear", actual, &y);
        let (dx, [da, db]) = B::project_backward(
            &linear,
            trace.expect("it has LoRA"),
            self.operand(&x),
            self.exact(&dy).cast(output),
            true,
        );
        for (actual, expected) in [dx.expect("it was wanted"), da, db].into_iter().zip(expected) {
            self.compare("linear, backward", actual, &expected);
        }
    }

    fn heads(&mut self) {
        let (tokens, half) = (self.count(1..50), self.size(1..8, 8..40));
        let heads = Heads { query: 4, key_value: 2, size: 2 * half, window: usize::MAX };
        let (qkv, angles) = (self.matrix(tokens, 16 * half), self.matrix(tokens, half));
        let (weights, dy) = (self.matrix(2, heads.size), self.matrix(tokens, 16 * half));
        let (y, [dx]) = differentiate([&qkv], &dy, |[qkv]| {
            portable::norm_heads(qkv, heads, &constant(weights.clone()), 1e-2)
        });
        for (kernel, dy, expected) in
            [("head norm", None, y), ("head norm, backward", Some(self.operand(&dy)), dx)]
        {
            self.compare(
                kernel,
                B::norm_heads(self.operand(&qkv), heads, &self.exact(&weights), 1e-2, dy),
                &expected,
            );
        }
        let (cos, sin) = (angles.clone().cos(), angles.sin());
        let actual =
            B::rotate(self.operand(&qkv), heads, &Rotation { cos: self.exact(&cos), sin: self.exact(&sin) });
        self.compare("RoPE", actual, &portable::rotate(qkv, heads, &Rotation { cos, sin }));
    }

    fn attend(&mut self) {
        let (key_value, group) = (self.count(1..3), self.count(1..5));
        // Those of real models, which have kernels of their own on tensor cores, or else any.
        let half = [32, 64, 40, self.count(1..8), 48, self.count(8..42)][self.index % 6];
        let window = if self.index % 3 == 2 { self.count(1..50) } else { usize::MAX };
        let heads = Heads { query: key_value * group, key_value, size: 2 * half, window };
        let (spans, tokens) =
            forest([1..300, 1..40, 1..3, 1..90].map(|range| self.count(range)), self.index % 2 == 1);
        let qkv = self.matrix(tokens, heads.query_width() + 2 * heads.key_width());
        let dy = self.matrix(spans.iter().map(|span| span.rows.len()).sum(), heads.query_width());
        let (y, [dx]) = differentiate([&qkv], &dy, |[qkv]| portable::attend(qkv.clone(), qkv, heads, &spans));

        let (spans, empty) =
            (B::spans(&spans, heads, self.engine), self.matrix(tokens + 2, 2 * heads.key_width()));
        let attended =
            B::attend(self.operand(&qkv), B::store(self.operand(&empty), 0, self.operand(&qkv)), &spans);
        self.compare("attention", attended[0].clone(), &y);
        self.compare(
            "attention, backward",
            B::attend_backward(self.operand(&qkv), &spans, attended, self.operand(&dy)),
            &dx,
        );
        self.compare(
            "KV cache",
            B::store(self.operand(&empty), 1, self.operand(&qkv)),
            &portable::store(empty, 1, qkv),
        );
    }

    fn logits(&mut self) {
        let (tokens, width) = (self.count(1..220), self.size(1..20, 20..40));
        // Once, more logits than are held at a time.
        let (tokens, vocabulary) =
            if self.index == 1 { (211, 80_001) } else { (tokens, self.size(2..100, 100..1500)) };
        let (x, head) = (self.matrix(tokens, width), self.matrix(vocabulary, width));
        let targets = (0..tokens).map(|_| self.count(0..vocabulary) as u32).collect_vec();
        let ones = Host::ones([tokens, 1], &x.device());
        let (nll, [slope]) =
            differentiate([&x], &ones, |[x]| portable::nll(x, constant(head.clone()), &targets));
        let actual = B::nll(self.operand(&x), &B::frozen(vec![head], self.engine)[0], &targets, true);
        self.compare("NLL", actual.0, &nll);
        self.compare("NLL, backward", actual.1.expect("it was wanted"), &slope);

        let logits = self.matrix(200, vocabulary.min(1500));
        self.compare_tokens(
            "greedy choice",
            B::likeliest(self.exact(&logits)),
            portable::likeliest(logits.clone()),
            0.0,
        );
        // A draw may fall within a rounding error of the border between two tokens.
        let draws = (0..200).map(|_| self.random.random()).collect_vec();
        self.compare_tokens(
            "sampling",
            B::sample(self.exact(&logits), 0.7, &draws),
            portable::sample(logits, 0.7, &draws),
            0.015,
        );
    }

    fn adamw(&mut self) {
        let (rows, columns) = (self.count(1..70), self.size(1..90, 300..900));
        let [value, mean, variance, gradient] = [(); 4].map(|()| self.matrix(rows, columns));
        let both = [gradient.clone(), mean.clone()];
        let norms =
            [B::global_norm(&both.each_ref().map(|matrix| self.exact(matrix))), portable::global_norm(&both)];
        self.findings.push(Finding {
            kernel: "global norm",
            error: (norms[0] / norms[1] - 1.0).abs(),
            tolerance: 3e-5,
        });

        let step = AdamW {
            step: self.count(1..50) as i32,
            learning_rate: 0.3,
            weight_decay: 0.2,
            gradient_scale: 0.7,
        };
        let old = Trained { value, mean, variance: variance.abs() + 0.1 };
        let [value, mean, variance] = [&old.value, &old.mean, &old.variance].map(|matrix| self.exact(matrix));
        let new =
            B::adamw(vec![Trained { value, mean, variance }], vec![self.exact(&gradient)], step).remove(0);
        let Trained { value, mean, variance } = portable::adamw(old, gradient, step);
        for (actual, expected) in izip!([new.value, new.mean, new.variance], [value, mean, variance]) {
            self.compare("AdamW", actual, &expected);
        }
    }
}

#[test]
fn the_cpus_kernels_are_right() {
    for precision in [super::Precision::F32, super::Precision::Bf16] {
        for finding in kernels(&super::cpu::open(precision), 24) {
            assert!(finding.is_right(), "{precision:?}: {finding:?}");
        }
    }
}
