// Kernels that show how a module was compiled and loaded.

// One thread. A 64-bit division is a call to a helper, which takes more registers if the two are
// compiled apart.
extern "C" __global__ void divide(const unsigned long long *sizes, unsigned long long *index) {
    unsigned long long rest = *index, sum = 0;
#pragma unroll 1
    for (int i = 0; i < 4; i++) {
        sum += rest % sizes[i] * sizes[i + 4] + sum / sizes[i + 8];
        rest /= sizes[i];
    }
    *index = sum;
}

// One thread, with 16 KiB of local memory.
extern "C" __global__ void cube(unsigned *target, unsigned root) {
    volatile unsigned cubes[4096];
#pragma unroll 1
    for (unsigned i = 0; i < 4096; i++) cubes[i] = i * i * i;
    *target = cubes[root];
}
