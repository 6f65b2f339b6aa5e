//! cuBLAS's products, queued in order with CubeCL's kernels.

use std::cell::OnceCell;
use std::ffi::c_void;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::CudaRuntime;
use cubecl::device::Device;
use cubecl::server::ComputeServer;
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

/// `kept · sum + left · right`, in place. cuBLAS's matrices lie column after column, so it is asked
/// for `rightᵀ · leftᵀ`.
fn multiply(left: &Raw, right: &Raw, sum: Raw, kept: f32) -> Raw {
    let sizes = [dims(right)[1], dims(left)[0], dims(left)[1]].map(|size| size as i32);
    let describe = |matrix: &Raw| {
        let ([rows, columns], strides) = (dims(matrix), matrix.meta.strides());
        let lies_in_rows = strides[0] == columns && strides[1] == 1;
        let (order, stride) = if lies_in_rows { (CUBLAS_OP_N, columns) } else { (CUBLAS_OP_T, rows) };
        let dtype = if matrix.dtype == DType::BF16 { CUDA_R_16BF } else { CUDA_R_32F };
        (matrix.handle.clone().binding(), order, dtype, stride as i32)
    };
    let matrices = [right, left, &sum].map(describe);
    DeviceHandle::<Server>::new(sum.device.to_id()).submit(move |server| {
        let [a, b, c] = matrices.map(|(memory, order, dtype, stride)| {
            let memory = server.get_resource(memory, StreamId::current()).expect("it was allocated");
            (memory.resource().ptr as *mut c_void, order, dtype, stride)
        });
        let ([m, n, k], [alpha, beta]) = (sizes, [&1.0, &kept].map(|x| std::ptr::from_ref(x).cast()));
        let (exactness, algorithm) = (CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DFALT);
        // SAFETY: the memory is that of matrices of these sizes, and any later use of it is queued behind this.
        unsafe {
            result::gemm_ex(
                handle(server),
                a.1,
                b.1,
                m,
                n,
                k,
                alpha,
                a.0,
                a.2,
                a.3,
                b.0,
                b.2,
                b.3,
                beta,
                c.0,
                c.2,
                c.3,
                exactness,
                algorithm,
            )
        }
        .expect("cuBLAS cannot multiply");
    });
    sum
}

/// cuBLAS, on the one stream of the device whose thread this is.
fn handle(server: &Server) -> sys::cublasHandle_t {
    thread_local!(static HANDLE: OnceCell<sys::cublasHandle_t> = const { OnceCell::new() });
    let open = || {
        // CubeCL 0.10 shows its stream nowhere else. A test fails if products and kernels part.
        let description = format!("{server:?}");
        let digits = description.split("sys: 0x").nth(1).and_then(|rest| rest.split(',').next());
        let stream =
            digits.and_then(|digits| usize::from_str_radix(digits, 16).ok()).expect("it has a stream");
        let handle = result::create_handle().expect("cuBLAS cannot allocate its state");
        // SAFETY: the handle is new, and the stream lasts as long as the program.
        unsafe {
            result::set_stream(handle, stream as _).and(
                sys::cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION).result(),
            )
        }
        .expect("cuBLAS cannot start");
        handle
    };
    HANDLE.with(|handle| *handle.get_or_init(open))
}
