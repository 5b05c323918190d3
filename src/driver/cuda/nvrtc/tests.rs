//! These need no device, so they can try any architecture and any driver.

use super::*;

fn compile_with(source: &str, options: &[&str], names: &[&str]) -> Result<Compiled> {
    let program = Program {
        source: CString::new(source).unwrap(),
        options: options.iter().map(|&it| it.into()).collect(),
        kernels: names.iter().map(|&it| it.into()).collect(),
    };
    compile(&program, 90, 13_000)
}

fn kernel(front: &str, body: &str) -> String {
    format!("{front}\nextern \"C\" __global__ void k(float *x) {{ {body}; }}")
}

fn assert_compiles(front: &str, body: &str) {
    if let Err(error) = compile_with(&kernel(front, body), &[], &[]) {
        panic!("{front}\n{body}\n{error}");
    }
}

fn error_of(source: &str, options: &[&str]) -> String {
    let error = compile_with(source, options, &[]).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Compile);
    error.to_string()
}

/// Some headers, and code that needs any one of them.
const C_USES: [(&str, &str); 13] = [
    (
        "stdint.h inttypes.h",
        "*x = uint32_t(INT64_C(1)) + SIZE_MAX",
    ),
    ("cstdint", "static_assert(sizeof(std::int64_t) == 8, \"\")"),
    ("sys/types.h", "*x = uint(1) + int8_t(1)"),
    (
        "stddef.h cstddef",
        "static_assert(offsetof(int2, y) == std::size_t(4), \"\")",
    ),
    (
        "limits.h climits",
        "static_assert(INT_MAX + 1U + INT_MAX == UINT_MAX, \"\")",
    ),
    (
        "float.h cfloat",
        "static_assert(1 + FLT_EPSILON > 1 && FLT_MAX < DBL_MAX, \"\")",
    ),
    ("math.h", "*x = -INFINITY + NAN + M_PI"),
    (
        "cmath",
        "*x = std::sqrt(*x) + pow(*x, 2.0) + log2(8) + std::isnan(*x) + std::abs(*x)",
    ),
    ("stdio.h cstdio", "std::printf(\"\")"),
    ("stdlib.h cstdlib", "std::free(std::malloc(1))"),
    ("string.h cstring", "std::memcpy(x, x + 1, 4)"),
    (
        "assert.h cassert cuda.h cuda_runtime.h",
        "assert(x); cudaGridDependencySynchronize()",
    ),
    ("algorithm", "*x = std::max(*x, 1.0f)"),
];

/// The same, for those that come from libcu++.
const CPP_USES: [(&str, &str); 4] = [
    (
        "type_traits",
        "static_assert(std::is_same<std::remove_cv_t<const int>, int>::value, \"\")",
    ),
    ("limits", "*x = std::numeric_limits<float>::lowest()"),
    (
        "utility",
        "std::swap(x[0], x[1]); *x = std::make_pair(std::move(*x), 1).first",
    ),
    (
        "array tuple functional",
        "*x = std::integral_constant<int, 1>()",
    ),
];

fn assert_compile_with_and_without(uses: &[(&str, &str)]) {
    for (headers, body) in uses {
        assert_compiles("", body);
        for header in headers.split(' ') {
            assert_compiles(&format!("#include <{header}>"), body);
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_c_library_is_there_with_and_without_includes() {
    assert_compile_with_and_without(&C_USES);
    assert_compiles(
        "__device__ float low = -INFINITY;",
        "constexpr float nan = NAN; *x = nan",
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn the_cpp_library_is_there_with_and_without_includes() {
    assert_compile_with_and_without(&CPP_USES);
}

#[test]
#[ignore = "needs NVRTC"]
fn replacing_libcudacxxs_macros_gives_no_warning() {
    let headers = C_USES.iter().flat_map(|it| it.0.split(' '));
    let headers = headers.filter(|name| !name.starts_with("cuda"));
    let includes: String = headers.map(|name| format!("#include <{name}>\n")).collect();
    let source = kernel(&format!("#pragma nv_diag_error 47\n{includes}"), "");
    compile_with(&source, &[], &[]).unwrap();
}

#[test]
#[ignore = "needs NVRTC"]
fn standard_headers_mix_with_cudas_in_either_order() {
    let uses = || C_USES.iter().chain(&CPP_USES);
    let include = |name| format!("#include <{name}>\n");
    let standard: String = uses().flat_map(|it| it.0.split(' ')).map(include).collect();
    let cudas = [
        "cuda_fp16.h",
        "cuda_bf16.h",
        "cooperative_groups.h",
        "cuda/std/cmath",
    ];
    let cudas = cudas.map(include).concat();
    let body: String = uses().map(|it| format!("{{ {}; }}", it.1)).collect();
    assert_compiles(&format!("{standard}{cudas}"), &body);
    assert_compiles(&format!("{cudas}{standard}"), &body);
    assert_compiles(
        "#include <cmath>\n#include <algorithm>\n#include <type_traits>\nusing namespace std;",
        "*x = sqrt(*x) + min(1, 2) + max(*x, 1.0f) + abs(*x) + isnan(*x) + size_t(1)",
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn functions_for_the_host_do_no_harm() {
    assert_compiles("inline int blocks(int n) { return (n + 255) / 256; }", "");
    assert_compiles(
        "__global__ void f() {} void launch() { f<<<1, 1>>>(); }",
        "",
    );
    assert_compiles("#include <cuda.h>", "*x = sizeof(CUtensorMap)");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_sources_own_definitions_and_headers_come_first() {
    let own = "typedef unsigned long uint32_t, uint64_t;\n#define M_PI 3";
    assert_compiles(own, "static_assert(M_PI == 3, \"\")");
    assert_compiles(own, "*x = INFINITY + int32_t(INT_MAX) + uint64_t(1)");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("stdint.h"), "#define MINE 1").unwrap();
    let option = format!("-I{}", folder.path().display());
    compile_with(&kernel("#include <stdint.h>", "*x = MINE"), &[&option], &[]).unwrap();
}

#[test]
#[ignore = "needs NVRTC"]
fn an_error_has_the_users_line_and_nothing_that_a_header_mends() {
    let error = error_of(&kernel("\n", "*x = INFINITY;\n*x = absent"), &[]);
    assert!(
        error.contains("source.cu(4): error: identifier \"absent\""),
        "{error}"
    );
    assert!(!error.contains("INFINITY"), "{error}");
}

#[test]
#[ignore = "needs NVRTC"]
fn the_instructions_of_this_very_device_compile() {
    assert_compiles("", "asm volatile(\"wgmma.fence.sync.aligned;\")");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_variable_is_named_with_or_without_its_address() {
    let source = "namespace filter { __device__ float gain; }";
    for name in ["filter::gain", "&filter::gain"] {
        let compiled = compile_with(source, &[], &[name]).unwrap();
        assert_eq!(compiled.symbols, ["_ZN6filter4gainE"]);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_launch_from_a_kernel_is_told_of_the_device_runtime() {
    let source = kernel("__global__ void child() {}", "child<<<1, 1>>>()");
    for options in [&[][..], &["-rdc=true"]] {
        let error = error_of(&source, options);
        assert!(error.contains("device runtime is not linked"), "{error}");
    }
}

#[test]
fn an_unknown_device_gets_ptx_for_the_best_known_architecture() {
    let target = |capability| target(&[75, 80, 90], capability).ok();
    assert_eq!(target(80).unwrap(), "sm_80");
    assert_eq!(target(90).unwrap(), "sm_90a");
    assert_eq!(target(86).unwrap(), "compute_80");
    assert_eq!(target(120).unwrap(), "compute_90");
    assert_eq!(target(70), None);
}

#[test]
fn an_nvrtc_that_is_too_new_for_the_driver_is_named() {
    let cause = mismatch(13_000, 12_040, false).unwrap();
    assert!(cause.contains("NVRTC 13.0 is newer than the driver"));
    assert!(cause.contains("nvidia-cuda-nvrtc-cu12==12.4.*"));
    assert!(mismatch(12_080, 12_040, true).is_some());
    assert!(mismatch(12_080, 12_040, false).is_none());
    assert!(mismatch(12_080, 13_000, true).is_none());
}

#[test]
fn the_advice_on_headers_names_the_packages_of_nvrtcs_version() {
    let advice = |nvrtc| refusal("cannot open source file", nvrtc).to_string();
    assert!(advice(12_080).contains("nvidia-cuda-runtime-cu12, nvidia-cuda-nvcc-cu12 and"));
    assert!(advice(13_000).contains("nvidia-cuda-runtime, nvidia-cuda-crt and"));
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs NVRTC and CUDA's headers"]
fn the_standard_integers_are_those_of_nvcc() {
    let longs = "int_fast16_t int_fast32_t int_fast64_t int64_t int_least64_t intptr_t intmax_t";
    for front in [
        "#include <cstdint>",
        "#include <cuda/std/atomic>\n#include <cstdint>",
        "#include <cstdint>\n#include <cuda/std/atomic>",
    ] {
        let same = |name| {
            format!(
                "static_assert(std::is_same<{name}, long>::value, \"\"); \
                 static_assert(std::is_same<std::u{name}, unsigned long>::value, \"\"); \
                 static_assert(std::is_same<cuda::std::{name}, long>::value, \"\");"
            )
        };
        let body: String = longs.split(' ').map(same).collect();
        assert_compiles(&format!("{front}\n#include <type_traits>"), &body);
    }
    assert_compiles(
        "struct Shared { int_fast32_t a; };",
        "static_assert(sizeof(Shared) == 8, \"\")",
    );
}

#[test]
#[ignore = "needs NVRTC and CUDA's headers"]
fn a_source_that_needs_long_long_integers_still_gets_them() {
    let fast = "static_assert(sizeof(int_fast32_t) == sizeof(long), \"\")";
    assert_compiles(
        "#include <stdint.h>\ntypedef unsigned long long uint64_t;",
        fast,
    );
    assert_compiles("#include <stdint.h>\n#include <cuda_pipeline.h>", fast);
    assert_compiles("#include <stdint.h>", "atomicAdd((uint64_t*)x, 1)");
    assert_compiles(
        "#include <stdint.h>",
        "uint64_t n = 1; unsigned long long *p = &n; *x = *p",
    );
    assert_compiles(
        "#include <stdint.h>",
        "*x = max(int64_t(*x), 0LL) + min(uint64_t(*x), 5ULL)",
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn link_time_options_give_a_cubin_and_others_with_no_code_are_named() {
    for option in ["-dlto", "--dlink-time-opt"] {
        let compiled = compile_with(&kernel("", ""), &[option], &[]).unwrap();
        assert!(compiled.image.starts_with(b"\x7fELF"));
    }
    assert!(error_of(&kernel("", ""), &["--optix-ir"]).contains("--optix-ir"));
}

#[test]
#[ignore = "needs NVRTC and CUDA's headers"]
fn a_cubin_shows_which_variables_kernels_may_write() {
    let front = "#include <cuda/std/array>\n__device__ int count; __constant__ float scale; \
                 __device__ const int table[2] = {1, 2};";
    let source = kernel(front, "*x = scale * sinf(table[count++]); printf(\"done\")");
    let image = crate::driver::Image::check(compile_with(&source, &[], &[]).unwrap().image);
    let found = crate::driver::DeclaredVariables::of(&image.unwrap());
    assert_eq!(found.mutable, ["count"]);
    assert_eq!(found.constant, ["scale"]);
}
