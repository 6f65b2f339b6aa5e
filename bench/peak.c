// Prints one core's peak GFLOP/s of bf16 dot products (AVX-512 BF16), from registers alone.
#include <stdio.h>
#include <time.h>

#define DOT(n) "vdpbf16ps %%zmm30, %%zmm31, %%zmm" #n "\n"
#define FOUR(a, b, c, d) DOT(a) DOT(b) DOT(c) DOT(d)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
    if (!__builtin_cpu_supports("avx512bf16")) return 1;
    const long rounds = 500000000;
    double start = now();
    for (long round = 0; round < rounds; round++)
        __asm__ volatile(FOUR(0, 1, 2, 3) FOUR(4, 5, 6, 7) FOUR(8, 9, 10, 11) FOUR(12, 13, 14, 15) :::);
    printf("%f\n", rounds * 16 * 64 / (now() - start) / 1e9);
}
