// The crate's own kernels, for what the driver's calls do badly.

typedef unsigned char byte;
typedef unsigned long long size;

__device__ size thread() { return blockIdx.x * (size)blockDim.x + threadIdx.x; }
__device__ size threads() { return gridDim.x * (size)blockDim.x; }

// Copies in words of type W, to which `to` and `from` are equally aligned.
template <typename W>
__device__ void copy_words(byte* to, const byte* from, size bytes, size first, size step) {
    size head = min(bytes, -(size)to % sizeof(W));
    size words = (bytes - head) / sizeof(W);
    for (size i = first; i < head; i += step) to[i] = from[i];
    for (size i = first; i < words; i += step) ((W*)(to + head))[i] = ((const W*)(from + head))[i];
    for (size i = head + words * sizeof(W) + first; i < bytes; i += step) to[i] = from[i];
}

extern "C" __global__ void copy(byte* to, const byte* from, size bytes) {
    size misaligned = (size)to ^ (size)from;
    if (misaligned % 16 == 0) copy_words<uint4>(to, from, bytes, thread(), threads());
    else if (misaligned % 4 == 0) copy_words<unsigned>(to, from, bytes, thread(), threads());
    else copy_words<byte>(to, from, bytes, thread(), threads());
}

// Sets byte i of `to` to `element(i % width)`, in aligned stores of 16 bytes. Each thread steps by a
// multiple of the width, so it builds its 16 bytes only once.
template <typename Element>
__device__ void repeat_with(byte* to, size bytes, size width, Element element) {
    size head = min(bytes, -(size)to % 16);
    size words = (bytes - head) / 16;
    size tail = head + words * 16 + thread();
    if (thread() < head) to[thread()] = element(thread() % width);
    if (tail < bytes) to[tail] = element(tail % width);
    size step = max(threads() / width, (size)1) * width;
    for (size first = thread(); first < min(step, words); first += threads()) {
        unsigned value[4] = {};
        size at = (head + first * 16) % width;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            value[i / 4] |= element(at) << i % 4 * 8;
            at = at + 1 == width ? 0 : at + 1;
        }
#pragma unroll 1
        for (size i = first; i < words; i += step)
            ((uint4*)(to + head))[i] = make_uint4(value[0], value[1], value[2], value[3]);
    }
}

struct Pattern { byte bytes[1024]; };

extern "C" __global__ void fill(byte* to, size bytes, size width, const Pattern pattern) {
    repeat_with(to, bytes, width, [&](size i) { return pattern.bytes[i]; });
}

// Like `fill`, with the element that lies just before `to`.
extern "C" __global__ void repeat(byte* to, size bytes, size width) {
    repeat_with(to, bytes, width, [&](size i) { return (to - width)[i]; });
}
