//! Opening a GPU through Vulkan, Metal or DirectX 12.

use anyhow::{Context, Result};
use burn::tensor::DType;
pub use burn_wgpu::Wgpu;
use burn_wgpu::WgpuDevice;
use burn_wgpu::graphics::{AutoGraphicsApi, GraphicsApi};
use wgpu::{DeviceType, Instance, InstanceDescriptor};

use crate::kernels::{Engine, Precision, cpu};

/// The best kind of device that is there, which is a software renderer only if `or_software`.
/// `turn` counts the processes on this machine, which take its devices of that kind in turn.
pub fn open(precision: Precision, turn: usize, or_software: bool) -> Result<Engine<Wgpu>> {
    let backends = AutoGraphicsApi::backend().into();
    let instance =
        Instance::new(InstanceDescriptor { backends, ..InstanceDescriptor::new_without_display_handle() });
    let adapters = cubecl::future::block_on(instance.enumerate_adapters(backends));
    type Numbered = fn(usize) -> WgpuDevice;
    let kinds: [(_, Numbered); 4] = [
        (DeviceType::DiscreteGpu, WgpuDevice::DiscreteGpu),
        (DeviceType::IntegratedGpu, WgpuDevice::IntegratedGpu),
        (DeviceType::VirtualGpu, WgpuDevice::VirtualGpu),
        (DeviceType::Cpu, |_| WgpuDevice::Cpu),
    ];
    let found = kinds.into_iter().filter(|(kind, _)| or_software || *kind != DeviceType::Cpu).find_map(
        |(kind, device)| {
            let alike: Vec<_> = adapters
                .iter()
                .map(wgpu::Adapter::get_info)
                .filter(|info| info.device_type == kind)
                .collect();
            let index = turn.checked_rem(alike.len())?;
            Some((device(index), alike[index].clone()))
        },
    );
    let (device, info) = found.with_context(|| {
        format!(
            "wgpu finds no device; install a {:?} driver, or use --device cpu",
            AutoGraphicsApi::backend()
        )
    })?;
    // wgpu does not tell a device's memory, so it is taken to be the machine's.
    let Engine { memory, cache, .. } = cpu::open(precision);
    Ok(Engine {
        device,
        name: format!("{} (wgpu, {:?})", info.name, info.backend),
        precision,
        operand: DType::F32,
        memory,
        pass_tokens: 2048,
        cache,
        maps_weights: false,
    })
}
