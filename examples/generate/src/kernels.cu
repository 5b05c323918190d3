// All of GPT-2 but its matrix products. Weights, the cache and the products' inputs are f16. Their
// outputs and the residual stream are f32. Each block has THREADS threads, and works on one row.

#include <cuda_fp16.h>

constexpr unsigned THREADS = 256, BLOCK_TOKENS = 16, PREVIOUS = 1u << 31;

// As in model.rs.
struct Shape { unsigned width, heads, row_len; };

// A row of a pass is its token, its sequence's length with that token, and that sequence's blocks.
// Padding has a length of 0.
struct Row { unsigned token, length, blocks[1]; };

__device__ const Row& my_row(const unsigned* rows, Shape shape) {
    return *(const Row*)(rows + blockIdx.x * shape.row_len);
}

// Where a position's key is in one layer's cache. Its value follows.
__device__ size_t key_at(const Row& row, unsigned position, Shape shape) {
    const unsigned* blocks = row.blocks;
    const size_t block = blocks[position / BLOCK_TOKENS];
    return (block * BLOCK_TOKENS + position % BLOCK_TOKENS) * 2 * shape.width;
}

// Combines a value from each thread, and gives the result to all.
template <typename T, typename Combine>
__device__ T reduce(T value, Combine combine) {
    __shared__ T of_warps[THREADS / 32];
    for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    for (unsigned warp = 1; warp < THREADS / 32; warp++) value = combine(value, of_warps[warp]);
    return value;
}

__device__ float sum(float value) { return reduce(value, [](float a, float b) { return a + b; }); }
__device__ float most(float value) { return reduce(value, [](float a, float b) { return fmaxf(a, b); }); }

#define FOR_EACH(i, count) for (unsigned i = threadIdx.x; i < (count); i += THREADS)

// Makes f16 of a tensor of F32, F16 or BF16, whose `kind` is 0, 1 or 2. Element i of a row of the
// result is `i * stride` elements into that row of the tensor, which lets it transpose.
extern "C" __global__ void convert(const char* from, unsigned kind, unsigned row_stride,
                                   unsigned stride, unsigned len, half* to) {
    FOR_EACH(i, len) {
        const size_t at = (size_t)blockIdx.x * row_stride + (size_t)i * stride;
        to[(size_t)blockIdx.x * len + i] =
            kind == 0 ? half(((const float*)from)[at])
            : kind == 1 ? ((const half*)from)[at]
            : half(__uint_as_float((unsigned)((const unsigned short*)from)[at] << 16));
    }
}

// A token with the bit PREVIOUS names a row of the pass before, whose choice the host has not seen.
extern "C" __global__ void embed(Shape shape, const unsigned* rows, const unsigned* chosen,
                                 const half* tokens, const half* positions, float* x) {
    const Row& row = my_row(rows, shape);
    if (row.length == 0) return;
    const size_t token = row.token & PREVIOUS ? chosen[row.token - PREVIOUS] : row.token;
    FOR_EACH(i, shape.width) {
        x[blockIdx.x * shape.width + i] = float(tokens[token * shape.width + i]) +
                                          float(positions[(row.length - 1) * shape.width + i]);
    }
}

// Adds a product and its bias to `x`, unless the bias is null, and then normalizes that.
extern "C" __global__ void add_norm(Shape shape, float epsilon, const float* product,
                                    const half* bias, float* x, const half* gain,
                                    const half* shift, half* out) {
    const unsigned start = blockIdx.x * shape.width;
    float total = 0, squares = 0;
    FOR_EACH(i, shape.width) {
        if (bias) x[start + i] += product[start + i] + float(bias[i]);
        total += x[start + i];
    }
    const float mean = sum(total) / shape.width;
    FOR_EACH(i, shape.width) squares += (x[start + i] - mean) * (x[start + i] - mean);
    const float scale = rsqrtf(sum(squares) / shape.width + epsilon);
    FOR_EACH(i, shape.width) {
        out[start + i] = (x[start + i] - mean) * scale * float(gain[i]) + float(shift[i]);
    }
}

// Puts each row's key and value in the cache.
extern "C" __global__ void store(Shape shape, const unsigned* rows, const float* qkv,
                                 const half* bias, half* cache) {
    const Row& row = my_row(rows, shape);
    if (row.length == 0) return;
    half* to = cache + key_at(row, row.length - 1, shape);
    FOR_EACH(i, 2 * shape.width) {
        to[i] = qkv[(3 * blockIdx.x + 1) * shape.width + i] + float(bias[shape.width + i]);
    }
}

// One head, blockIdx.y, of one row. Dynamic shared memory has a float for each position.
extern "C" __global__ void attend(Shape shape, const unsigned* rows, const float* qkv,
                                  const half* bias, const half* cache, half* out) {
    extern __shared__ float scores[];
    __shared__ float query[THREADS], parts[THREADS];
    const Row& row = my_row(rows, shape);
    const unsigned size = shape.width / shape.heads, head = blockIdx.y * size, length = row.length;
    if (length == 0) return;
    FOR_EACH(i, size) {
        const float biased = qkv[3 * blockIdx.x * shape.width + head + i] + float(bias[head + i]);
        query[i] = biased * rsqrtf(size);
    }
    __syncthreads();

    float best = -3e38f, total = 0;
    FOR_EACH(position, length) {
        const half2* key = (const half2*)(cache + key_at(row, position, shape) + head);
        float score = 0;
#pragma unroll 8
        for (unsigned i = 0; i < size / 2; i++) {
            const float2 pair = __half22float2(key[i]);
            score += query[2 * i] * pair.x + query[2 * i + 1] * pair.y;
        }
        best = fmaxf(best, scores[position] = score);
    }
    best = most(best);
    FOR_EACH(position, length) total += scores[position] = expf(scores[position] - best);
    total = sum(total);

    // Each group of `size` threads weighs a share of the values.
    const unsigned groups = THREADS / size, group = threadIdx.x / size;
    const half* values = cache + shape.width + head + threadIdx.x % size;
    float part = 0;
#pragma unroll 8
    for (unsigned position = group < groups ? group : length; position < length; position += groups) {
        part += scores[position] * float(values[key_at(row, position, shape)]);
    }
    parts[threadIdx.x] = part;
    __syncthreads();
    FOR_EACH(i, size) {
        for (unsigned other = 1; other < groups; other++) part += parts[other * size + i];
        out[blockIdx.x * shape.width + head + i] = part / total;
    }
}

extern "C" __global__ void gelu(unsigned len, const float* product, const half* bias, half* out) {
    FOR_EACH(i, len) {
        const float x = product[blockIdx.x * len + i] + float(bias[i]);
        out[blockIdx.x * len + i] = 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
    }
}

// Greedy sampling: the first of the highest of `len` logits, in rows that are `stride` apart.
extern "C" __global__ void choose(unsigned len, unsigned stride, const float* logits,
                                  unsigned* chosen) {
    float best = -3e38f;
    unsigned token = 0;
#pragma unroll 8
    FOR_EACH(i, len) {
        const float logit = logits[(size_t)blockIdx.x * stride + i];
        if (logit > best) best = logit, token = i;
    }
    token = reduce(best == most(best) ? token : ~0u, [](unsigned a, unsigned b) { return min(a, b); });
    if (threadIdx.x == 0) chosen[blockIdx.x] = token;
}
