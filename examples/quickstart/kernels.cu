// squares[i] = values[i] * values[i]
extern "C" __global__ void square(const float *values, float *squares, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) squares[i] = values[i] * values[i];
}

// Adds all of the values to *total.
extern "C" __global__ void sum(const float *values, float *total, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) atomicAdd(total, values[i]);
}

// Takes a fifth of a second.
extern "C" __global__ void slow() {
#pragma unroll 1
    for (int i = 0; i < 400; i++) __nanosleep(500000);
}
