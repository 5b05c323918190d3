//! Awaits a small candle network from 16 tasks, and compares it with candle on the CPU.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use cuda_await::{Error, Gpu, Owned, Queue};
use tokio::task::JoinSet;

struct Network([Tensor; 3]);

impl Network {
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let [first, second, last] = &self.0;
        let hidden = input.to_device(first.device())?.matmul(first)?.relu()?;
        hidden.matmul(second)?.tanh()?.matmul(last)
    }
}

/// candle's calls may block, so they run on the queue's own thread.
async fn infer(queue: Queue, network: Arc<Network>, input: Tensor) -> anyhow::Result<Tensor> {
    let stream = network.0[0].device().as_cuda_device()?.cuda_stream();
    let output = queue.offload(move |s| {
        let output = s.keep(network).forward(&input);
        // candle's stream may be the per-thread one, so it is joined on the thread that launched.
        s.join(&stream)?;
        Ok(Owned::new(output.map_err(Error::other)?))
    });
    let output = output.await?;
    let copy = queue.offload(move |_| {
        output
            .to_device(&Device::Cpu)
            .map(Owned::new)
            .map_err(Error::other)
    });
    Ok(copy.await?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let random = |shape| Tensor::randn(0_f32, 0.1, shape, &Device::Cpu);
    let on_cpu = Network([random((64, 256))?, random((256, 256))?, random((256, 10))?]);

    let devices = [
        ("new_cuda", Device::new_cuda(0)?),
        ("new_cuda_with_stream", Device::new_cuda_with_stream(0)?),
    ];
    for (name, device) in devices {
        let [first, second, last] = on_cpu
            .0
            .each_ref()
            .map(|weights| weights.to_device(&device));
        let network = Arc::new(Network([first?, second?, last?]));
        let stream = device.as_cuda_device()?.cuda_stream();
        let gpu = Gpu::adopt(stream.context().clone()).await?;
        device.synchronize()?;

        let queue = gpu.queue().await?;
        let mut tasks = JoinSet::new();
        for _ in 0..16 {
            let input = random((8, 64))?;
            let expected = on_cpu.forward(&input)?;
            let output = infer(queue.clone(), Arc::clone(&network), input);
            tasks.spawn(async move {
                anyhow::Ok(
                    (output.await? - expected)?
                        .abs()?
                        .max_all()?
                        .to_scalar::<f32>()?,
                )
            });
        }
        let differences: anyhow::Result<Vec<_>> = tasks.join_all().await.into_iter().collect();
        let worst = differences?
            .into_iter()
            .max_by(f32::total_cmp)
            .unwrap_or(f32::NAN);
        println!("Device::{name}: 16 tasks differ from the CPU by at most {worst:e}");
        assert!(worst < 1e-5);
    }
    Ok(())
}
