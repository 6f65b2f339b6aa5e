//! Opening an NVIDIA card. Burn would panic at whatever is missing, so that is looked for first.

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::DType;
pub use burn_cuda::Cuda;
use burn_cuda::CudaDevice;
use bytesize::ByteSize;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig, cache::CacheConfig};
use cudarc::driver::CudaContext;

use crate::files;
use crate::kernels::{Engine, Precision};

pub fn has_driver() -> bool {
    // SAFETY: this only loads NVIDIA's library.
    unsafe { cudarc::driver::sys::is_culib_present() }
}

/// `turn` counts the processes on this machine, which take its cards in turn.
pub fn open(precision: Precision, turn: usize) -> Result<Engine<Cuda>> {
    ensure!(has_driver(), "there is no NVIDIA driver (libcuda); install it, or use --device cpu");
    let failed = |error: cudarc::driver::DriverError| {
        anyhow!(
            "the NVIDIA driver cannot open a card ({:?}); check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu",
            error.0
        )
    };
    let index = turn % (CudaContext::device_count().map_err(failed)? as usize).max(1);
    let card = CudaContext::new(index).map_err(failed)?;
    let has = |header| cubecl::cuda::install::cuda_path().is_some_and(|path| path.join(header).exists());
    let has_headers =
        has("include/cuda_runtime.h") && (has("include/cuda/barrier") || has("include/cccl/cuda/barrier"));
    ensure!(
        // SAFETY: as above.
        has_headers
            && unsafe { cudarc::nvrtc::sys::is_culib_present() && cudarc::cublas::sys::is_culib_present() },
        "the CUDA toolkit is missing, which compiles the kernels and has cuBLAS; install it, set CUDA_PATH to its folder \
         and add the folder of its libnvrtc and libcublas to LD_LIBRARY_PATH, or use --device cpu"
    );
    let (major, minor) = card.compute_capability().map_err(failed)?;
    configure(&format!("sm{major}{minor}"))?;
    let memory = ByteSize(card.total_mem().map_err(failed)? as u64);
    let engine = Engine {
        device: CudaDevice { index },
        name: format!("{} (CUDA device {index})", card.name().map_err(failed)?),
        precision,
        operand: if precision == Precision::Bf16 && major >= 8 { DType::BF16 } else { DType::F32 },
        fixed_point: false,
        memory,
        pass_tokens: 8192,
        pass_values: 3 << 23,
        cache: ByteSize(memory.0 / 8),
        maps_weights: false,
    };
    Ok(engine.within(memory))
}

fn configure(architecture: &str) -> Result<()> {
    // CubeCL knows a cached kernel by its name alone, so each program and kind of card gets a folder.
    let program = files::fingerprint(&[std::env::current_exe().context("cannot find this program")?])?;
    let folder =
        dirs::cache_dir().map(|cache| cache.join(format!("parammute/kernels/{architecture}-{program}")));
    if !folder.as_ref().is_some_and(|folder| folder.exists()) {
        crate::progress::note("Kernels are compiled on first use, so this run starts slowly");
    }
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.compilation.cache =
        folder.filter(|folder| files::check_writable(folder).is_ok()).map(CacheConfig::File);
    // cuBLAS must be on the same stream as every kernel.
    config.streaming.max_streams = 1;
    let streams = CubeClRuntimeConfig::storage().lock().get_or_insert(config.into()).streaming.max_streams;
    ensure!(
        streams == 1,
        "CubeCL is already set up with several streams; open the card before any other use of it"
    );
    Ok(())
}
