//! Compiles CUDA C with NVRTC.

use std::ffi::{CStr, CString, c_char};
use std::ptr;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use super::exit::{self, Call};
use super::stack::with_deep_stack;
use super::{headers, standard};
use crate::driver::{Compiled, Program};
use crate::{Error, ErrorKind, Result};

const HEADER: &str = include_str!("../../../include/cuda_await.cuh");

pub(super) const NO_DEVICE_RUNTIME: &str = "a kernel launches a kernel, and the device runtime is \
    not linked; launch both from the host, or link with `nvcc -rdc=true -dlink -cubin -lcudadevrt` \
    and use `Gpu::load`";

/// `capability` is the device's, such as 90, and `driver` the driver's version, such as 12040.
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
    let names_target = |it: &String| it.starts_with("-arch") || it.starts_with("--gpu-arch");
    if !options.iter().any(names_target) {
        options.push(format!(
            "--gpu-architecture={}",
            target(&known, capability)?
        ));
    }
    options.extend(headers::folders().map(|it| format!("--include-path={}", it.display())));
    exit::during(Call::Finite, || {
        with_deep_stack(|| run(program, options, driver))
    })?
}

/// A cubin loads on any driver of NVRTC's major version, while PTX needs one as new as NVRTC. So
/// PTX is only for a device that NVRTC does not know.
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

/// Why the driver may refuse what NVRTC made, which `is_ptx` or a cubin.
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

fn architectures() -> Result<Vec<u32>> {
    let mut count = 0;
    // SAFETY: the library is present, and the list has room for `count` numbers.
    unsafe {
        check(sys::nvrtcGetNumSupportedArchs(&mut count))?;
        let mut known = vec![0_u32; count as usize];
        check(sys::nvrtcGetSupportedArchs(known.as_mut_ptr().cast())).map(|()| known)
    }
}

/// In the form of the driver's.
fn version() -> Result<i32> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the library is present.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) })?;
    Ok(major * 1000 + minor * 10)
}

struct Handle(nvrtcProgram);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

impl Handle {
    /// There is a text for each of the `names` of headers.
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

/// The functions are `extern "C"` or not, depending on how cudarc links, so each gets a closure.
macro_rules! output {
    ($handle:expr, $size:ident, $get:ident) => {
        $handle.output(
            // SAFETY: `output` passes its live program.
            |it, size| unsafe { sys::$size(it, size) },
            // SAFETY: `output` passes room for the answer too.
            |it, bytes| unsafe { sys::$get(it, bytes) },
        )
    };
}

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

/// NVRTC wants an address. A kernel's bare name is one, but a variable's is not.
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
