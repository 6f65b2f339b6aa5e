// Stands in for libcuda, libcublas and libnvrtc, and computes on the CPU. idle.c has all that it leaves out.
// The "PTX" of a kernel is the path of the library that compile.py has made of its CUDA source.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bf16.h"

int nvrtcCreateProgram(char **path, const char *source) {
    static int count;
    *path = malloc(4096);
    snprintf(*path, 4096, "%s/%d.so", getenv("EMULATOR_KERNELS"), count++);
    setenv("EMULATOR_KERNEL", *path, 1);
    FILE *compiler = popen(getenv("EMULATOR_COMPILER"), "w");
    fputs(source, compiler);
    return pclose(compiler) != 0;
}

int nvrtcCompileProgram() { return 0; }
int nvrtcGetPTXSize(const char *path, size_t *size) { *size = strlen(path) + 1; return 0; }
int nvrtcGetPTX(const char *path, char *ptx) { strcpy(ptx, path); return 0; }
int cuModuleLoadData(void **module, const char *path) { return !(*module = dlopen(path, RTLD_NOW)); }
int cuModuleGetFunction(void **kernel, void *module) { return !(*kernel = dlsym(module, "launch")); }

int cuLaunchKernel(void (*kernel)(unsigned *, void **), unsigned x, unsigned y, unsigned z, unsigned a, unsigned b,
                   unsigned c, unsigned shared, void *stream, void **arguments) {
    kernel((unsigned[]){x, y, z, a, b, c, shared}, arguments);
    return 0;
}

// The start of new memory, which is what gets used, holds NaNs.
int cuMemAllocAsync(void **memory, size_t bytes) {
    if (posix_memalign(memory, 512, bytes)) return 2;
    memset(*memory, 0xff, bytes < 1 << 25 ? bytes : 1 << 25);
    return 0;
}

int cuMemFreeAsync(void *memory) { free(memory); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }

struct Side { size_t x, y; int is_host_if_1; char *host, *device; void *array; size_t pitch; };
struct Copy { struct Side from, to; size_t bytes, rows; };

static char *row_of(struct Side side, size_t row) {
    return (side.is_host_if_1 == 1 ? side.host : side.device) + row * side.pitch;
}

int cuMemcpy2DAsync_v2(const struct Copy *copy) {
    for (size_t row = 0; row < copy->rows; row++) memcpy(row_of(copy->to, row), row_of(copy->from, row), copy->bytes);
    return 0;
}

enum { F32 = 0 };

// Matrices lie column after column.
static float element(const void *matrix, int type, size_t stride, int transposed, size_t row, size_t column) {
    size_t at = transposed ? row * stride + column : column * stride + row;
    return type == F32 ? ((const float *)matrix)[at] : widened(((const unsigned short *)matrix)[at]);
}

int cublasGemmEx(void *handle, int a_transposed, int b_transposed, int m, int n, int k, const float *alpha,
                 const void *a, int a_type, int a_stride, const void *b, int b_type, int b_stride, const float *beta,
                 void *c, int c_type, int c_stride) {
    float *left = malloc(sizeof(float) * m * k), *sums = malloc(sizeof(float) * m);
    for (size_t at = 0; at < (size_t)m * k; at++) left[at] = element(a, a_type, a_stride, a_transposed, at % m, at / m);
    for (size_t column = 0; column < n; column++) {
        for (size_t row = 0; row < m; row++) sums[row] = *beta ? *beta * element(c, c_type, c_stride, 0, row, column) : 0;
        for (size_t step = 0; step < k; step++) {
            float right = *alpha * element(b, b_type, b_stride, b_transposed, step, column);
            for (size_t row = 0; row < m; row++) sums[row] += left[step * m + row] * right;
        }
        for (size_t row = 0; row < m; row++)
            if (c_type == F32) ((float *)c)[column * c_stride + row] = sums[row];
            else ((unsigned short *)c)[column * c_stride + row] = rounded(sums[row]);
    }
    free(left);
    free(sums);
    return 0;
}
