//! cuBLAS's products, queued in order with CubeCL's kernels.

use std::cell::OnceCell;
use std::ffi::c_void;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::CudaRuntime;
use cubecl::device::Device;
use cubecl::server::{Binding, ComputeServer};
use cubecl::{Runtime, device_handle::DeviceHandle, stream_id::StreamId};
use cudarc::cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
use cudarc::cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT;
use cudarc::cublas::sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublas::{result, sys};

use super::launch::{dims, empty};
use super::product::Products;

type Server = <CudaRuntime as Runtime>::Server;
type Raw = CubeTensor<CudaRuntime>;

impl Products for CudaRuntime {
    fn product(left: &Raw, right: &Raw, dtype: DType) -> Raw {
        multiply(left, right, empty(left, [dims(left)[0], dims(right)[1]], dtype), 0.0)
    }

    fn add_product(sum: Raw, left: &Raw, right: &Raw) -> Raw {
        multiply(left, right, sum, 1.0)
    }
}

/// A matrix as cuBLAS is told of it.
struct Described<Memory> {
    memory: Memory,
    order: sys::cublasOperation_t,
    dtype: sys::cudaDataType,
    stride: i32,
}

impl Described<Binding> {
    fn new(matrix: &Raw) -> Self {
        let ([rows, columns], strides) = (dims(matrix), matrix.meta.strides());
        let is_dense = |along: usize, length: usize, lines: usize| {
            (length == 1 || strides[along] == 1) && (lines == 1 || strides[1 - along] == length)
        };
        let (order, stride) = match (is_dense(1, columns, rows), is_dense(0, rows, columns)) {
            (true, _) => (CUBLAS_OP_N, columns),
            (_, true) => (CUBLAS_OP_T, rows),
            _ => unreachable!("an operand has gaps"),
        };
        let dtype = match matrix.dtype {
            DType::BF16 => CUDA_R_16BF,
            DType::F32 => CUDA_R_32F,
            other => unreachable!("an operand is {other:?}"),
        };
        Self { memory: matrix.handle.clone().binding(), order, dtype, stride: stride as i32 }
    }

    fn located(self, server: &mut Server) -> Described<*mut c_void> {
        let Self { memory, order, dtype, stride } = self;
        let memory = server.get_resource(memory, StreamId::current()).expect("it has its memory");
        Described { memory: memory.resource().ptr as _, order, dtype, stride }
    }
}

/// `kept · sum + left · right`, in place. cuBLAS's matrices lie column after column, so it is asked
/// for `rightᵀ · leftᵀ`.
fn multiply(left: &Raw, right: &Raw, sum: Raw, kept: f32) -> Raw {
    let [m, n, k] = [dims(right)[1], dims(left)[0], dims(left)[1]].map(|size| size as i32);
    let matrices = [right, left, &sum].map(Described::new);
    DeviceHandle::<Server>::new(sum.device.to_id()).submit(move |server| {
        let [a, b, c] = matrices.map(|matrix| matrix.located(server));
        let [alpha, beta] = [&1.0, &kept].map(|factor| std::ptr::from_ref(factor).cast());
        // SAFETY: the memory is that of matrices of these sizes, and any later use of it is queued behind this.
        #[rustfmt::skip]
        let status = unsafe {
            result::gemm_ex(
                handle(server), a.order, b.order, m, n, k,
                alpha, a.memory, a.dtype, a.stride, b.memory, b.dtype, b.stride,
                beta, c.memory, c.dtype, c.stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DFALT,
            )
        };
        status.unwrap_or_else(|error| panic!("cuBLAS cannot multiply {n} × {k} by {k} × {m}: {:?}", error.0));
    });
    sum
}

/// CubeCL 0.10 shows its stream only in this debug text. [`super::cuda`] allows it no second one,
/// and a test fails if products and kernels go to different streams.
fn stream(server: &Server) -> Option<usize> {
    let description = format!("{server:?}");
    usize::from_str_radix(description.split("sys: 0x").nth(1)?.split(',').next()?, 16).ok()
}

/// cuBLAS, for the device whose thread this is.
fn handle(server: &Server) -> sys::cublasHandle_t {
    thread_local!(static HANDLE: OnceCell<sys::cublasHandle_t> = const { OnceCell::new() });
    let open = || {
        let handle = result::create_handle()?;
        // SAFETY: the handle is new, and the stream lasts as long as the program.
        unsafe {
            result::set_stream(handle, stream(server).expect("CubeCL describes its stream") as _)?;
            sys::cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION).result()?;
        }
        Ok::<_, result::CublasError>(handle)
    };
    HANDLE.with(|handle| *handle.get_or_init(|| open().expect("cuBLAS cannot start")))
}
