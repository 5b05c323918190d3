// Kernels that take much of the driver's own memory. They are apart from kernels.cu because
// loading them changes the whole context. kernels.rs has their host twins.

// With a pointer, this is the 4 KiB of arguments that every driver accepts.
struct Table {
    unsigned values[1022];
};

// One thread.
extern "C" __global__ void add_last(Table table, unsigned *total) { *total += table.values[1021]; }

// One thread. Its array is 2 KiB of local memory, twice the stack that a context starts with.
extern "C" __global__ void square(unsigned *target, unsigned root) {
    volatile unsigned squares[512];
#pragma unroll 1
    for (unsigned i = 0; i < 512; i++) squares[i] = i * i;
    *target = squares[root];
}
