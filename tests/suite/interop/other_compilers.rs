//! Kernels that Triton and nvcc compile while the test runs.
//!
//! | Variable | Names |
//! |---|---|
//! | `CUDA_AWAIT_TEST_PYTHON` | a Python that has Triton, by default `python3` |
//! | `CUDA_AWAIT_TEST_NVCC` | nvcc, by default `nvcc` |

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use cuda_await::{DeviceBuffer, DynArgs, LaunchConfig};

use crate::rig::*;

/// Each block does 256 elements, and the last is not full.
const LEN: usize = 1000;
const BLOCKS: u32 = 4;

/// Runs the program that `variable` names in `folder`, and returns what it printed.
fn run(variable: &str, default: &str, args: &[&str], folder: &Path) -> Result<String> {
    let program = env::var_os(variable).unwrap_or(default.into());
    let output = Command::new(&program)
        .args(args)
        .current_dir(folder)
        .output();
    let output = output.with_context(|| format!("running {program:?}; set {variable}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program:?} failed:\n{log}");
    Ok(String::from_utf8(output.stdout)?)
}

fn capability(rig: &Rig) -> Result<String> {
    let (major, minor) = rig.gpu.context()?.compute_capability()?;
    Ok(format!("{major}{minor}"))
}

/// Checks the image's `axpy(a, x, y, count)`, which takes `nulls` more pointers that it never uses.
async fn assert_axpy(rig: &Rig, image: &Path, config: LaunchConfig, nulls: usize) -> Result<()> {
    let axpy = rig.gpu.load(fs::read(image)?).await?.kernel("axpy")?;
    let numbers: Vec<_> = (0..LEN).map(|i| i as f32).collect();
    let x = rig.queue.upload(&numbers).await?;
    let mut y = rig.queue.upload(&[0.5_f32; LEN + 1]).await?;
    let launched = rig.queue.run(|s| {
        let mut args = DynArgs::new();
        args.push(3.0_f32).push(&x).push(&mut y).push(LEN as i32);
        args.extend(vec![None::<&DeviceBuffer<u8>>; nulls]);
        // SAFETY: it keeps to the first `LEN` elements of each.
        unsafe { s.launch(&axpy, config, args) }
    });
    launched.await?;
    let expected = numbers.iter().map(|x| 3.0 * x + 0.5).chain([0.5]);
    assert_eq!(rig.queue.download(&y).await?, Vec::from_iter(expected));
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU and Triton"]
async fn a_cubin_from_triton() -> Result<()> {
    let rig = Rig::real().await;
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    fs::write(
        folder.join("kernel.py"),
        include_str!("../rig/triton_kernel.py"),
    )?;
    let args = ["kernel.py", &capability(&rig)?];
    let printed = run("CUDA_AWAIT_TEST_PYTHON", "python3", &args, folder)?;
    let (threads, shared) = printed
        .trim()
        .split_once(' ')
        .context("no block was printed")?;
    let config =
        LaunchConfig::new(BLOCKS, threads.parse::<u32>()?).with_shared_memory(shared.parse()?);

    // Triton appends pointers to scratch memory, and their number depends on its version.
    let ptx = fs::read_to_string(folder.join("axpy.ptx"))?;
    let params = ptx
        .lines()
        .filter(|line| line.trim_start().starts_with(".param"));
    assert_axpy(&rig, &folder.join("axpy.cubin"), config, params.count() - 4).await
}

#[tokio::test]
#[ignore = "needs a GPU and nvcc"]
async fn a_fatbin_from_nvcc() -> Result<()> {
    let source = r#"
        extern "C" __global__ void axpy(float a, const float *x, float *y, int count) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < count) y[i] += a * x[i];
        }"#;
    let rig = Rig::real().await;
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    fs::write(folder.join("axpy.cu"), source)?;
    let target = format!("-arch=sm_{}", capability(&rig)?);
    let args = ["-fatbin", &target, "-o", "axpy.fatbin", "axpy.cu"];
    run("CUDA_AWAIT_TEST_NVCC", "nvcc", &args, folder)?;
    assert_axpy(
        &rig,
        &folder.join("axpy.fatbin"),
        LaunchConfig::new(BLOCKS, 256),
        0,
    )
    .await
}
