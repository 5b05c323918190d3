//! What the simulator runs in place of the kernels and the libraries.

use cuda_await::sim::Simulator;

use crate::features::{self, BANDS, BATCH, NOISE};

pub fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator.kernel("noise", |call| {
        // Uniform noise from -1 to 1 has a variance of a third.
        let noise = || (2.0 * fastrand::f32() - 1.0) * 3_f32.sqrt() * NOISE;
        call.slice_mut::<f32>(0)?.fill_with(noise);
        Ok(())
    });
    simulator.kernel("add_noise", |launch| {
        let terms = launch.slice::<f32>(0)?.iter().zip(launch.slice::<f32>(1)?);
        for (noisy, (sample, noise)) in launch.slice_mut::<f32>(2)?.iter_mut().zip(terms) {
            *noisy = sample + noise;
        }
        Ok(())
    });
    simulator.kernel("fft", |call| {
        let signals = call.slice::<f32>(0)?;
        let spectra: Vec<_> = signals
            .chunks(signals.len() / BATCH)
            .flat_map(features::spectrum)
            .collect();
        call.slice_mut(1)?.copy_from_slice(&spectra);
        Ok(())
    });
    simulator.kernel("power", |launch| {
        for ([re, im], power) in launch
            .slice::<[f32; 2]>(0)?
            .iter()
            .zip(launch.slice_mut::<f32>(1)?)
        {
            *power = re * re + im * im;
        }
        Ok(())
    });
    simulator.kernel("bands", |call| {
        let (filters, powers) = (call.slice::<f32>(0)?, call.slice::<f32>(1)?);
        for (energies, powers) in call
            .slice_mut::<f32>(2)?
            .chunks_mut(BANDS)
            .zip(powers.chunks(powers.len() / BATCH))
        {
            energies.copy_from_slice(&features::bands(filters, powers));
        }
        Ok(())
    });
    simulator
}
