//! A GPU through Vulkan, Metal or DirectX 12, with CubeCL's own matrix products.

use anyhow::{Context, Result};
use burn::tensor::DType;
use burn_cubecl::{ops::numeric::add, tensor::CubeTensor};
pub use burn_wgpu::Wgpu;
use burn_wgpu::graphics::{AutoGraphicsApi, GraphicsApi};
use burn_wgpu::{WgpuDevice, WgpuRuntime};
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::launch::{Strategy, launch_ref};
use cubek::std::InputBinding;
use wgpu::{DeviceType, Instance, InstanceDescriptor};

use super::launch::{dims, empty};
use super::product::Products;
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
        fixed_point: false,
        memory,
        pass_tokens: 2048,
        pass_values: 0,
        cache,
        maps_weights: false,
    })
}

type Raw = CubeTensor<WgpuRuntime>;

impl Products for WgpuRuntime {
    fn product(left: &Raw, right: &Raw, dtype: DType) -> Raw {
        let ([rows, depth], columns) = (dims(left), dims(right)[1]);
        let output = empty(left, [rows, columns], dtype);
        let types = MatmulGlobalElems { lhs: left.dtype.into(), rhs: right.dtype.into(), out: dtype.into() };
        // The first that the device and the shapes allow. Tensor cores would round f32 operands.
        let launched = [Strategy::SimpleUnit(Default::default()), Strategy::Naive].iter().any(|strategy| {
            let [left, right] =
                [left, right].map(|side| InputBinding::new(side.clone().binding(), side.dtype.into()));
            let mut types = MatmulElems::from_globals(&types);
            launch_ref(strategy, &output.client, left, right, output.clone().binding(), &mut types).is_ok()
        });
        assert!(launched, "this device cannot multiply {rows} × {depth} by {depth} × {columns}");
        output
    }

    fn add_product(sum: Raw, left: &Raw, right: &Raw) -> Raw {
        let product = Self::product(left, right, sum.dtype);
        add(sum, product)
    }
}
