//! From `--device` to a command running on that device.

use anyhow::Result;
use parammute::kernels::{Engine, Kernels, cpu};

use super::args::{Cli, Command, Device};
use super::commands::{self, Outcome};

fn run_on<B: Kernels>(engine: Engine<B>, cli: Cli) -> Result<Outcome> {
    commands::run(cli.command, cli.memory.into_iter().fold(engine, Engine::within))
}

pub fn run(cli: Cli) -> Result<Outcome> {
    let runs_no_model = matches!(
        cli.command,
        Command::Score { .. } | Command::Export(_) | Command::Push(_) | Command::Completions { .. }
    );
    let device = if cli.device == Device::Auto && runs_no_model { Device::Cpu } else { cli.device };
    #[cfg(feature = "cuda")]
    if matches!(device, Device::Auto | Device::Cuda) {
        use parammute::kernels::gpu::cuda;
        match cuda::open(cli.precision, parammute::team::turn()) {
            Ok(engine) => return run_on_gpu(engine, cli),
            Err(error) if device == Device::Cuda => return Err(error),
            Err(error) if cuda::has_driver() => parammute::progress::note(format!("Not using CUDA: {error}")),
            Err(_) => {}
        }
    }
    #[cfg(feature = "wgpu")]
    if matches!(device, Device::Auto | Device::Wgpu) {
        match parammute::kernels::gpu::wgpu::open(
            cli.precision,
            parammute::team::turn(),
            device == Device::Wgpu,
        ) {
            Ok(engine) => return run_on_gpu(engine, cli),
            Err(error) if device == Device::Wgpu => return Err(error),
            Err(_) => {}
        }
    }
    let missing = match device {
        Device::Auto | Device::Cpu => return run_on(cpu::open(cli.precision), cli),
        Device::Cuda => "cuda",
        Device::Wgpu => "wgpu",
    };
    anyhow::bail!(
        "this build has no {missing} back end; install it with `--features {missing}`, or use --device cpu"
    )
}

/// Burn's GPU back ends report failure by panicking, often on a thread of their own that then goes
/// on. So here any panic ends the program with an error.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn run_on_gpu<B: Kernels>(engine: Engine<B>, cli: Cli) -> Result<Outcome> {
    let name = engine.name.clone();
    std::panic::set_hook(Box::new(move |panic| {
        let cause = panic.payload_as_str().unwrap_or("for no given reason");
        let signs = ["allocate", "alloc_failed", "buffertoobig", "out_of_memory", "out of memory"];
        super::fail(match signs.iter().any(|sign| cause.to_lowercase().contains(sign)) {
            true => anyhow::anyhow!(
                "{name} has run out of memory, or cannot hold so large a tensor; end its other programs, say what is \
                 free with --memory, or use a smaller model or --device cpu. A run keeps its last checkpoint"
            ),
            false => anyhow::anyhow!(
                "{name} has failed; try `parammute check`, or --device cpu. It says: {}",
                console::truncate_str(cause, 2000, "…")
            ),
        })
    }));
    run_on(engine, cli)
}
