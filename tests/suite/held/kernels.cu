// Kernels that ask more of the driver than most. kernels.rs has their host twins.

// With the pointer, the 4 KiB of arguments that every driver takes.
struct Words {
    unsigned at[1022];
};

extern "C" __global__ void last_of_4k(unsigned *target, Words words) { *target = words.at[1021]; }

// An index that the compiler cannot know keeps the whole array on the stack.
template <unsigned WORDS> __device__ unsigned through_stack(unsigned value) {
    volatile unsigned local[WORDS];
    local[value % WORDS] = value;
    return local[value % WORDS];
}

extern "C" __global__ void stack_2k(unsigned *target, unsigned value) { *target = through_stack<512>(value); }

extern "C" __global__ void stack_6k(unsigned *target, unsigned value) { *target = through_stack<1536>(value); }
