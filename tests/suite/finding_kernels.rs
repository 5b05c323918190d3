//! The simulator finds the kernels in CUDA C that NVRTC does, and no others.

use cuda_await::ErrorKind::Compile;
use cuda_await::{Gpu, Result};

use crate::rig::*;

/// Each name that starts with `yes` must be found, and none that starts with `no`.
async fn assert_finds(rig: &Rig, source: &str, options: &[&str], names: &str) -> Result<()> {
    let module = rig.gpu.compile_with(source, options).await?;
    for name in names.split(' ') {
        assert_eq!(
            module.kernel(name).is_ok(),
            name.starts_with("yes"),
            "{name}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn macros_make_kernels() -> Result<()> {
    let source = r#"
        #define KERNEL extern "C" __global__ void
        #define OF(name, type) \
            KERNEL name##_##type(type *x) { *x = 1; }
        #define EXPANDED(name, type) OF(name, type)
        #define EACH(make, ...) make(__VA_ARGS__, int) make(__VA_ARGS__, float)
        #define JOIN(a, b, c) a ## b ## c
        #define LINKED(language) extern #language
        #define ELEMENT short
        #define yes_itself yes_itself
        #define no_renamed yes_renamed
        KERNEL yes_plain() {}
        EACH(OF, yes)
        EXPANDED(yes,
                 ELEMENT)
        OF(yes, ELEMENT)
        KERNEL JOIN(, yes, 2)() {}
        LINKED(C) __global__ void yes_itself() {}
        KERNEL no_renamed() {}
        #undef no_renamed
        #define NEVER_USED KERNEL no_unused() {}
        KERNEL FROM_OPTION() {}
        KERNEL SUFFIXED(yes)() {}"#;
    let options = [
        "-DFROM_OPTION=yes_option",
        "--define-macro=SUFFIXED(x)=x##_suffix",
    ];
    let names = "yes_plain yes_int yes_float yes_short yes_ELEMENT yes2 yes_itself yes_renamed \
                 yes_option yes_suffix no_renamed no_unused";
    assert_finds(&Rig::new().await, source, &options, names).await
}

#[tokio::test]
async fn conditions_choose_kernels() -> Result<()> {
    let source = r#"
        #include <cuda_fp16.h>
        #define K(name) extern "C" __global__ void name() {}
        #if 0
            K(no_zero) { it's never read
            #if 1
                K(no_nested)
            #else
                K(no_nested_else)
            #endif
            #define HIDDEN
            #error unreachable
        #elif TILE * 2 + 1 == 0x41 && defined(FLAG) && !defined HIDDEN
            K(yes_elif)
        #else
            K(no_else)
        #endif
        #ifdef ABSENT
            K(no_ifdef)
        #endif
        #ifndef REMOVED
            K(yes_ifndef)
        #endif
        #if ABSENT || (1 << 4) - 8 - 8 || (FLAG ? 0 : 1)
            K(no_arithmetic)
        #endif
        #if __CUDA_ARCH__ >= 700 && defined(__CUDACC_RTC__) && __cplusplus >= 201103L
            K(yes_recent)
        #else
            K(no_ancient)
        #endif
        #ifdef __CUDA_FP16_TYPES_EXIST__
            K(yes_header)
        #endif"#;
    let options = ["-DTILE=32", "-D", "FLAG", "-DREMOVED", "-UREMOVED"];
    let names = "yes_elif yes_ifndef yes_recent yes_header no_zero no_nested no_nested_else \
                 no_else no_ifdef no_arithmetic no_ancient";
    assert_finds(&Rig::new().await, source, &options, names).await
}

#[tokio::test]
async fn only_definitions_of_kernels_are_found() -> Result<()> {
    let source = r#"
        // extern "C" __global__ void no_line() {}
        /* extern "C" __global__ void no_block() {} */
        __device__ const char *text = "\" } extern \"C\" __global__ void no_string() {}";
        __device__ const char *raw = R"x(" )"
            extern "C" __global__ void no_raw() {})x";
        __device__ int brace = '{' + 1'000, quote = '"';
        extern "C" __global__ void __launch_bounds__(256, (1 + 1)) yes_bounds(int (*x)[2]) {}
        extern "C" __launch_bounds__(32) __global__ void yes_first() {}
        __global__ void yes_mangled() {}
        extern "C" {
            struct Pair { int a, b; };
            __global__ void yes_block(Pair pair) { if (pair.a) {} }
            namespace inner { __global__ void yes_namespace() {} }
            namespace { __global__ void no_anonymous() {} }
            static __global__ void yes_static() {}
            extern "C++" { __global__ void yes_cpp() {} }
            __device__ void no_device() {}
        }
        __global__ void yes_after() {}
        extern "C" __global__ void no_body();
        extern "C" __global__ void yes_declared();
        __global__ void yes_declared() {}"#;
    let names = "yes_bounds yes_first yes_block yes_namespace yes_declared no_line no_block \
                 no_string no_raw yes_mangled no_anonymous yes_static yes_cpp no_device \
                 yes_after no_body";
    assert_finds(&Rig::new().await, source, &[], names).await
}

#[tokio::test]
async fn a_cpp_name_must_be_that_of_a_kernel() -> Result<()> {
    let source = r#"
        namespace math { template <class T, int N = (1 > 0)> __global__ void scale(T *) {} }
        __global__ void plain() {}
        __device__ void helper() {}
        // template <class T> __global__ void absent(T *) {}"#;
    let rig = Rig::new().await;
    let gpu = &rig.gpu;
    let names = ["math::scale<float, 64>", "&math::scale<int>", "plain"];
    let module = gpu.compile_kernels(source, &names, &[]).await?;
    names
        .iter()
        .try_for_each(|name| module.kernel(name).map(drop))?;
    for name in [
        "absent<int>",
        "scale<int>",
        "math::scale",
        "plain<int>",
        "helper",
    ] {
        let function = name.split('<').next().unwrap();
        assert_error(
            gpu.compile_kernels(source, &[name], &[]).await,
            Compile,
            function,
        );
    }
    Ok(())
}

#[tokio::test]
async fn bad_directives_are_refused() {
    let rig = Rig::new().await;
    for (source, words) in [
        ("#if 1\n", "#endif"),
        ("#endif", "#if"),
        (
            "#ifndef TILE\n#error choose a tile\n#endif",
            "choose a tile",
        ),
        ("#define F(x) x\nF(", "macro"),
    ] {
        assert_error(rig.gpu.compile(source).await, Compile, words);
    }
}

#[tokio::test]
async fn the_simulator_trusts_a_header_that_it_cannot_read() -> Result<()> {
    let source = r#"
        #include "mine.h"
        #if !HAS_TILES
            #error the header must define it
        #else
            EXPORT __global__ void BOUNDS(256) yes_exported() {}
        #endif
        #if 0 && HAS_TILES
            extern "C" __global__ void no_never() {}
        #endif
        __global__ void yes_mangled() {}"#;
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.gpu
        .compile_kernels(source, &["in_header<int>"], &[])
        .await?;
    assert_finds(&rig, source, &[], "yes_exported no_never yes_mangled").await
}

#[tokio::test]
async fn the_simulator_compiles_for_its_own_capability_unless_told_otherwise() -> Result<()> {
    let source = "#if __CUDA_ARCH__ != 860\n#error wrong device\n#endif";
    let rig = Rig::simulated(Gpu::builder()).await;
    assert_error(rig.gpu.compile(source).await, Compile, "wrong device");
    rig.gpu.compile_with(source, &["-arch=sm_86"]).await?;
    rig.sim().set_compute_capability(8, 6);
    rig.gpu.compile(source).await.map(drop)
}

#[tokio::test]
async fn the_simulator_refuses_macros_that_nest_without_bound() {
    let source = format!("#define F(x) x\n{}{}", "F(".repeat(1000), ")".repeat(1000));
    let rig = Rig::simulated(Gpu::builder()).await;
    assert_error(rig.gpu.compile(source).await, Compile, "expand too far");
}
