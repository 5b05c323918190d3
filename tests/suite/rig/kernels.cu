// The tests' kernels. kernels.rs has their host twins.

__device__ unsigned long long now() {
    unsigned long long nanos;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanos));
    return nanos;
}

extern "C" __global__ void empty() {}

extern "C" __global__ void store(unsigned *target, unsigned value) { *target = value; }

extern "C" __global__ void add(unsigned *values, unsigned amount, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) values[i] += amount;
}

// One thread.
extern "C" __global__ void sum(const unsigned *values, unsigned len, unsigned *total) {
    unsigned so_far = 0;
#pragma unroll 1
    for (unsigned i = 0; i < len; i++) so_far += values[i];
    *total = so_far;
}

struct Line {
    float slope, offset, x;
};

extern "C" __global__ void evaluate(Line line, bool negate, float *y) {
    *y = (negate ? -1 : 1) * (line.slope * line.x + line.offset);
}

// One block, with room for `len` values in dynamic shared memory.
extern "C" __global__ void reverse(unsigned *values, unsigned len) {
    extern __shared__ unsigned copy[];
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < len; i += blockDim.x) copy[i] = values[i];
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < len; i += blockDim.x) values[i] = copy[len - 1 - i];
}

// Runs until the host sets the flag. It gives up in the end, so that a failed test cannot hang.
extern "C" __global__ void hold(volatile unsigned *flag) {
    unsigned long long end = now() + 20000000000ull;
    while (!*flag && now() < end) __nanosleep(2000);
}

// It is given a null pointer.
extern "C" __global__ void crash(unsigned *nowhere) { *nowhere = 1; }
