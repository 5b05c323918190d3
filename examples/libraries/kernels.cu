// The two steps of the pipeline that no library does.

extern "C" __global__ void add_noise(const float *signals, const float *noise, float *noisy, size_t len) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < len) noisy[i] = signals[i] + noise[i];
}

extern "C" __global__ void power(const float2 *spectra, float *powers, size_t len) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < len) powers[i] = spectra[i].x * spectra[i].x + spectra[i].y * spectra[i].y;
}
