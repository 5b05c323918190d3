// Kernels that take a stop token or a sender. running.rs has their host twins.
//
// Each loop gives up in the end, so that a failed test cannot hang.

#include <cuda_await.cuh>

using cuda_await::Sender;
using cuda_await::StopToken;

constexpr unsigned long long SECOND = 1000000000;
constexpr unsigned STARTED = 1, STOPPED = 2;

struct Item {
    unsigned thread, index;
    unsigned long long check;
};

__device__ unsigned long long now() {
    unsigned long long nanos;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanos));
    return nanos;
}

// Adds 1 for each thread that is not asked to stop. Odd blocks ask as a whole.
extern "C" __global__ void glance(unsigned *ran, StopToken token) {
    if (!(blockIdx.x % 2 ? token.block_should_stop() : token.should_stop())) atomicAdd(ran, 1);
}

// One thread.
extern "C" __global__ void until_stopped(Sender<unsigned> news, StopToken token) {
    const unsigned long long end = now() + 10 * SECOND;
    news.try_send(STARTED);
    while (!token.should_stop()) {
        if (now() > end) return;
        __nanosleep(2000);
    }
    news.try_send(STOPPED);
}

// Each thread sends `each` items. For `seconds` it tries again, unless the receiver is gone. It
// adds the items that were accepted to counts[0], and 1 to counts[1] if it saw the receiver gone.
extern "C" __global__ void send(Sender<Item> out, unsigned first_thread, unsigned each,
                                unsigned seconds, unsigned *counts) {
    const unsigned long long end = now() + seconds * SECOND;
    const unsigned thread = first_thread + blockIdx.x * blockDim.x + threadIdx.x;
    unsigned index = 0;
    while (index < each) {
        const unsigned long long both = (unsigned long long)thread << 32 | index;
        if (out.try_send({thread, index, ~both * 0x9e3779b97f4a7c15})) {
            index++;
        } else if (out.receiver_is_gone()) {
            atomicAdd(&counts[1], 1);
            break;
        } else if (now() >= end) {
            break;
        }
    }
    atomicAdd(&counts[0], index);
}
