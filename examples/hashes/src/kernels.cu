// Searches for nonces whose SHA-256 has a given prefix. main.rs has the host twin.

#include <cuda_await.cuh>

typedef unsigned long long u64;

__constant__ unsigned ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

__device__ unsigned rotate(unsigned x, int bits) { return x >> bits | x << (32 - bits); }

// The first 64 bits of the SHA-256 of the nonce, written as 16 hexadecimal digits.
__device__ u64 hash(u64 nonce) {
    // One block: the text, a 1 bit, and the length in bits.
    unsigned w[64] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const unsigned digit = nonce >> (60 - 4 * i) & 15;
        w[i / 4] = w[i / 4] << 8 | (digit < 10 ? '0' + digit : 'a' + digit - 10);
    }
    w[4] = 0x80000000;
    w[15] = 128;

    unsigned a = 0x6a09e667, b = 0xbb67ae85, c = 0x3c6ef372, d = 0xa54ff53a;
    unsigned e = 0x510e527f, f = 0x9b05688c, g = 0x1f83d9ab, h = 0x5be0cd19;
#pragma unroll
    for (int i = 0; i < 64; i++) {
        if (i >= 16) {
            const unsigned x = w[i - 15], y = w[i - 2];
            w[i] = w[i - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[i - 7] +
                   (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
        }
        const unsigned t1 = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                            ((e & f) ^ (~e & g)) + ROUND_CONSTANTS[i] + w[i];
        const unsigned t2 =
            (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
        h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
    }
    return (u64)(a + 0x6a09e667) << 32 | (b + 0xbb67ae85);
}

__device__ u64 now() {
    u64 nanos;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanos));
    return nanos;
}

// Runs until it is stopped. It gives up after `seconds`, in case the host has hung.
extern "C" __global__ void search(u64 prefix, u64 mask, unsigned seconds,
                                  cuda_await::Sender<u64> found, cuda_await::StopToken token) {
    const u64 end = now() + seconds * 1000000000ull;
    u64 nonce = blockIdx.x * blockDim.x + threadIdx.x;
    while (!token.should_stop() && now() < end) {
#pragma unroll 1
        for (int i = 0; i < 4; i++, nonce += gridDim.x * blockDim.x) {
            // A full ring already holds more than the host wants, so a refusal does not matter.
            if ((hash(nonce) & mask) == prefix) found.try_send(nonce);
        }
    }
}
