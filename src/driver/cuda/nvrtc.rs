//! Compiles CUDA C with NVRTC.
//!
//! A compile may take several attempts. When one fails, [`standard::remedies`] reads the log for
//! errors that a built-in header or an option would mend, and the source is compiled again with
//! those. It ends when an attempt succeeds, or the log suggests nothing new.

use std::ffi::{CStr, CString, c_char};
use std::ptr;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use super::exit::{self, Call};
use super::stack::with_deep_stack;
use super::{headers, standard};
use crate::driver::{Compiled, Program};
use crate::{Error, ErrorKind, Result};

const HEADER: &str = include_str!("../../../include/cuda_await.cuh");

/// The advice for code that uses dynamic parallelism, which NVRTC alone cannot link.
pub(super) const NO_DEVICE_RUNTIME: &str = "a kernel launches a kernel, and the device runtime is \
    not linked; launch both from the host, or link with `nvcc -rdc=true -dlink -cubin -lcudadevrt` \
    and use `Gpu::load`";

/// Compiles a program for a device of this compute `capability`, such as 90. `driver` is the CUDA
/// version that the driver supports, such as 12040.
pub(super) fn compile(program: &Program, capability: u32, driver: i32) -> Result<Compiled> {
    if !exit::during(Call::Finite, super::library::has_nvrtc) {
        return Err(Error::new(
            ErrorKind::Unavailable,
            format!(
                "NVRTC was not found (libnvrtc); install the CUDA toolkit or PyPI's {} and put it \
                 on the library path, or compile ahead of time and use `Gpu::load`",
                nvrtc_package(driver)
            ),
        ));
    }
    // Loading the library and compiling each register exit handlers, so they are separate calls.
    let known = exit::during(Call::Finite, architectures)?;
    let mut options = program.options.clone();
    // These ask for code that only a linker takes. The source is one whole program, which is
    // optimized as a whole without them.
    let is_for_linker = |option: &str| {
        ["-dlto", "-dlink-time-opt", "-gen-opt-lto"]
            .contains(&option.trim().replace("--", "-").as_str())
    };
    options.retain(|option| !is_for_linker(option));
    let names_target =
        |option: &String| option.starts_with("-arch") || option.starts_with("--gpu-arch");
    if !options.iter().any(names_target) {
        options.push(format!(
            "--gpu-architecture={}",
            target(&known, capability)?
        ));
    }
    options.extend(headers::folders().map(|folder| format!("--include-path={}", folder.display())));
    exit::during(Call::Finite, || {
        with_deep_stack(|| run(program, options, driver))
    })?
}

/// Chooses the architecture to compile for, among those that NVRTC knows.
///
/// A cubin loads on any driver of NVRTC's major version, while PTX needs a driver as new as NVRTC.
/// So PTX is only for a device that NVRTC does not know.
fn target(known: &[u32], capability: u32) -> Result<String> {
    match known.iter().filter(|&&known| known <= capability).max() {
        // From 9.0 on, the suffix adds the instructions that only this very architecture has.
        Some(&best) if best == capability && best >= 90 => Ok(format!("sm_{best}a")),
        Some(&best) if best == capability => Ok(format!("sm_{best}")),
        Some(best) => Ok(format!("compute_{best}")),
        None => Err(Error::new(
            ErrorKind::Unavailable,
            format!("this NVRTC no longer compiles for sm_{capability}; install an older one"),
        )),
    }
}

/// What to give pip for the NVRTC that matches a driver.
fn nvrtc_package(driver: i32) -> String {
    let suffix = package_suffix(driver);
    format!("nvidia-cuda-nvrtc{suffix}=={}.*", dotted(driver))
}

fn package_suffix(version: i32) -> &'static str {
    if version < 13_000 { "-cu12" } else { "" }
}

fn dotted(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Explains why the driver may refuse NVRTC's output, if NVRTC is too new for it. `is_ptx` says
/// whether the output is PTX or a cubin.
fn mismatch(nvrtc: i32, driver: i32, is_ptx: bool) -> Option<String> {
    let is_newer = nvrtc / 1000 > driver / 1000 || is_ptx && nvrtc > driver;
    is_newer.then(|| {
        format!(
            "NVRTC {} is newer than the driver, which supports CUDA {}. Update the driver, or put \
             an older NVRTC first on the library path, such as PyPI's {}.",
            dotted(nvrtc),
            dotted(driver),
            nvrtc_package(driver)
        )
    })
}

/// The error for a compile that failed with this `log`.
fn refusal(log: &str, nvrtc: i32) -> Error {
    let mut message = format!("CUDA C did not compile:\n{log}");
    if log.contains("open source file") {
        let suffix = package_suffix(nvrtc);
        let crt = if nvrtc < 13_000 { "nvcc" } else { "crt" };
        message += &format!(
            "\nIf that is one of CUDA's headers, install the CUDA toolkit and set CUDA_HOME, or \
             install PyPI's nvidia-cuda-runtime{suffix}, nvidia-cuda-{crt}{suffix} and \
             nvidia-cuda-cccl{suffix} beside NVRTC. For any other, pass its folder with -I."
        );
    }
    if log.contains("Unresolved extern function") && log.contains("GetParameterBuffer") {
        message += &format!("\n{NO_DEVICE_RUNTIME}");
    }
    Error::new(ErrorKind::Compile, message)
}

fn check(code: nvrtcResult) -> Result<()> {
    match code {
        nvrtcResult::NVRTC_SUCCESS => Ok(()),
        code => Err(Error::new(
            ErrorKind::Compile,
            format!("NVRTC failed: {code:?}"),
        )),
    }
}

/// Returns the compute capabilities that this NVRTC compiles for.
fn architectures() -> Result<Vec<u32>> {
    let mut count = 0;
    // SAFETY: the library is present, and the list has room for `count` numbers.
    unsafe {
        check(sys::nvrtcGetNumSupportedArchs(&mut count))?;
        let mut known = vec![0_u32; count as usize];
        check(sys::nvrtcGetSupportedArchs(known.as_mut_ptr().cast())).map(|()| known)
    }
}

/// Returns NVRTC's version in the driver's form, such as 12040 for 12.4.
fn version() -> Result<i32> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the library is present.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) })?;
    Ok(major * 1000 + minor * 10)
}

/// An NVRTC program, which is destroyed on drop.
struct Handle(nvrtcProgram);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

impl Handle {
    /// Creates a program. `names` and `texts` are the headers that it can include, and must be
    /// equally long. `wanted` has the C++ names to instantiate.
    fn new(source: &CStr, names: &CStrings, texts: &CStrings, wanted: &CStrings) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: every string ends with a NUL, and the count is that of both lists.
        unsafe {
            check(sys::nvrtcCreateProgram(
                &mut raw,
                source.as_ptr(),
                c"source.cu".as_ptr(),
                names.pointers.len() as i32,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            ))?;
            let handle = Self(raw);
            for &expression in &wanted.pointers {
                check(sys::nvrtcAddNameExpression(raw, expression))?;
            }
            Ok(handle)
        }
    }

    fn compile(&self, options: &CStrings) -> Result<()> {
        let count = options.pointers.len() as i32;
        // SAFETY: the program is live, and the count is the list's.
        check(unsafe { sys::nvrtcCompileProgram(self.0, count, options.pointers.as_ptr()) })
    }

    fn symbol(&self, expression: &CStr) -> Result<String> {
        let mut symbol = ptr::null();
        // SAFETY: the program is live, and a symbol lives as long as it does.
        unsafe {
            check(sys::nvrtcGetLoweredName(
                self.0,
                expression.as_ptr(),
                &mut symbol,
            ))?;
            Ok(CStr::from_ptr(symbol).to_string_lossy().into())
        }
    }

    /// One of the outputs, from the pair of functions for its size and its bytes.
    fn output(
        &self,
        size_of: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live, and the output has room for `size` bytes.
        unsafe {
            check(size_of(self.0, &mut size))?;
            let mut bytes = vec![0_u8; size];
            if size > 0 {
                check(get(self.0, bytes.as_mut_ptr().cast()))?;
            }
            Ok(bytes)
        }
    }
}

/// Reads one of a program's outputs. cudarc's functions are `extern "C"` or not, depending on how
/// it links, so each is wrapped in a closure to get one pointer type.
macro_rules! output {
    ($handle:expr, $size:ident, $get:ident) => {
        $handle.output(
            // SAFETY: `output` passes its live program.
            |program, size| unsafe { sys::$size(program, size) },
            // SAFETY: `output` passes room for the answer too.
            |program, bytes| unsafe { sys::$get(program, bytes) },
        )
    };
}

/// Compiles, again and again while there are remedies to try, and returns a cubin or else PTX.
fn run(program: &Program, mut options: Vec<String>, driver: i32) -> Result<Compiled> {
    let nvrtc = version()?;
    let mut headers = standard::headers(&options);
    headers.push(("cuda_await.cuh", HEADER.into()));
    let (names, texts): (Vec<_>, Vec<_>) = headers.into_iter().unzip();
    let names = CStrings::new(names)?;
    let texts = CStrings::new(texts)?;
    let expressions = CStrings::new(program.kernels.iter().map(|name| address_of(name)))?;
    let handle = loop {
        let handle = Handle::new(&program.source, &names, &texts, &expressions)?;
        let compiled = handle.compile(&CStrings::new(options.iter().map(String::as_str))?);
        let log = output!(handle, nvrtcGetProgramLogSize, nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches(['\0', '\n']);
        if log.is_empty() {
            break compiled.map(|()| handle)?;
        }
        if compiled.is_ok() {
            tracing::warn!(target: "cuda_await", "CUDA C compiled with warnings:\n{log}");
            break handle;
        }
        let tried = options.len();
        for option in standard::remedies(log) {
            if !options.contains(&option) {
                // In front, as the user's own pre-included headers may be what needs it.
                options.insert(0, option);
            }
        }
        if options.len() == tried {
            return Err(refusal(log, nvrtc));
        }
    };
    let ptx = output!(handle, nvrtcGetPTXSize, nvrtcGetPTX)?;
    let is_launch = |line: &str| line.starts_with(".extern .func") && line.contains("LaunchDevice");
    if String::from_utf8_lossy(&ptx).lines().any(is_launch) {
        return Err(Error::new(ErrorKind::Compile, NO_DEVICE_RUNTIME));
    }
    let cubin = output!(handle, nvrtcGetCUBINSize, nvrtcGetCUBIN)?;
    if cubin.is_empty() && !ptx.iter().any(u8::is_ascii_graphic) {
        let message = format!(
            "NVRTC makes no code that can be loaded with the options {:?}",
            program.options
        );
        return Err(Error::new(ErrorKind::Compile, message));
    }
    let symbols = expressions.owned.iter().map(|name| handle.symbol(name));
    Ok(Compiled {
        symbols: symbols.collect::<Result<_>>()?,
        mismatch: mismatch(nvrtc, driver, cubin.is_empty()),
        image: if cubin.is_empty() { ptx } else { cubin },
    })
}

/// Turns a name into the address expression that NVRTC wants. A kernel's bare name would do, but a
/// variable's would not.
fn address_of(name: &str) -> String {
    let is_bare = !name.starts_with('&') && !name.contains('(');
    format!("{}{name}", if is_bare { "&" } else { "" })
}

/// A list of strings, as C takes it.
struct CStrings {
    owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new(all: impl IntoIterator<Item: Into<Vec<u8>>>) -> Result<Self> {
        let owned: Result<Vec<_>, _> = all.into_iter().map(CString::new).collect();
        let owned = owned.map_err(Error::other)?;
        let pointers = owned.iter().map(|text| text.as_ptr()).collect();
        Ok(Self { owned, pointers })
    }
}

#[cfg(test)]
mod tests;
