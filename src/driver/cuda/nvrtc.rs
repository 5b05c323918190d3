//! Compiles CUDA C with NVRTC.

use std::ffi::{CStr, CString, c_char};
use std::ptr;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use super::exit::{self, Call};
use super::headers;
use crate::driver::{Compiled, Program};
use crate::{Error, ErrorKind, Result};

const HEADER: &str = concat!(include_str!("../../../include/cuda_await.cuh"), "\0");

/// `capability` is the device's, such as 90.
pub(super) fn compile(program: &Program, capability: u32) -> Result<Compiled> {
    if !exit::during(Call::Finite, super::library::has_nvrtc) {
        return Err(Error::new(
            ErrorKind::Unavailable,
            "NVRTC was not found (libnvrtc); put it on the library path, \
             or compile ahead of time and use `Gpu::load`",
        ));
    }
    // Loading the library and compiling each register exit handlers, so they are separate calls.
    let known = exit::during(Call::Finite, architectures)?;
    let mut options = program.options.clone();
    let names_target = |it: &String| it.starts_with("-arch") || it.starts_with("--gpu-arch");
    if !options.iter().any(names_target) {
        options.push(format!(
            "--gpu-architecture={}",
            target(&known, capability)?
        ));
    }
    options.extend(headers::folders().map(|it| format!("--include-path={}", it.display())));
    exit::during(Call::Finite, || run(program, &options))
}

/// A cubin loads on any driver of NVRTC's major version, while PTX needs one as new as NVRTC. So
/// PTX is only for a device that NVRTC does not know.
fn target(known: &[u32], capability: u32) -> Result<String> {
    match known.iter().filter(|&&known| known <= capability).max() {
        Some(&best) if best == capability => Ok(format!("sm_{best}")),
        Some(best) => Ok(format!("compute_{best}")),
        None => Err(Error::new(
            ErrorKind::Unavailable,
            format!("this NVRTC no longer compiles for sm_{capability}; install an older one"),
        )),
    }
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

struct Handle(nvrtcProgram);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

impl Handle {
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

fn run(program: &Program, options: &[String]) -> Result<Compiled> {
    let c_strings = |all: &[String]| {
        let all = all.iter().map(|text| CString::new(text.as_str()));
        all.collect::<Result<Vec<_>, _>>().map_err(Error::other)
    };
    let (options, names) = (c_strings(options)?, c_strings(&program.kernels)?);
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let (mut raw, source) = (ptr::null_mut(), program.source.as_ptr());
    // SAFETY: every string ends with a NUL and outlives the program, and each count is its list's.
    let (handle, compiled) = unsafe {
        check(sys::nvrtcCreateProgram(
            &mut raw,
            source,
            c"source.cu".as_ptr(),
            1,
            &HEADER.as_ptr().cast(),
            &c"cuda_await.cuh".as_ptr(),
        ))?;
        let handle = Handle(raw);
        for name in &names {
            check(sys::nvrtcAddNameExpression(raw, name.as_ptr()))?;
        }
        (
            handle,
            check(sys::nvrtcCompileProgram(
                raw,
                options.len() as i32,
                options.as_ptr(),
            )),
        )
    };
    if let Err(error) = compiled {
        let log = output!(handle, nvrtcGetProgramLogSize, nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log);
        return Err(match log.trim_end_matches(['\0', '\n']) {
            "" => error,
            log => {
                let message = format!("CUDA C did not compile:\n{log}{}", headers::advice(log));
                Error::new(ErrorKind::Compile, message)
            }
        });
    }
    let symbol = |name: &CString| {
        let mut symbol = ptr::null();
        // SAFETY: the name was added, and its symbol lives as long as the program.
        unsafe {
            check(sys::nvrtcGetLoweredName(raw, name.as_ptr(), &mut symbol))?;
            Ok(CStr::from_ptr(symbol).to_string_lossy().into())
        }
    };
    let image = match output!(handle, nvrtcGetCUBINSize, nvrtcGetCUBIN)? {
        none if none.is_empty() => output!(handle, nvrtcGetPTXSize, nvrtcGetPTX)?,
        cubin => cubin,
    };
    let symbols = names.iter().map(symbol).collect::<Result<_>>()?;
    Ok(Compiled { image, symbols })
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_unknown_device_gets_ptx_for_the_best_known_architecture() {
        let target = |capability| super::target(&[75, 80, 90], capability).ok();
        assert_eq!(target(90).unwrap(), "sm_90");
        assert_eq!(target(86).unwrap(), "compute_80");
        assert_eq!(target(120).unwrap(), "compute_90");
        assert_eq!(target(70), None);
    }
}
