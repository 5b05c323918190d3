//! Other code's streams, events and slices. Those that need cudarc are skipped on the simulator.

use std::sync::Arc;

use anyhow::Result;
use cuda_await::{Error, LaunchConfig, Owned};
use cudarc::driver::{self, CudaSlice, CudaStream, PushKernelArg};

use super::ordering::any_fence;
use crate::held::step::{Skipped, Step};
use crate::held::stock::{Device, Host, Known};
use crate::rig::Stream;

fn keep_until_released(step: &Step, value: impl Sized + 'static) {
    step.foreign_values.borrow_mut().push(Box::new(value));
}

fn cudarc_stream(step: &Step) -> Result<&Arc<CudaStream>, Skipped> {
    match &step.stream {
        Stream::Real(stream) => Ok(stream),
        Stream::Simulated(_) => Err(Skipped),
    }
}

/// A buffer whose address has escaped cannot be converted while work may be using it.
fn into_cudarc(step: &Step, buffer: Device) -> Result<CudaSlice<u32>> {
    match buffer.into_cudarc(cudarc_stream(step)?) {
        Ok(slice) => Ok(slice),
        Err(refused) => match cuda_await::Error::from(refused) {
            error if error.kind() == cuda_await::ErrorKind::Busy => Err(Skipped.into()),
            error => Err(error.into()),
        },
    }
}

pub async fn when_stream(step: Step) -> Result<()> {
    let value = step.value();
    step.expect(step.stream.when(&step.gpu, Owned::new(value)), value);
    Ok(())
}

/// Many waits for one event, which may be recorded again between them.
pub async fn when_event(step: Step) -> Result<()> {
    let event = step.stream.record();
    let again = step.one_in(2);
    for _ in 0..step.size(1400, 4.0) {
        step.expect(event.when(&step.gpu, ()), ());
        if again && step.one_in(16) {
            event.record_again(&step.stream);
        }
    }
    keep_until_released(&step, event);
    Ok(())
}

pub async fn when_own_event(step: Step) -> Result<()> {
    step.expect(step.stream.record().into_wait(&step.gpu), ());
    Ok(())
}

pub async fn order_before(step: Step) -> Result<()> {
    Ok(step.stream.wait_for(&any_fence(&step))?)
}

/// Each adoption has room of its own on the one stream, so it is used only once.
pub async fn adopt_stream(step: Step) -> Result<()> {
    let queue = step.stream.adopt(&step.gpu)?;
    let kernels = step.kernels.clone();
    let value = step.value();
    step.expect(queue.run(move |s| kernels.echo(s, value)), value);
    Ok(())
}

/// Turns a buffer into a slice, launches on that if there is room, and adopts it again.
pub async fn convert_slice(step: Step) -> Result<()> {
    cudarc_stream(&step)?;
    let Known { buffer, mut value } = step.take::<Device>()?;
    let mut slice = into_cudarc(&step, buffer)?;
    let len = step.len;
    let added = step.queue.try_submit(|s| {
        let config = LaunchConfig::for_elements(len);
        let args = (&mut slice, 1_u32, len as u32);
        // SAFETY: it changes `len` values.
        unsafe { s.launch(&step.kernels.add, config, args) }.map(|()| value += 1)
    });
    match step.gpu.adopt_slice(slice) {
        Ok(buffer) => step.put(buffer, value),
        Err(refused) => return Err(cuda_await::Error::from(refused).into()),
    }
    match added {
        Err(error) if error.kind() == cuda_await::ErrorKind::Full => {}
        added => step.expect(added?, ()),
    }
    Ok(())
}

pub async fn share_slice(step: Step) -> Result<()> {
    cudarc_stream(&step)?;
    let from = step.take::<Device>()?;
    let mut to = step.take::<Device>()?.buffer;
    let slice = Arc::new(into_cudarc(&step, from.buffer)?);
    keep_until_released(&step, Arc::clone(&slice));
    step.expect(step.submit(|s| s.copy(&slice, &mut to)).await?, ());
    step.put(to, from.value);
    Ok(())
}

pub async fn join(step: Step) -> Result<()> {
    step.expect(step.submit(|s| step.stream.join(s)).await?, ());
    Ok(())
}

/// No closure is admitted while the driver's lock is taken, so cudarc may be called inside one.
pub async fn lend_to_cudarc(step: Step) -> Result<()> {
    let add = step.foreign_add.as_ref().ok_or(Skipped)?;
    let Known { mut buffer, value } = step.take::<Device>()?;
    let len = step.len as u32;
    let added = step.submit(|s| {
        s.device_ref(&buffer)?;
        let mut guard = s.device_mut(&mut buffer)?;
        let amount = 1_u32;
        let mut launch = s.stream()?.launch_builder(add);
        launch.arg(&mut guard).arg(&amount).arg(&len);
        // SAFETY: it changes `len` values.
        unsafe { launch.launch(driver::LaunchConfig::for_num_elems(len)) }?;
        Ok(())
    });
    step.expect(added.await?, ());
    step.put(buffer, value + 1);
    Ok(())
}

pub async fn copy_host_buffer(step: Step) -> Result<()> {
    let stream = cudarc_stream(&step)?;
    let from = step.take::<Device>()?;
    let mut host = step.take::<Host>()?.buffer;
    let slice = into_cudarc(&step, from.buffer)?;
    stream.memcpy_dtoh(&slice, &mut host)?;
    step.put(host, from.value);
    keep_until_released(&step, slice);
    Ok(())
}

pub async fn call(step: Step) -> Result<()> {
    let mut buffer = step.take::<Device>()?.buffer;
    // SAFETY: the memset keeps to the buffer.
    let cleared = step.submit(|s| unsafe {
        s.call("clear", (&mut buffer,), |(mut guard,)| {
            s.stream()?.memset_zeros(&mut guard).map_err(Error::from)
        })
    });
    step.expect(cleared.await?, ());
    step.put(buffer, 0);
    Ok(())
}
