// As much of CUDA as the kernels use, for the CPU. The units of a cube are coroutines, which take turns at
// each barrier. The layouts of `ldmatrix` and `mma` are those of NVIDIA's PTX manual.
#include <ucontext.h>

#include "bf16.h"

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(units)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __fdividef(a, b) ((a) / (b))
#define __expf exp
#define __logf log
#define exp __builtin_expf
#define log __builtin_logf
#define sqrt __builtin_sqrtf

struct uint3 { unsigned x, y, z; };
static uint3 threadIdx, blockIdx, blockDim, gridDim;
static const unsigned warpSize = 32, MOST_UNITS = 1024, STACK = 1 << 17;
alignas(128) static unsigned char dynamic_shared_mem[232448];

static uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
template <class A, class B> A min(A a, B b) { return a < b ? a : b; }
template <class A, class B> A max(A a, B b) { return a > b ? a : b; }

struct __nv_bfloat16 {
    unsigned short bits;
    __nv_bfloat16() = default;
    __nv_bfloat16(float value) : bits(rounded(value)) {}
    operator float() const { return widened(bits); }
};
struct __nv_bfloat162 { __nv_bfloat16 x, y; };

static ucontext_t scheduler, contexts[MOST_UNITS];
static unsigned unit, units, running;

struct Meeting {
    unsigned arrived, round;
    void join(unsigned expected) {
        unsigned own = round;
        if (++arrived == expected) arrived = 0, round++;
        for (int turns = 0; round == own; turns++) {
            if (turns > 1 << 20) __builtin_trap();  // Some unit will never come.
            swapcontext(&contexts[unit], &scheduler);
        }
    }
};
static Meeting cube_meeting, plane_meetings[MOST_UNITS / 32];
static void __syncthreads() { cube_meeting.join(units); }

// Gives `read` the value of each unit of this plane.
template <class T, class Read> static void exchange(T value, Read read) {
    static T values[MOST_UNITS];
    values[unit] = value;
    plane_meetings[unit / 32].join(32);
    read(values + unit / 32 * 32);
    plane_meetings[unit / 32].join(32);
}

static float __shfl_xor_sync(int, float value, unsigned mask) {
    exchange(value, [&](float *values) { value = values[unit % 32 ^ mask]; });
    return value;
}

static void load_quarters(unsigned *const (&quarters)[4], const void *own_row, bool transposed) {
    if ((size_t)own_row % 16) __builtin_trap();
    exchange((const unsigned short *)own_row, [&](const unsigned short **rows) {
        unsigned row = unit % 32 / 4, column = unit % 4 * 2;
        for (unsigned *quarter : quarters) {
            *quarter = transposed ? rows[column][row] | rows[column + 1][row] << 16
                                  : rows[row][column] | rows[row][column + 1] << 16;
            rows += 8;
        }
    });
}
#define __ldmatrix_m8n8___nv_bfloat16_4x(a, b, c, d, row) load_quarters({&a, &b, &c, &d}, row, false)
#define __ldmatrix_m8n8___nv_bfloat16_4x_trans(a, b, c, d, row) load_quarters({&a, &b, &c, &d}, row, true)

struct Operands { unsigned left[4], right[2]; };
struct Sums { float values[4]; };

__attribute__((noinline)) static void multiply(Operands own, Sums sums, float *const (&results)[4]) {
    exchange(own, [&](Operands *lanes) {
        for (unsigned nth = 0; nth < 4; nth++)
            for (unsigned step = 0; step < 16; step++) {
                unsigned left = lanes[unit % 32 / 4 * 4 + step % 8 / 2].left[nth / 2 + step / 8 * 2];
                unsigned right = lanes[(unit % 4 * 2 + nth % 2) * 4 + step % 8 / 2].right[step / 8];
                sums.values[nth] += widened(left >> step % 2 * 16) * widened(right >> step % 2 * 16);
            }
    });
    for (unsigned nth = 0; nth < 4; nth++) *results[nth] = sums.values[nth];
}
#define __mma_m16n8k16___nv_bfloat16___nv_bfloat16_float(a0, a1, a2, a3, b0, b1, c0, c1, c2, c3, d0, d1, d2, d3) \
    multiply({{a0, a1, a2, a3}, {b0, b1}}, {{c0, c1, c2, c3}}, {&d0, &d1, &d2, &d3})

namespace cooperative_groups {
struct thread_block {};
static thread_block this_thread_block() { return {}; }
}
namespace cuda {
enum { thread_scope_block };
template <int> struct barrier {
    struct arrival_token {};
    void arrive_and_wait() { __syncthreads(); }
};
}
static void init(cuda::barrier<0> *, unsigned) {}

// An asynchronous copy spoils its target at once, and fills it as late as it may.
static struct { struct { const void *from; void *to; size_t bytes; } each[256]; unsigned count; } copies[MOST_UNITS];

template <size_t BYTES> void __cp_async_shared_global(const void *from, void *to) {
    if ((size_t)from % BYTES || (size_t)to % BYTES) __builtin_trap();
    __builtin_memset(to, 0xff, BYTES);
    copies[unit].each[copies[unit].count++] = {from, to, BYTES};
}

static void __cp_async_arrive(cuda::barrier<0> &) {
    while (copies[unit].count) {
        auto copy = copies[unit].each[--copies[unit].count];
        __builtin_memcpy(copy.to, copy.from, copy.bytes);
    }
}

static void **arguments;
static bool finished[MOST_UNITS];
static void kernel();

template <class... T> void call(void (*function)(T...)) {
    struct Call { Call(void (*function)(T...), T... values) { function(values...); } };
    void **next = arguments;
    Call{function, *(T *)*next++...};  // Braces take their arguments in order.
}

static void run_unit() { kernel(), finished[unit] = true, running--; }
static uint3 place(unsigned index, uint3 size) { return {index % size.x, index / size.x % size.y, index / size.x / size.y}; }

extern "C" void launch(const unsigned *sizes, void **given) {
    static char stacks[MOST_UNITS][STACK];
    arguments = given, gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
    units = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned cube = 0; cube < gridDim.x * gridDim.y * gridDim.z; cube++) {
        blockIdx = place(cube, gridDim), running = units;
        __builtin_memset(dynamic_shared_mem, 0xff, sizes[6]);
        for (unit = 0; unit < units; unit++) {
            finished[unit] = false;
            if (!HAS_BARRIERS) continue;
            getcontext(&contexts[unit]);
            contexts[unit].uc_stack = {stacks[unit], 0, STACK}, contexts[unit].uc_link = &scheduler;
            makecontext(&contexts[unit], run_unit, 0);
        }
        for (unit = 0; running; unit = (unit + 1) % units) {
            threadIdx = place(unit, blockDim);
            if (!finished[unit]) HAS_BARRIERS ? (void)swapcontext(&scheduler, &contexts[unit]) : run_unit();
        }
    }
}
