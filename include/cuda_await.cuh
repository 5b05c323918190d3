// Stop tokens and channels, for kernels that cuda-await launches. It needs compute capability 7.0.
//
// `Gpu::compile` finds this header by itself. For nvcc, a build script finds its folder in
// DEP_CUDA_AWAIT_INCLUDE. docs/device-format.md has the layout, for kernels in other languages.

#ifndef CUDA_AWAIT_CUH
#define CUDA_AWAIT_CUH

namespace cuda_await {
namespace detail {

typedef unsigned long long u64;

// The version of the layout. The host passes its own with each argument.
constexpr unsigned format = 1;

// In pinned memory. The host only ever raises `word`.
struct Host {
    unsigned kernel_format, kernel_item_size;
    u64 word;
};

// A copy of the host's word in device memory. Reads across the bus go one at a time, and take a
// microsecond each, so only one thread makes them. It claims a look with the time, and stores that
// time in `looked` when it is done. Each look has a later time than the last, even if the clock
// has not moved.
struct Mirror {
    u64 word, claimed, looked;
};

template <typename T>
__device__ inline T load(const T& from) { return *(const volatile T*)&from; }

template <typename T>
__device__ inline void store(T& to, T value) { *(volatile T*)&to = value; }

// A load that no later access of this thread can pass.
__device__ inline u64 acquire(const u64& from) {
    u64 value;
    asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(&from) : "memory");
    return value;
}

// PTX promises nothing of this clock: it may be coarse, or stand still.
__device__ inline u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// How many of `threads`, which are of this warp, come before this one.
__device__ inline unsigned rank_in(unsigned threads) {
    unsigned before;
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(before));
    return __popc(threads & before);
}

// Copies the host's word. The fence puts all that the host did before it raised the word ahead of
// all that a thread does after it acquires the copy.
__device__ inline void look(Mirror& mirror, const Host* host) {
    const u64 word = load(host->word);
    if (word == load(mirror.word)) return;
    __threadfence_system();
    store(mirror.word, word);
}

// Returns the host's word, and looks again unless the copy is known to be at most `age` nanoseconds
// old. If another thread is looking already, `wait` says whether to wait for that. It never waits
// for the host.
__device__ inline u64 read(Mirror& mirror, const Host* host, u64 age, bool wait) {
    const u64 asked = nanoseconds();
    // The difference wraps unless the last look came before `asked`.
    for (u64 looked; asked - (looked = load(mirror.looked)) - 1 >= age;) {
        const u64 now = nanoseconds();
        // A clock that has not moved since the last look says nothing of the copy's age.
        const bool has_moved = looked < now;
        if (has_moved && asked <= looked) break;
        const u64 time = has_moved ? now : looked + 1;
        if (load(mirror.claimed) == looked && atomicCAS(&mirror.claimed, looked, time) == looked) {
            look(mirror, host);
            __threadfence();
            store(mirror.looked, time);
            break;
        }
        if (!wait || !has_moved) break;
        __nanosleep(100);
    }
    if (wait) __threadfence();
    return load(mirror.word);
}

// Tells the host that the kernel was built for something else than it was given.
__device__ inline void report_mismatch(Host* host, unsigned item_size) {
    store(host->kernel_item_size, item_size);
    __threadfence_system();
    store(host->kernel_format, format);
}

}  // namespace detail

// The argument from `Submission::stop_token`. Take it by value.
class StopToken {
public:
    // Whether the work has been asked to stop. Any threads may ask, and they may get different
    // answers, so a block that uses barriers calls `block_should_stop`.
    __device__ bool should_stop() {
        if (format != detail::format) {
            detail::report_mismatch(state->host, 0);
            return true;
        }
        // A thread's first check waits for an answer that is at most 20 us old, so that work that
        // was stopped before it began does nothing.
        const unsigned threads = __activemask();
        const bool first = __any_sync(threads, !checked);
        // Now and then no age will do, in case the clock stopped while the copy was young.
        const detail::u64 age = ++checked % 65536 ? 20000 : 0;
        const bool asks = detail::rank_in(threads) == 0;
        return __any_sync(threads, asks && detail::read(state->mirror, state->host, age, first));
    }

    // The same, with one answer for the whole block. All its threads must call it: it is a barrier.
    __device__ bool block_should_stop() {
        return __syncthreads_or((threadIdx.x | threadIdx.y | threadIdx.z) == 0 && should_stop());
    }

private:
    struct State {
        detail::Host* host;
        detail::Mirror mirror;
    };

    State* state;
    unsigned format, checked;
};

// The argument from a `Sender<T>`. Take it by value.
template <typename T>
class Sender {
public:
    // Sends an item, from any thread. Returns false if the ring is full, or the receiver is
    // known to be gone. While there is room, only `receiver_is_gone` asks the host about that.
    __device__ bool try_send(T item) const {
        if (!is_compatible()) return false;
        // Threads of a warp that send together take their tickets together.
        const unsigned threads = __match_any_sync(__activemask(), (u64)state);
        const unsigned rank = detail::rank_in(threads), leader = __ffs(threads) - 1;
        unsigned granted = rank == 0 ? reserve(__popc(threads)) : 0;
        u64 ticket = granted ? atomicAdd(&state->tickets, granted) : 0;
        granted = __shfl_sync(threads, granted, leader);
        ticket = __shfl_sync(threads, ticket, leader) + rank;
        // The leader saw that the host has read these cells. This passes that order on.
        __syncwarp(threads);
        if (rank >= granted) return false;
        const u64 lap = ticket / capacity, index = ticket - lap * capacity;
        items[index] = item;
        __threadfence_system();
        detail::store(laps[index], (unsigned)lap + 1);
        return true;
    }

    // Whether nothing that is sent from now on will be received.
    __device__ bool receiver_is_gone() const {
        return !is_compatible() || detail::read(state->mirror, host, 20000, false) >= gone;
    }

private:
    typedef detail::u64 u64;

    // The host's word counts the items that were received, and has this bit once no more will be.
    static constexpr u64 gone = 1ull << 63;

    struct State {
        detail::Mirror mirror;
        u64 reserved, tickets;
    };

    __device__ bool is_compatible() const {
        const bool matches = format == detail::format && item_size == sizeof(T);
        if (!matches) detail::report_mismatch(host, sizeof(T));
        return matches;
    }

    // How many items there has been room for in all. It asks the host if that seems below `wanted`.
    __device__ u64 limit(u64 wanted) const {
        u64 received = detail::acquire(state->mirror.word);
        if (received + capacity < wanted) {
            detail::read(state->mirror, host, 4000, true);
            received = detail::acquire(state->mirror.word);
        }
        return received >= gone ? 0 : received + capacity;
    }

    // Returns how many of `count` items have room. A ticket cannot be given back, so room is
    // reserved first. Checking before that keeps threads that retry from crowding out the rest.
    __device__ unsigned reserve(unsigned count) const {
        u64 before = detail::load(state->reserved);
        if (limit(before + 1) <= before) return 0;
        before = atomicAdd(&state->reserved, count);
        const u64 end = limit(before + count);
        const unsigned granted = end <= before ? 0 : (unsigned)min(end - before, (u64)count);
        if (granted < count) atomicAdd(&state->reserved, (u64)granted - count);
        return granted;
    }

    detail::Host* host;
    unsigned format, item_size;
    State* state;
    T* items;
    unsigned* laps;
    u64 capacity;
};

}  // namespace cuda_await

#endif
