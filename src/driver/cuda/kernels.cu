// The crate's own kernels, for what the driver's calls do badly.

typedef unsigned char byte;
typedef unsigned long long size;

__device__ size thread() { return blockIdx.x * (size)blockDim.x + threadIdx.x; }
__device__ size threads() { return gridDim.x * (size)blockDim.x; }

// Copies in words of type W, to which `to` and `from` are equally aligned. Each thread has four
// loads under way at once, as one across the bus takes a microsecond.
template <typename W>
__device__ void copy_words(byte* to, const byte* from, size bytes, size first, size step) {
    size head = min(bytes, -(size)to % sizeof(W));
    size words = (bytes - head) / sizeof(W), i = first;
    W* target = (W*)(to + head);
    const W* source = (const W*)(from + head);
#pragma unroll 1
    for (; i + 3 * step < words; i += 4 * step) {
        W a = source[i], b = source[i + step], c = source[i + 2 * step], d = source[i + 3 * step];
        target[i] = a, target[i + step] = b, target[i + 2 * step] = c, target[i + 3 * step] = d;
    }
#pragma unroll 1
    for (; i < words; i += step) target[i] = source[i];
    size tail = head + words * sizeof(W) + first;
    if (first < head) to[first] = from[first];
    if (tail < bytes) to[tail] = from[tail];
}

// Called by `step` threads, of which there are at least 16, each with its own `first`.
__device__ void copy_bytes(byte* to, const byte* from, size bytes, size first, size step) {
    size misaligned = (size)to ^ (size)from;
    if (misaligned % 16 == 0) copy_words<uint4>(to, from, bytes, first, step);
    else if (misaligned % 4 == 0) copy_words<unsigned>(to, from, bytes, first, step);
    else copy_words<byte>(to, from, bytes, first, step);
}

extern "C" __global__ void copy(byte* to, const byte* from, size bytes) {
    copy_bytes(to, from, bytes, thread(), threads());
}

struct Span { size to, from, bytes; };

// Each warp copies one span at a time.
extern "C" __global__ void copy_spans(byte* to, const byte* from, const Span* spans, size count) {
    for (size i = thread() / 32; i < count; i += threads() / 32) {
        Span span = spans[i];
        copy_bytes(to + span.to, from + span.from, span.bytes, threadIdx.x % 32, 32);
    }
}

template <typename W>
__device__ void copy_row_words(byte* to, size to_pitch, const byte* from, size from_pitch, size width, size rows) {
    size words = width / sizeof(W);
#pragma unroll 1
    for (size i = thread(); i < words * rows; i += threads())
        ((W*)(to + i / words * to_pitch))[i % words] = ((const W*)(from + i / words * from_pitch))[i % words];
}

extern "C" __global__ void copy_rows(byte* to, size to_pitch, const byte* from, size from_pitch, size width, size rows) {
    size all = (size)to | to_pitch | (size)from | from_pitch | width;
    if (all % 16 == 0) copy_row_words<uint4>(to, to_pitch, from, from_pitch, width, rows);
    else if (all % 4 == 0) copy_row_words<unsigned>(to, to_pitch, from, from_pitch, width, rows);
    else copy_row_words<byte>(to, to_pitch, from, from_pitch, width, rows);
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

// Like `fill`, for an element of one byte. It has far fewer bytes of arguments, and starts sooner.
extern "C" __global__ void fill_bytes(byte* to, size bytes, unsigned value) {
    size head = min(bytes, -(size)to % 16);
    size words = (bytes - head) / 16;
    size tail = head + words * 16 + thread();
    if (thread() < head) to[thread()] = value;
    if (tail < bytes) to[tail] = value;
    unsigned four = value * 0x01010101;
#pragma unroll 1
    for (size i = thread(); i < words; i += threads())
        ((uint4*)(to + head))[i] = make_uint4(four, four, four, four);
}

struct Pattern { byte bytes[1024]; };

extern "C" __global__ void fill(byte* to, size bytes, size width, const Pattern pattern) {
    repeat_with(to, bytes, width, [&](size i) { return pattern.bytes[i]; });
}

// Like `fill`, with the element that lies just before `to`.
extern "C" __global__ void repeat(byte* to, size bytes, size width) {
    repeat_with(to, bytes, width, [&](size i) { return (to - width)[i]; });
}


// What a chain's node holds while it has no command.
extern "C" __global__ void nothing() {}
