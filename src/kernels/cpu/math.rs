//! Arithmetic without branches or library calls, so that loops over it vectorise.

use half::bf16;

/// A type that activations are stored in.
pub trait Operand: burn::tensor::Element + bytemuck::Pod + Default {
    /// How many make a 32-bit word, which is what one lane of the product instruction takes.
    const PER_WORD: usize = 4 / size_of::<Self>();

    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

impl Operand for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Operand for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// Rounds to nearest, ties to even. `half`'s own branches for NaN would keep loops from being vectorised.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        bf16::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }
}

#[inline(always)]
pub fn convert<S: Operand, T: Operand>(source: &[S], target: &mut [T]) {
    for (target, source) in target.iter_mut().zip(source) {
        *target = T::narrow(source.widen());
    }
}

/// `value · factor` rounded to an integer, in the low bits, for results within ±2²².
#[inline(always)]
pub fn nearest(value: f32, factor: f32) -> u32 {
    value.mul_add(factor, 12_582_912.0).to_bits()
}

/// eˣ to about one unit in the last place. It saturates beyond ±80, short of subnormals.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits, with the exponent's bias.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    let x = x.clamp(-80.0, 80.0);
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUND);
    let whole = rounded - ROUND;
    let rest = whole.mul_add(-LN2_LOW, whole.mul_add(-LN2_HIGH, x));
    let mut series = 1.0 / 720.0f32;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, coefficient);
    }
    series * f32::from_bits(rounded.to_bits() << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Reductions keep this many partial results, whatever the instructions, so their order is fixed.
pub const LANES: usize = 16;

#[inline(always)]
fn reduce(
    (x, y): (&[f32], &[f32]),
    start: f32,
    step: impl Fn(f32, f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [start; LANES];
    let ((x, x_rest), (y, y_rest)) = (x.as_chunks::<LANES>(), y.as_chunks::<LANES>());
    for (x, y) in x.iter().zip(y) {
        for lane in 0..LANES {
            lanes[lane] = step(lanes[lane], x[lane], y[lane]);
        }
    }
    // Opaque, or the compiler shapes the loop above for the narrow vectors of the joins below.
    let mut lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = join(lanes[lane], lanes[lane + width]);
        }
    }
    x_rest.iter().zip(y_rest).fold(lanes[0], |total, (&x, &y)| step(total, x, y))
}

#[inline(always)]
pub fn dot(x: &[f32], y: &[f32]) -> f32 {
    reduce((x, y), 0.0, |total, x, y| x.mul_add(y, total), |a, b| a + b)
}

#[inline(always)]
pub fn largest(x: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    reduce((x, x), f32::NEG_INFINITY, |top, x, _| larger(top, x), larger)
}

/// Turns scores into `exp(scale · (score − largest))`; gives their sum and the largest score.
#[inline(always)]
pub fn exponentiate(scores: &mut [f32], scale: f32) -> (f32, f32) {
    let largest = largest(scores);
    for score in scores.iter_mut() {
        *score = exp((*score - largest) * scale);
    }
    (reduce((scores, scores), 0.0, |total, x, _| total + x, |a, b| a + b), largest)
}
