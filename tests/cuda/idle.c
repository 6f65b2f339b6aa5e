// Stands in for libcuda and libcublas: an H100 that keeps count of its memory, and computes nothing.
// With it, every kernel is really compiled by NVRTC, and every launch is checked against the card's limits.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SHARED_MEMORY 232448
#define IGNORED(name) int name() { return 0; }
#define HANDLE(name) int name(void **handle) { *handle = (void *)8; return 0; }

IGNORED(cuInit) IGNORED(cuCtxSetCurrent) IGNORED(cuDevicePrimaryCtxRelease_v2) IGNORED(cuFuncSetAttribute)
IGNORED(cuEventRecord) IGNORED(cuEventSynchronize) IGNORED(cuEventDestroy_v2) IGNORED(cuStreamWaitEvent)
IGNORED(cuMemcpyHtoDAsync_v2)
HANDLE(cuCtxGetCurrent) HANDLE(cuDevicePrimaryCtxRetain) HANDLE(cuEventCreate)
HANDLE(cuModuleGetFunction) HANDLE(cublasCreate_v2) IGNORED(cublasSetMathMode)

static size_t used, peak, launches, modules, reads, allocations, sizes[1 << 20];
static size_t streams, kernels_stream, products_stream;

static size_t gibibytes(const char *name) { return (getenv(name) ? atof(getenv(name)) : 80) * (1 << 30); }

// NVRTC asks for the driver's private tables, and does without them.
int cuGetExportTable() { return 801; }
int cuStreamCreate(size_t *stream) { *stream = 0xabc0 + 16 * streams++; return 0; }
int cublasSetStream_v2(void *handle, size_t stream) { products_stream = stream; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Idle H100"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { *bytes = gibibytes("IDLE_TOTAL"); return 0; }
int cuModuleLoadData(void **module) { *module = (void *)8; modules++; return 0; }
int cuMemAllocHost_v2(void **memory, size_t bytes) { return posix_memalign(memory, 4096, bytes); }
int cuMemFreeHost(void *memory) { free(memory); return 0; }
int cuMemcpyDtoHAsync_v2(void *host, size_t device, size_t bytes) { memset(host, 0, bytes); reads++; return 0; }
int cuGetErrorName(int code, const char **text) { *text = code == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR"; return 0; }
int cuGetErrorString(int code, const char **text) { *text = code == 2 ? "out of memory" : "error"; return 0; }

// The fields of CUDA_MEMCPY2D are all eight bytes apart.
int cuMemcpy2DAsync_v2(const size_t *copy) {
    if ((int)copy[9] == 1) memset((void *)copy[10], 0, copy[14] * copy[15]), reads++;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    static const int values[200] = {[1] = 1024, 1024, 1024, 64, 2147483647, 65535, 65535,
                                    [10] = 32, [16] = 132, [75] = 9, [97] = SHARED_MEMORY, [115] = 1};
    *value = values[attribute];
    return 0;
}

int cuMemAlloc_v2(size_t *address, size_t bytes) {
    if (used + bytes > gibibytes("IDLE_FREE")) return 2;
    sizes[++allocations] = bytes;
    *address = allocations << 40;
    used += bytes;
    peak = used > peak ? used : peak;
    return 0;
}

int cuMemFree_v2(size_t address) { used -= sizes[address >> 40]; return 0; }
int cuMemAllocAsync(size_t *address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cuMemFreeAsync(size_t address) { return cuMemFree_v2(address); }

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c, unsigned shared,
                   size_t stream) {
    launches++;
    kernels_stream = stream;
    return !x || y > 65535 || z > 65535 || a * b * c > 1024 || shared > SHARED_MEMORY;
}

// Type 0 is f32. On another stream than the kernels, a product would race with them.
int cublasGemmEx(void *handle, int a_transposed, int b_transposed, int m, int n, int k, void *alpha, void *a, int a_type,
                 int a_stride, void *b, int b_type, int b_stride, void *beta, void *c, int c_type, int c_stride) {
    launches++;
    int has_types = a_type == b_type && (c_type == 0 || c_type == a_type);
    int has_strides = a_stride >= (a_transposed ? k : m) && b_stride >= (b_transposed ? n : k) && c_stride >= m;
    return has_types && has_strides && products_stream == kernels_stream ? 0 : 7;
}

__attribute__((destructor)) static void report(void) {
    if (launches)
        fprintf(stderr, "idle driver: %zu kernels, %zu launches, %zu reads, %zu MiB\n", modules, launches, reads, peak >> 20);
}
