//! The driver trait, call for call.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use smallvec::SmallVec;

use super::{Cuda, call, check, exit, nvrtc};
use crate::driver::{
    Address, CaptureMode, Context, Driver, Event, Fill, Function, FunctionInfo, Graph,
    LaunchConfig, Module, Params, SharedStream, Stream, query_outcome,
};
use crate::{Error, Result};

pub(super) fn swap_capture_mode(mut mode: CaptureMode) -> CaptureMode {
    // SAFETY: the mode is a 32-bit enum, and ours hold only the driver's values. The call fails
    // only when the driver is gone, and then the mode no longer matters.
    unsafe { sys::cuThreadExchangeStreamCaptureMode((&raw mut mode.0).cast()) };
    mode
}

impl Cuda {
    /// Loads each kernel now, as its first launch would otherwise wait for the device, and lets it
    /// use all shared memory. Drivers before CUDA 12.4 cannot list a module's kernels.
    unsafe fn warm(&self, module: sys::CUmodule) -> Result<()> {
        let optional = &self.optional;
        let (Some(count), Some(enumerate)) = (optional.count, optional.enumerate) else {
            return Ok(());
        };
        let mut length = 0;
        // SAFETY: the module is live, and the list has room for `length` handles.
        unsafe {
            check("cuModuleGetFunctionCount", count(&mut length, module))?;
            let mut functions = vec![ptr::null_mut(); length as usize];
            if length > 0 {
                let code = enumerate(functions.as_mut_ptr(), length, module);
                check("cuModuleEnumerateFunctions", code)?;
            }
            functions
                .into_iter()
                .try_for_each(|function| self.prepare(function))
        }
    }

    /// Finishes loading a live function, which its first launch would otherwise do. Blocks.
    pub(crate) unsafe fn load_function(&self, function: Function) -> Result<()> {
        // SAFETY: the function is live.
        let code = self
            .optional
            .load
            .map(|load| unsafe { load(function.0 as _) });
        check("cuFuncLoad", code.unwrap_or(0))
    }

    unsafe fn prepare(&self, function: sys::CUfunction) -> Result<()> {
        let limit = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        // SAFETY: the function and the device are live.
        unsafe {
            self.load_function(Function(function as usize))?;
            let all = result::device::get_attribute(self.context.cu_device(), limit)?;
            let fixed = attribute(function, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            let dynamic = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(function, dynamic, all - fixed as i32))
        }
    }
}

unsafe fn attribute(function: sys::CUfunction, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the function is live.
    unsafe { call!(cuFuncGetAttribute(&mut value, attribute, function)) }?;
    Ok(value as u32)
}

impl Driver for Cuda {
    fn name(&self) -> &str {
        &self.name
    }

    fn context(&self) -> Context {
        Context(self.context.cu_ctx() as usize)
    }

    fn family(&self) -> usize {
        0
    }

    fn swap_context(&self, context: Context) -> Result<Context> {
        let mut current = ptr::null_mut();
        // SAFETY: the context is ours, none, or the one that was current on this thread.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            if current as usize != context.0 {
                call!(cuCtxSetCurrent(context.0 as _))?;
            }
        }
        Ok(Context(current as usize))
    }

    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        swap_capture_mode(mode)
    }

    fn background(&self, calls: &mut dyn FnMut()) {
        exit::unless_exiting(calls);
    }

    fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }

    fn create_stream(&self, high_priority: bool) -> Result<SharedStream> {
        let mut raw = ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // The driver clamps this to the device's range, in which lower is more urgent.
        let priority = if high_priority { -100 } else { 0 };
        // SAFETY: `reap_streams` destroys the stream only once the view has no other holder.
        let view = unsafe {
            call!(cuStreamCreateWithPriority(&mut raw, flags, priority))?;
            self.context.wrap_borrowed_stream(raw)
        };
        Ok(SharedStream {
            raw: Stream(raw as usize),
            cudarc: Some(view),
        })
    }

    unsafe fn destroy_stream(&self, stream: SharedStream) -> Result<()> {
        self.reap_streams(stream.cudarc)
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the trait's contract.
        unsafe { call!(cuStreamIsCapturing(stream.0 as _, &mut status)) }?;
        Ok(status != none)
    }

    fn create_event(&self, timed: bool) -> Result<Event> {
        let mut raw = ptr::null_mut();
        let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it only writes the new handle.
        unsafe { call!(cuEventCreate(&mut raw, if timed { 0 } else { untimed })) }?;
        Ok(Event(raw as usize))
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuEventDestroy_v2(event.0 as _)) }
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuEventRecord(event.0 as _, stream.0 as _)) }
    }

    unsafe fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, 0)) }
    }

    unsafe fn query(&self, event: Event) -> Result<bool> {
        // SAFETY: the trait's contract.
        query_outcome(unsafe { sys::cuEventQuery(event.0 as _) } as u32)
    }

    unsafe fn elapsed(&self, start: Event, end: Event) -> Result<Duration> {
        const NOT_SUPPORTED: u32 = 801;
        let mut millis = 0.0;
        let code = self.optional.elapsed.map_or(NOT_SUPPORTED, |elapsed| {
            // SAFETY: the trait's contract.
            unsafe { elapsed(&mut millis, start.0 as _, end.0 as _) }
        });
        check("cuEventElapsedTime", code)?;
        Ok(Duration::try_from_secs_f32(millis / 1000.0).unwrap_or_default())
    }

    unsafe fn allocate(&self, bytes: usize, stream: Stream) -> Result<Address> {
        let (mut address, pool) = (0, self.pool as _);
        // SAFETY: the trait's contract.
        unsafe {
            call!(cuMemAllocFromPoolAsync(
                &mut address,
                bytes,
                pool,
                stream.0 as _
            ))
        }?;
        Ok(address)
    }

    unsafe fn free(&self, address: Address, stream: Stream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuMemFreeAsync(address, stream.0 as _)) }
    }

    unsafe fn trim(&self, freed_on: Stream) -> Result<()> {
        // SAFETY: the trait's contract. The pool lets go only of frees that the host has seen end.
        unsafe {
            call!(cuStreamSynchronize(freed_on.0 as _))?;
            call!(cuMemPoolTrimTo(self.pool as _, 0))
        }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        let mut address = ptr::null_mut();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: it only writes the new address.
        unsafe { call!(cuMemHostAlloc(&mut address, bytes, flags)) }?;
        Ok(address as Address)
    }

    unsafe fn free_pinned(&self, address: Address) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuMemFreeHost(address as _)) }
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuMemcpyAsync(to, from, bytes, stream.0 as _)) }
    }

    unsafe fn fill(&self, fill: Fill<'_>, stream: Stream) -> Result<()> {
        let (at, pitch, n, on) = (fill.start, fill.stride, fill.count, stream.0 as _);
        let (half, word) = (u16::from_ne_bytes, u32::from_ne_bytes);
        // SAFETY: the trait's contract.
        unsafe {
            match (fill.pattern, pitch) {
                (&[a], 1) => call!(cuMemsetD8Async(at, a, n, on)),
                (&[a], _) => call!(cuMemsetD2D8Async(at, pitch, a, 1, n, on)),
                (&[a, b], 2) => call!(cuMemsetD16Async(at, half([a, b]), n, on)),
                (&[a, b], _) => call!(cuMemsetD2D16Async(at, pitch, half([a, b]), 1, n, on)),
                (&[a, b, c, d], 4) => call!(cuMemsetD32Async(at, word([a, b, c, d]), n, on)),
                (&[a, b, c, d], _) => {
                    call!(cuMemsetD2D32Async(at, pitch, word([a, b, c, d]), 1, n, on))
                }
                _ => Err(Error::invalid("a fill pattern has 1, 2 or 4 bytes")),
            }
        }
    }

    fn compile(&self, source: &CStr, options: &[String]) -> Result<Vec<u8>> {
        nvrtc::compile(&self.context, source, options)
    }

    unsafe fn load(&self, image: &[u8]) -> Result<Module> {
        let mut module = ptr::null_mut();
        let mut log = vec![0_u8; 16 << 10];
        let mut options = [
            sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), (log.len() - 1) as _];
        let (image, options, values) = (
            image.as_ptr().cast(),
            options.as_mut_ptr(),
            values.as_mut_ptr(),
        );
        // SAFETY: the caller vouches for the image, and the log has the size given.
        unsafe {
            call!(cuModuleLoadDataEx(&mut module, image, 2, options, values)).map_err(|error| {
                match CStr::from_bytes_until_nul(&log).unwrap_or_default() {
                    log if log.is_empty() => error,
                    log => error.with_detail(log.to_string_lossy().trim_end()),
                }
            })?;
            self.warm(module)
                .inspect_err(|_| _ = sys::cuModuleUnload(module))?;
        }
        Ok(Module(module as usize))
    }

    unsafe fn unload(&self, module: Module) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuModuleUnload(module.0 as _)) }
    }

    unsafe fn function(&self, module: Module, name: &CStr) -> Result<Function> {
        let mut function = ptr::null_mut();
        // SAFETY: the trait's contract.
        unsafe {
            call!(cuModuleGetFunction(
                &mut function,
                module.0 as _,
                name.as_ptr()
            ))?;
            if self.optional.enumerate.is_none() {
                self.prepare(function)?;
            }
        }
        Ok(Function(function as usize))
    }

    unsafe fn describe(&self, function: Function) -> Result<FunctionInfo> {
        let function = function.0 as sys::CUfunction;
        let param_sizes = self.optional.param.map(|param| {
            let size_of = |index| {
                let (mut offset, mut size) = (0, 0);
                // SAFETY: the trait's contract. Asking past the last parameter is a plain error.
                (unsafe { param(function, index, &mut offset, &mut size) } == 0).then_some(size)
            };
            (0..).map_while(size_of).collect()
        });
        // SAFETY: the trait's contract.
        let get = |name| unsafe { attribute(function, name) };
        Ok(FunctionInfo {
            param_sizes,
            max_threads: get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            max_shared_memory: get(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?,
        })
    }

    unsafe fn launch(
        &self,
        function: Function,
        config: &LaunchConfig,
        params: &Params,
        stream: Stream,
    ) -> Result<()> {
        let mut pointers = SmallVec::<[*mut c_void; 16]>::new();
        for param in params.list() {
            pointers.push(params.bytes(param).as_ptr().cast_mut().cast());
        }
        let (grid, block) = (config.grid, config.block);
        // SAFETY: the trait's contract. The driver only reads the parameters, before it returns.
        unsafe {
            call!(cuLaunchKernel(
                function.0 as _,
                grid.x,
                grid.y,
                grid.z,
                block.x,
                block.y,
                block.z,
                config.shared_memory,
                stream.0 as _,
                pointers.as_mut_ptr(),
                ptr::null_mut(),
            ))
        }
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the trait's contract.
        unsafe { call!(cuStreamBeginCapture_v2(stream.0 as _, relaxed)) }
    }

    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph> {
        let mut graph = ptr::null_mut();
        // SAFETY: the trait's contract.
        unsafe { call!(cuStreamEndCapture(stream.0 as _, &mut graph)) }?;
        Ok(Graph(graph as usize))
    }

    unsafe fn instantiate(&self, captured: Graph) -> Result<Graph> {
        let mut graph = ptr::null_mut();
        // SAFETY: the trait's contract. The instance does not depend on what it was made from.
        unsafe {
            let made = call!(cuGraphInstantiateWithFlags(&mut graph, captured.0 as _, 0));
            made.and(self.discard_capture(captured))?;
        }
        Ok(Graph(graph as usize))
    }

    unsafe fn discard_capture(&self, captured: Graph) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuGraphDestroy(captured.0 as _)) }
    }

    unsafe fn launch_graph(&self, graph: Graph, stream: Stream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuGraphLaunch(graph.0 as _, stream.0 as _)) }
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuGraphExecDestroy(graph.0 as _)) }
    }
}
