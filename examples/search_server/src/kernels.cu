// The search. layout.rs has the same constants, and twins.rs the host twins.
//
// A key holds a score in its high half and a row's complement in its low half, so the largest key
// is the best match, and the first row among equals. Zero is no match.

typedef unsigned long long Key;

constexpr unsigned TILE = 32, GROUP = 8, THREADS = 256, SEGMENT = 4096;

// One thread scores one row against a group of queries. Rows are stored in tiles, dimension by
// dimension, so that a warp reads neighbouring values.
extern "C" __global__ void score(const float *tiles, const float *queries, Key *keys,
                                 unsigned rows, unsigned dimensions, unsigned count) {
    unsigned row = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * GROUP;
    if (row >= rows) return;
    const float *values = tiles + (size_t)(row / TILE) * TILE * dimensions + row % TILE;
    unsigned live = min(GROUP, count - first);
    float sums[GROUP] = {};
#pragma unroll 4
    for (unsigned d = 0; d < dimensions; d++) {
        float value = values[d * TILE];
        for (unsigned q = 0; q < GROUP; q++)
            if (q < live) sums[q] += value * queries[(first + q) * dimensions + d];
    }
    for (unsigned q = 0; q < GROUP; q++) {
        unsigned bits = __float_as_uint(sums[q]), ordered = bits >> 31 ? ~bits : bits | 1u << 31;
        if (q < live) keys[(size_t)(first + q) * rows + row] = (Key)ordered << 32 | ~row;
    }
}

// One block picks the k largest keys, in order, from one segment of one query's `len` keys.
extern "C" __global__ void pick(const Key *keys, Key *best, unsigned len, unsigned k) {
    __shared__ Key warps[THREADS / 32];
    Key own[SEGMENT / THREADS], bound = ~0ull;
    for (unsigned i = 0; i < SEGMENT / THREADS; i++) {
        unsigned at = blockIdx.x * SEGMENT + i * THREADS + threadIdx.x;
        own[i] = at < len ? keys[(size_t)blockIdx.y * len + at] : 0;
    }
#pragma unroll 1
    for (unsigned rank = 0; rank < k; rank++) {
        Key top = 0;
        for (Key key : own)
            if (key < bound) top = max(top, key);
        for (unsigned lanes = 16; lanes; lanes /= 2) top = max(top, __shfl_xor_sync(~0u, top, lanes));
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = top;
        __syncthreads();
        for (Key key : warps) top = max(top, key);
        __syncthreads();
        bound = top;
        if (threadIdx.x == 0) best[((size_t)blockIdx.y * gridDim.x + blockIdx.x) * k + rank] = top;
    }
}
