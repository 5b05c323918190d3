//! What the pipeline computes, and the same on the CPU.
//!
//! A request is a batch of signals of one length. Each gets a little noise, so that no band of a silent
//! signal is empty. The answer is the energy of each signal in a few bands of frequency.

use std::f64::consts::TAU;

use cudarc::cublas::GemmConfig;
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;

pub const PTX: &str = include_str!("kernels.ptx");

/// The signals in a request.
pub const BATCH: usize = 16;
pub const BANDS: usize = 8;
/// The standard deviation of the noise.
pub const NOISE: f32 = 1e-3;
/// How many values of noise are drawn at once. It is enough for four of the largest requests.
pub const NOISE_LEN: usize = 1 << 20;

/// How many frequencies a real signal of `len` samples has.
pub fn frequencies(len: usize) -> usize {
    len / 2 + 1
}

/// The matrix that averages each band's frequencies, with its columns one after another, as cuBLAS has them.
pub fn filters(len: usize) -> Vec<f32> {
    let frequencies = frequencies(len);
    let mut filters = vec![0.0; BANDS * frequencies];
    for (frequency, column) in filters.chunks_mut(BANDS).enumerate() {
        column[frequency * BANDS / frequencies] = BANDS as f32 / (frequencies * len) as f32;
    }
    filters
}

/// The product of the filters and a batch's powers.
pub fn product(len: usize) -> GemmConfig<f32> {
    let (m, n, k) = (BANDS as i32, BATCH as i32, frequencies(len) as i32);
    GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m,
        n,
        k,
        alpha: 1.0,
        lda: m,
        ldb: k,
        beta: 0.0,
        ldc: m,
    }
}

/// The real and the imaginary part of each frequency, by the definition of the transform.
pub fn spectrum(signal: &[f32]) -> Vec<[f32; 2]> {
    let len = signal.len();
    let turns: Vec<_> = (0..len)
        .map(|step| (-TAU * step as f64 / len as f64).sin_cos())
        .collect();
    let at = |frequency: usize| {
        let mut sum = [0.0; 2];
        for (time, &sample) in signal.iter().enumerate() {
            let (sin, cos) = turns[frequency * time % len];
            sum = [
                sum[0] + f64::from(sample) * cos,
                sum[1] + f64::from(sample) * sin,
            ];
        }
        sum.map(|part| part as f32)
    };
    (0..frequencies(len)).map(at).collect()
}

/// The energy in each band, for one signal's `powers`.
pub fn bands(filters: &[f32], powers: &[f32]) -> [f32; BANDS] {
    let columns = || filters.chunks(BANDS).zip(powers);
    std::array::from_fn(|band| columns().map(|(column, power)| column[band] * power).sum())
}

/// A request, and what its answer would be with no noise.
pub struct Sample {
    pub signals: Vec<f32>,
    expected: Vec<f32>,
}

impl Sample {
    /// The first signal is silent, and the rest are random.
    pub fn new(len: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(len as u64);
        let mut signals = vec![0.0; BATCH * len];
        signals[len..].fill_with(|| random.f32() - 0.5);
        let filters = filters(len);
        let answer = |signal: &[f32]| {
            let powers: Vec<_> = spectrum(signal)
                .iter()
                .map(|[re, im]| re * re + im * im)
                .collect();
            bands(&filters, &powers)
        };
        let expected = signals.chunks(len).flat_map(answer).collect();
        Self { signals, expected }
    }

    /// The silent signal must have the noise's energy. In the others the noise is a few parts in a thousand.
    pub fn check(&self, energies: &[f32]) -> anyhow::Result<()> {
        anyhow::ensure!(
            energies.len() == self.expected.len(),
            "there are {} energies",
            energies.len()
        );
        let noise = energies[..BANDS].iter().sum::<f32>() / BANDS as f32 / NOISE.powi(2);
        anyhow::ensure!(
            (0.3..3.0).contains(&noise),
            "silence has {noise} times the noise's energy"
        );
        for (found, expected) in energies.iter().zip(&self.expected).skip(BANDS) {
            anyhow::ensure!(
                (found / expected - 1.0).abs() < 0.03,
                "an energy is {found}, not {expected}"
            );
        }
        Ok(())
    }
}
