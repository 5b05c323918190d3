// Kernels that send items or check a stop token, for running.rs.

#include <cuda_await.cuh>

using cuda_await::Sender;
using cuda_await::StopToken;

typedef unsigned long long u64;

// A kernel that waits for the host gives up after this long, so that a failure cannot hang.
constexpr u64 PATIENCE = 10000000000;

// With at most this many registers, an SM holds as many threads as it can.
#define FILLS_THE_DEVICE __maxnreg__(32)

__device__ u64 now() {
    u64 nanos;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanos));
    return nanos;
}

__device__ float compute(float x, unsigned steps) {
#pragma unroll 16
    for (unsigned i = 0; i < steps; i++) x = fmaf(x, 0.5f, 1.0f);
    return x;
}

// It never traps. It keeps the compiler from removing the computation.
__device__ void use(float x) {
    if (x < 0) __trap();
}

// One thread. Both times are from its start.
extern "C" __global__ void one_item(Sender<u64> out, u64 item, u64 send_after, u64 end_after) {
    const u64 start = now();
    while (now() < start + send_after) {}
    out.try_send(item);
    while (now() < start + end_after) {}
}

struct alignas(16) Item {
    unsigned thread, index;
    u64 check;
};

extern "C" __global__ void many_items(Sender<Item> out, unsigned each, u64 patience) {
    const u64 end = now() + patience;
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    for (unsigned index = 0; index < each;) {
        if (out.try_send({thread, index, ~((u64)thread << 32 | index)})) {
            index++;
        } else if (out.receiver_is_gone() || now() > end) {
            return;
        }
    }
}

// Every thread checks every 10 us. The last block to start sends the number of blocks.
extern "C" __global__ void FILLS_THE_DEVICE until_stopped(unsigned *started, Sender<unsigned> out,
                                                          StopToken token) {
    if (threadIdx.x == 0 && atomicAdd(started, 1) == gridDim.x - 1) out.try_send(gridDim.x);
    float x = threadIdx.x;
    for (const u64 end = now() + PATIENCE; !token.should_stop() && now() < end;) {
        for (const u64 check = now() + 10000; now() < check;) x = compute(x, 32);
    }
    use(x);
}

template <typename Check>
__device__ void checking(unsigned rounds, unsigned steps, Check should_stop) {
    float x = threadIdx.x;
#pragma unroll 1
    for (unsigned round = 0; round < rounds && !should_stop(); round++) x = compute(x, steps);
    use(x);
}

extern "C" __global__ void FILLS_THE_DEVICE unchecked(unsigned rounds, unsigned steps) {
    checking(rounds, steps, [] { return false; });
}

extern "C" __global__ void FILLS_THE_DEVICE threads_check(unsigned rounds, unsigned steps,
                                                          StopToken token) {
    checking(rounds, steps, [&] { return token.should_stop(); });
}

extern "C" __global__ void FILLS_THE_DEVICE blocks_check(unsigned rounds, unsigned steps,
                                                         StopToken token) {
    checking(rounds, steps, [&] { return token.block_should_stop(); });
}
