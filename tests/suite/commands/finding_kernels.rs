//! Which kernels a module has. The simulator takes CUDA C to have those that it has twins of, and
//! those whose names are words of the source.

use cuda_await::ErrorKind::{Compile, InvalidInput};
use cuda_await::{Gpu, Result};

use crate::rig::*;

#[tokio::test]
async fn a_misspelt_name_is_refused() -> Result<()> {
    let source = r#"
        extern "C" __global__ void __launch_bounds__(256) scale_rows(float *) {}
        namespace math { __global__ void shift() {} }
        extern "C" __global__ void FROM_OPTION() {}"#;
    let rig = Rig::new().await;
    let options = ["-DFROM_OPTION=chosen"];
    let module = rig.gpu.compile_with(source, &options).await?;
    for name in ["scale_rows", "math::shift", "chosen"] {
        module.kernel(name)?;
    }
    for name in [
        "scale",
        "scale_row",
        "Scale_rows",
        "maths::shift",
        "math::",
        "",
    ] {
        assert_error(module.kernel(name), InvalidInput, "no kernel");
    }
    Ok(())
}

#[tokio::test]
async fn a_kernel_that_a_macro_names_is_found_once_it_has_a_twin() -> Result<()> {
    let source = r#"
        #define CLEAR(type) extern "C" __global__ void clear_##type(type *x) { *x = 0; }
        CLEAR(int)"#;
    let rig = Rig::simulated(Gpu::builder()).await;
    let module = rig.gpu.compile(source).await?;
    assert_error(module.kernel("clear_int"), InvalidInput, "no kernel");
    rig.twin("clear_int", |_| Ok(()));
    module.kernel("clear_int").map(drop)
}

#[tokio::test]
async fn a_misspelt_cpp_name_fails_the_compile() -> Result<()> {
    let source = r#"
        namespace math { template <class T, int N = (1 > 0)> __global__ void scale(T *) {} }
        __global__ void plain() {}"#;
    let rig = Rig::new().await;
    let names = ["math::scale<float, 64>", "&math::scale<int>", "plain"];
    let module = rig.gpu.compile_kernels(source, &names, &[]).await?;
    for name in names {
        module.kernel(name)?;
    }
    for (name, word) in [
        ("absent<int>", "absent"),
        ("maths::scale<int>", "maths"),
        ("plane", "plane"),
    ] {
        let refused = rig.gpu.compile_kernels(source, &[name], &[]).await;
        assert_error(refused, Compile, word);
    }
    Ok(())
}

#[tokio::test]
async fn what_only_a_header_declares_is_found_if_the_simulator_was_given_it() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.twin("scale<int>", |_| Ok(()));
    rig.twin("scale<float>", |_| Ok(()));
    rig.sim().variable("gain", &[3_u32]);
    let source = r#"#include "mine.h""#;
    let names = ["scale<int>", "&gain"];
    let module = rig.gpu.compile_kernels(source, &names, &[]).await?;
    module.kernel("scale<int>")?;
    module.variable::<u32>("gain").await?;
    // As on a GPU, an instance of a template must have been asked for.
    assert_error(module.kernel("scale<float>"), InvalidInput, "no kernel");
    Ok(())
}

#[tokio::test]
async fn a_cpp_entry_of_ptx_is_found_unless_its_name_is_shared() -> Result<()> {
    let mut ptx = String::from(".version 7.0\n.target sm_75\n.address_size 64\n");
    for symbol in [
        "_Z3runv",
        "_ZN4math3runEv",
        "_Z4runsi",
        "_Z4runsf",
        "_Z5scaleIiEvv",
    ] {
        ptx += &format!(".visible .entry {symbol}() {{ ret; }}\n");
    }
    let rig = Rig::new().await;
    rig.twin("absent", |_| Ok(()));
    let module = rig.gpu.load(ptx).await?;
    module.kernel("run")?;
    module.kernel("math::run")?;
    for name in ["runs", "scale", "ru", "math", "ret", "absent", ""] {
        assert_error(module.kernel(name), InvalidInput, "extern \"C\"");
    }
    Ok(())
}
