//! Green contexts, which CUDA has in full from 12.5 on.

use std::ptr;

use cudarc::driver::sys::{CUdevice, CUstream};

use super::library::find;
use super::status::check;
use crate::driver::GreenContext;
use crate::{Error, ErrorKind, Result};

const VERSION: i32 = 12_050;
/// `CU_DEV_RESOURCE_TYPE_SM`.
const MULTIPROCESSORS: u32 = 1;
/// `CU_GREEN_CTX_DEFAULT_STREAM`, which is required.
const DEFAULT_STREAM: u32 = 1;

/// A `CUdevResource` of multiprocessors.
#[repr(C, align(8))]
struct Resource {
    opaque: [u32; 24],
    count: u32,
    more: [u32; 11],
}

const EMPTY: Resource = Resource {
    opaque: [0; 24],
    count: 0,
    more: [0; 11],
};

/// The driver's functions, and the device that they are called for.
pub(super) struct Green {
    device: CUdevice,
    of_device: unsafe extern "C" fn(CUdevice, &mut Resource, u32) -> u32,
    of_context: unsafe extern "C" fn(usize, &mut Resource, u32) -> u32,
    split: unsafe extern "C" fn(&mut Resource, &mut u32, &Resource, &mut Resource, u32, u32) -> u32,
    describe: unsafe extern "C" fn(&mut usize, &Resource, u32) -> u32,
    create: unsafe extern "C" fn(&mut usize, usize, CUdevice, u32) -> u32,
    destroy: unsafe extern "C" fn(usize) -> u32,
    create_stream: unsafe extern "C" fn(&mut CUstream, usize, u32, i32) -> u32,
}

impl Green {
    /// Looks up the functions, which cudarc's bindings may lack.
    pub(super) fn find(driver_version: i32, device: CUdevice) -> Result<Self> {
        let version = driver_version.min(VERSION);
        // SAFETY: each field's type is the signature of its function in CUDA 12.5.
        let found = || unsafe {
            Some(Self {
                device,
                of_device: find(c"cuDeviceGetDevResource", version)?,
                of_context: find(c"cuGreenCtxGetDevResource", version)?,
                split: find(c"cuDevSmResourceSplitByCount", version)?,
                describe: find(c"cuDevResourceGenerateDesc", version)?,
                create: find(c"cuGreenCtxCreate", version)?,
                destroy: find(c"cuGreenCtxDestroy", version)?,
                create_stream: find(c"cuGreenCtxStreamCreate", version)?,
            })
        };
        let message = "partitions need a driver for CUDA 12.5 or later";
        found().ok_or_else(|| Error::new(ErrorKind::Unavailable, message))
    }

    /// Returns the multiprocessors of a green context, or of the whole device.
    fn resource(&self, of: Option<&GreenContext>) -> Result<Resource> {
        let mut all = EMPTY;
        // SAFETY: the context is borrowed.
        let (call, code) = unsafe {
            match of {
                Some(green) => (
                    "cuGreenCtxGetDevResource",
                    (self.of_context)(green.raw, &mut all, MULTIPROCESSORS),
                ),
                None => (
                    "cuDeviceGetDevResource",
                    (self.of_device)(self.device, &mut all, MULTIPROCESSORS),
                ),
            }
        };
        check(call, code).map(|()| all)
    }

    /// Divides `all` into a group of at least `size` multiprocessors, and the rest. Either may be
    /// empty.
    fn divide(&self, all: &Resource, size: u32) -> Result<[Resource; 2]> {
        let [mut first, mut rest] = [EMPTY; 2];
        // SAFETY: there is room for the one group that is asked for.
        let code = unsafe { (self.split)(&mut first, &mut 1, all, &mut rest, 0, size) };
        check("cuDevSmResourceSplitByCount", code).map(|()| [first, rest])
    }

    /// Returns the sizes that can be split off `whole`. The rules differ between devices, so this
    /// asks the driver for ever larger groups until nothing is left over.
    pub(super) fn split_sizes(&self, whole: Option<&GreenContext>) -> Result<Vec<u32>> {
        let all = self.resource(whole)?;
        let mut sizes = Vec::new();
        loop {
            let next = sizes.last().map_or(1, |last| last + 1);
            match self.divide(&all, next) {
                Ok([first, rest]) if first.count >= next && rest.count > 0 => {
                    sizes.push(first.count)
                }
                Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                _ => return Ok(sizes),
            }
        }
    }

    pub(super) fn split(
        &self,
        whole: Option<&GreenContext>,
        size: u32,
    ) -> Result<[GreenContext; 2]> {
        let [first, rest] = self.divide(&self.resource(whole)?, size)?;
        let first = self.create(&first)?;
        match self.create(&rest) {
            Ok(rest) => Ok([first, rest]),
            Err(error) => self.destroy(first).and(Err(error)),
        }
    }

    fn create(&self, resource: &Resource) -> Result<GreenContext> {
        let mut description = 0;
        let mut raw = 0;
        // SAFETY: the driver made the resource, and then the description.
        unsafe {
            check(
                "cuDevResourceGenerateDesc",
                (self.describe)(&mut description, resource, 1),
            )?;
            check(
                "cuGreenCtxCreate",
                (self.create)(&mut raw, description, self.device, DEFAULT_STREAM),
            )?;
        }
        Ok(GreenContext {
            raw,
            multiprocessors: resource.count,
        })
    }

    pub(super) fn destroy(&self, green: GreenContext) -> Result<()> {
        // SAFETY: the context is owned.
        check("cuGreenCtxDestroy", unsafe { (self.destroy)(green.raw) })
    }

    pub(super) fn create_stream(
        &self,
        green: &GreenContext,
        flags: u32,
        priority: i32,
    ) -> Result<CUstream> {
        let mut raw = ptr::null_mut();
        // SAFETY: the context is borrowed.
        let code = unsafe { (self.create_stream)(&mut raw, green.raw, flags, priority) };
        check("cuGreenCtxStreamCreate", code).map(|()| raw)
    }
}
