//! Lists that are built at run time, null pointers, half floats and aligned structs.

use cuda_await::ErrorKind::InvalidInput;
use cuda_await::{ByValue, DeviceBuffer, DynArgs, LaunchConfig, Result, Submission};
use futures::future::try_join_all;
use half::{bf16, f16};

use crate::rig::kernels::one;
use crate::rig::*;

#[tokio::test]
async fn a_list_that_is_built_at_run_time_is_passed_in_order_and_tracked() -> Result<()> {
    const INPUTS: u32 = 40;
    let params: String = (0..INPUTS)
        .map(|i| format!("const unsigned *x{i}, "))
        .collect();
    let terms: String = (0..INPUTS).map(|i| format!(" + {i} * *x{i}")).collect();
    let source = format!(
        r#"extern "C" __global__ void fused({params}unsigned base, unsigned *out) {{
            *out = base{terms};
        }}"#
    );
    let rig = Rig::new().await;
    rig.twin("fused", |launch| {
        let term = |i| Ok(i * launch.slice::<u32>(i as usize)?[0]);
        let sum = (0..INPUTS).map(term).sum::<Result<u32>>()?;
        launch.slice_mut::<u32>(41)?[0] = launch.value::<u32>(40)? + sum;
        Ok(())
    });
    let fused = rig.gpu.compile(source).await?.kernel("fused")?;
    let other = rig.another_queue().await;
    let mut inputs = try_join_all((0..INPUTS).map(|_| rig.queue.alloc_zeroed::<u32>(1))).await?;

    let hold = rig.hold(&other).await;
    drop(other.try_submit(|s| (0..).zip(&mut inputs).try_for_each(|(i, x)| s.fill(x, i)))?);
    let out = rig.queue.try_submit(|s| {
        let mut out = s.slot::<u32>()?;
        let mut args = DynArgs::new();
        args.extend(&inputs);
        args.push(5_u32).push(&mut out);
        // SAFETY: it reads one element of each input, and writes one.
        unsafe { s.launch(&fused, one(), args) }.map(|()| out)
    })?;
    rig.settle().await;
    drop(hold);
    assert_eq!(out.await?, 5 + (0..INPUTS).map(|i| i * i).sum::<u32>());
    Ok(())
}

#[tokio::test]
async fn a_list_of_the_wrong_length_is_refused() -> Result<()> {
    let rig = Rig::new().await;
    for (len, words) in [
        (0, "takes 2 arguments, and was given 0"),
        (3, "takes 2 arguments, and was given 3"),
        (1024, "takes 2 arguments, and was given 1024"),
        (1025, "at most 1024 arguments"),
    ] {
        let launched = rig.queue.run(|s| {
            let mut args = DynArgs::new();
            args.extend(0..len as u64);
            // SAFETY: it is refused.
            unsafe { s.launch(&rig.kernels.store, one(), args) }
        });
        assert_error(launched.await, InvalidInput, words);
    }
    rig.assert_usable().await
}

#[tokio::test]
async fn none_is_a_null_pointer() -> Result<()> {
    let source = r#"
        extern "C" __global__ void biased(const unsigned *bias, unsigned *out, unsigned *copy) {
            *out = 10 + (bias ? *bias : 0);
            if (copy) *copy = *out;
        }"#;
    let rig = Rig::new().await;
    rig.twin("biased", |launch| {
        let value = 10 + launch.slice::<u32>(0)?.first().unwrap_or(&0);
        launch.slice_mut::<u32>(1)?[0] = value;
        launch.slice_mut::<u32>(2)?.fill(value);
        Ok(())
    });
    let biased = rig.gpu.compile(source).await?.kernel("biased")?;
    let bias = rig.queue.upload(&[5]).await?;
    let mut copy = rig.queue.upload(&[0]).await?;
    let run = async |bias: Option<&DeviceBuffer<u32>>, copy: Option<&mut DeviceBuffer<u32>>| {
        let out = rig.queue.run(|s| {
            let mut out = s.slot::<u32>()?;
            // SAFETY: it uses one element of each pointer that is not null.
            unsafe { s.launch(&biased, one(), (bias, &mut out, copy)) }.map(|()| out)
        });
        out.await
    };
    assert_eq!(run(None, Some(&mut copy)).await?, 10);
    assert_eq!(run(Some(&bias), None).await?, 15);
    assert_eq!(rig.queue.download(&copy).await?, [10]);
    Ok(())
}

#[tokio::test]
async fn half_floats_are_arguments_and_elements() -> Result<()> {
    let source = r#"
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        extern "C" __global__ void affine(__half *x, __half scale, __nv_bfloat16 shift) {
            float scaled = __half2float(x[threadIdx.x] * scale);
            x[threadIdx.x] = __float2half(scaled + __bfloat162float(shift));
        }"#;
    let rig = Rig::new().await;
    rig.twin("affine", |launch| {
        let scale = launch.value::<f16>(1)?;
        let shift = launch.value::<bf16>(2)?;
        for x in launch.slice_mut::<f16>(0)? {
            *x = f16::from_f32((*x * scale).to_f32() + shift.to_f32());
        }
        Ok(())
    });
    let affine = rig.gpu.compile(source).await?.kernel("affine")?;
    let mut x = rig.queue.upload(&[1.0, -2.5].map(f16::from_f32)).await?;
    let args = (&mut x, f16::from_f32(1.5), bf16::from_f32(96.0));
    // SAFETY: there is one thread for each element.
    let launch = |s: &Submission| unsafe { s.launch(&affine, LaunchConfig::new(1, 2), args) };
    rig.queue.run(launch).await?;
    assert_eq!(
        rig.queue.download(&x).await?,
        [97.5, 92.25].map(f16::from_f32)
    );
    Ok(())
}

/// The size and alignment of a `CUtensorMap`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Map([u64; 16]);

#[tokio::test]
async fn a_struct_that_is_aligned_to_64_bytes_arrives_whole() -> Result<()> {
    let source = r#"
        struct alignas(64) Map { unsigned long long words[16]; };
        extern "C" __global__ void unpack(
            unsigned char before, const __grid_constant__ Map map, unsigned after,
            unsigned long long *out
        ) {
            out[threadIdx.x] = map.words[threadIdx.x] + before + after;
        }"#;
    let rig = Rig::new().await;
    rig.twin("unpack", |launch| {
        let added = u64::from(launch.value::<u8>(0)?) + u64::from(launch.value::<u32>(2)?);
        let words = launch.value::<Map>(1)?.0.map(|word| word + added);
        launch.slice_mut::<u64>(3)?.copy_from_slice(&words);
        Ok(())
    });
    let unpack = rig.gpu.compile(source).await?.kernel("unpack")?;
    let map = Map(std::array::from_fn(|index| (index as u64) << 40));
    let mut out = rig.queue.alloc_zeroed::<u64>(16).await?;
    let args = (1_u8, ByValue(map), 20_u32, &mut out);
    // SAFETY: there is one thread for each word.
    let launch = |s: &Submission| unsafe { s.launch(&unpack, LaunchConfig::new(1, 16), args) };
    rig.queue.run(launch).await?;
    assert_eq!(rig.queue.download(&out).await?, map.0.map(|word| word + 21));
    Ok(())
}
