//! The vector instructions in use, chosen once at run time.

use std::sync::LazyLock;

use pulp::Arch;

pub struct Isa {
    pub arch: Arch,
    /// AVX-512 with its bf16 and 8-bit dot products.
    pub has_dots: bool,
    /// AVX2 and nothing wider, where 16-bit integers are the fastest to multiply.
    pub has_fixed: bool,
}

pub static ISA: LazyLock<Isa> = LazyLock::new(detect);

#[cfg(target_arch = "x86_64")]
fn detect() -> Isa {
    let arch = match std::env::var_os("PARAMMUTE_NO_AVX512") {
        Some(_) => pulp::x86::V3::try_new().map_or(Arch::Scalar, Arch::V3),
        None => Arch::new(),
    };
    let has_dots = is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vnni");
    Isa { arch, has_dots: matches!(arch, Arch::V4(_)) && has_dots, has_fixed: matches!(arch, Arch::V3(_)) }
}

#[cfg(not(target_arch = "x86_64"))]
fn detect() -> Isa {
    Isa { arch: Arch::new(), has_dots: false, has_fixed: false }
}

/// The name of the instructions in use.
pub fn instructions() -> &'static str {
    match ISA.arch {
        _ if ISA.has_dots => "AVX-512 BF16",
        #[cfg(target_arch = "x86_64")]
        Arch::V4(_) => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        Arch::V3(_) => "AVX2",
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(_) => "NEON",
        _ => "no vector instructions",
    }
}

/// The bound makes the closure `FnOnce`; any other kind is called through a shim that is not inlined.
#[inline(always)]
pub fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    ISA.arch.dispatch(body)
}

/// Compiles a block of plain loops once for each instruction set, and runs the one in use.
/// What the block calls must be `#[inline(always)]`, or it is left at the baseline instructions.
macro_rules! vectorised {
    ($($body:tt)*) => {
        $crate::kernels::cpu::isa::dispatch(#[inline(always)] || { $($body)* })
    };
}
pub(super) use vectorised;
