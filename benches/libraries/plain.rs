//! The example's pipeline on cudarc alone, for `spawn_blocking`.
//!
//! It is written as well as that allows: each client has its own stream, handles and buffers, which are made
//! beforehand, and cudarc's event tracking is off. As in the example, noise is drawn for many requests at once,
//! and the first kernel reads the signals from pinned memory.

use std::sync::Arc;

use anyhow::Result;
use cudarc::cublas::{CudaBlas, Gemm};
use cudarc::cufft::CudaFft;
use cudarc::cufft::sys::{cufftType::CUFFT_R2C, float2};
use cudarc::curand::CudaRng;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PinnedHostSlice, PushKernelArg,
};

use crate::features::{self, BANDS, BATCH, NOISE, NOISE_LEN, PTX};

pub struct Client {
    len: usize,
    stream: Arc<CudaStream>,
    add_noise: CudaFunction,
    power: CudaFunction,
    random: CudaRng,
    plan: CudaFft,
    blas: CudaBlas,
    filters: CudaSlice<f32>,
    signals: PinnedHostSlice<f32>,
    noise: CudaSlice<f32>,
    noise_used: usize,
    noisy: CudaSlice<f32>,
    spectra: CudaSlice<float2>,
    powers: CudaSlice<f32>,
    energies: CudaSlice<f32>,
}

// SAFETY: cuRAND's generator is tied to no thread, and one thread at a time has the client.
unsafe impl Send for Client {}

pub fn clients(count: usize, len: usize) -> Result<Vec<Client>> {
    let context = CudaContext::new(0)?;
    // SAFETY: each slice stays on its own stream.
    unsafe { context.disable_event_tracking() };
    let module = context.load_module(PTX.into())?;
    let frequencies = BATCH * features::frequencies(len);
    let client = |seed| {
        let stream = context.new_stream()?;
        Ok(Client {
            len,
            add_noise: module.load_function("add_noise")?,
            power: module.load_function("power")?,
            random: CudaRng::new(seed, stream.clone())?,
            plan: CudaFft::plan_1d(len as i32, CUFFT_R2C, BATCH as i32, stream.clone())?,
            blas: CudaBlas::new(stream.clone())?,
            filters: stream.clone_htod(&features::filters(len))?,
            // SAFETY: each request writes all of it first.
            signals: unsafe { context.alloc_pinned(BATCH * len) }?,
            noise: stream.alloc_zeros(NOISE_LEN)?,
            noise_used: NOISE_LEN,
            noisy: stream.alloc_zeros(BATCH * len)?,
            spectra: stream.alloc_zeros(frequencies)?,
            powers: stream.alloc_zeros(frequencies)?,
            energies: stream.alloc_zeros(BATCH * BANDS)?,
            stream,
        })
    };
    (0..count as u64).map(client).collect()
}

impl Client {
    /// Blocks.
    pub fn serve(&mut self, signals: &[f32]) -> Result<Vec<f32>> {
        let stream = &self.stream;
        let (samples, frequencies) = (self.signals.len(), self.powers.len());
        stream.context().bind_to_thread()?;
        let input = self.signals.as_mut_slice()?;
        input.copy_from_slice(signals);
        let input = input.as_ptr() as u64;
        if self.noise_used + samples > NOISE_LEN {
            self.random.fill_with_normal(&mut self.noise, 0.0, NOISE)?;
            self.noise_used = 0;
        }
        let noise = self.noise.slice(self.noise_used..self.noise_used + samples);
        self.noise_used += samples;
        // SAFETY: `clients` sized the plan and every slice for `len`. Each kernel is told its slices' length.
        unsafe {
            let mut launch = stream.launch_builder(&self.add_noise);
            launch
                .arg(&input)
                .arg(&noise)
                .arg(&mut self.noisy)
                .arg(&samples);
            launch.launch(LaunchConfig::for_num_elems(samples as u32))?;
            self.plan.exec_r2c(&self.noisy, &mut self.spectra)?;
            let mut launch = stream.launch_builder(&self.power);
            launch
                .arg(&self.spectra)
                .arg(&mut self.powers)
                .arg(&frequencies);
            launch.launch(LaunchConfig::for_num_elems(frequencies as u32))?;
            self.blas.gemm(
                features::product(self.len),
                &self.filters,
                &self.powers,
                &mut self.energies,
            )?;
        }
        // A copy to pageable memory returns only when it is done.
        Ok(stream.clone_dtoh(&self.energies)?)
    }
}
