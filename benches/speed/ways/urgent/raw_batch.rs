//! The batches of the way `blocking`: a thread for each normal stream, which sleeps when it waits.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::result::{module, occupancy};
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use workloads::workload::Batch;

use super::nvrtc;
use super::plan::*;
use super::stream::{Event, Stream};
use super::window::{Tally, Window};
use crate::ways::driver::Driver;
use crate::ways::raw_transfers::{DeviceMemory, PinnedMemory};

/// The room of one of this crate's queues, by default.
const USUAL_DEPTH: usize = 128;
/// A file is read into one piece of pinned memory while another is uploaded.
const PIECE_BYTES: usize = 4 << 20;
const PINNED_LIMIT: usize = 1 << 30;

pub struct Worker {
    /// It is dropped first, and waits for all work that uses the memory.
    stream: Stream,
    work: Work,
}

enum Work {
    Kernels {
        blocks: u32,
        threads: u32,
        nanos: u64,
        depth: usize,
    },
    Upload(PinnedMemory, DeviceMemory),
    Download(DeviceMemory, PinnedMemory),
    ReadFile(Arc<File>, [PinnedMemory; 2], DeviceMemory),
    HoldPinned(Arc<Pool>),
    Compile,
}

/// Buffers that are pinned beforehand, as pinning stalls every thread's launches.
struct Pool {
    give: mpsc::Sender<PinnedMemory>,
    take: Mutex<mpsc::Receiver<PinnedMemory>>,
}

/// Makes the streams and buffers of `batch`, and starts nothing.
pub fn prepare(driver: &'static Driver, batch: Batch) -> Result<Vec<Worker>> {
    let host = |len| PinnedMemory::new(driver, len);
    let device = || DeviceMemory::new(driver, BULK_BYTES);
    let small_kernels = |depth| Work::Kernels {
        blocks: 1,
        threads: 1,
        nanos: KERNEL_NANOS,
        depth,
    };
    let all_work = match batch {
        Batch::Idle => Vec::new(),
        Batch::Queues => Vec::from([USUAL_DEPTH; MANY_QUEUES].map(small_kernels)),
        Batch::Room => Vec::from([LARGE_ROOM; ROOMY_QUEUES].map(small_kernels)),
        Batch::Copies => vec![
            Work::Upload(host(BULK_BYTES)?, device()?),
            Work::Download(device()?, host(BULK_BYTES)?),
        ],
        Batch::Transfers => {
            let file = Arc::new(cached_file()?);
            let read = |_| {
                let pieces = [host(PIECE_BYTES)?, host(PIECE_BYTES)?];
                Ok(Work::ReadFile(Arc::clone(&file), pieces, device()?))
            };
            (0..TASKS).map(read).collect::<Result<_>>()?
        }
        Batch::Pinned => {
            let (give, take) = mpsc::channel();
            for _ in 0..PINNED_LIMIT / HELD_BYTES {
                give.send(host(HELD_BYTES)?).expect("`take` is alive");
            }
            let take = Mutex::new(take);
            let pool = Arc::new(Pool { give, take });
            let hold = |_| Work::HoldPinned(Arc::clone(&pool));
            (0..TASKS).map(hold).collect()
        }
        Batch::Compile => {
            // The first compile starts NVRTC.
            compile_and_run(driver, &Stream::normal()?)?;
            vec![small_kernels(COMPILE_DEPTH), Work::Compile]
        }
        Batch::Full | Batch::Blocks => vec![Work::Kernels {
            blocks: waves(batch).0 * resident_blocks(driver)?,
            threads: BLOCK_THREADS,
            nanos: waves(batch).1,
            depth: FULL_DEPTH,
        }],
    };
    let worker = |work| Stream::normal().map(|stream| Worker { stream, work });
    all_work.into_iter().map(worker).collect()
}

fn resident_blocks(driver: &Driver) -> Result<u32> {
    let threads = BLOCK_THREADS.try_into()?;
    // SAFETY: the kernel is never unloaded.
    let each =
        unsafe { occupancy::max_active_block_per_multiprocessor(driver.other_spin, threads, 0) }?;
    Ok(u32::try_from(each)? * driver.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?)
}

impl Worker {
    /// Works until the window is over, and then waits for what is in flight.
    pub fn run(&mut self, driver: &Driver, window: Window) -> Result<Tally> {
        driver.bind()?;
        let stream = &self.stream;
        match &mut self.work {
            &mut Work::Kernels {
                blocks,
                threads,
                nanos,
                depth,
            } => {
                // SAFETY: the kernel takes one `u64` and touches no memory.
                let spin = || unsafe { stream.launch(driver.other_spin, blocks, threads, nanos) };
                keep_deep(stream, depth, window, spin)
            }
            Work::Upload(host, device) => {
                let host = host.bytes().as_ptr();
                // SAFETY: both have that size, and only this stream uses them.
                let copy = || unsafe { stream.upload(host, device.address, BULK_BYTES) };
                keep_deep(stream, COPY_DEPTH, window, copy)
            }
            Work::Download(device, host) => {
                let host = host.bytes().as_mut_ptr();
                // SAFETY: both have that size, and only this stream uses them.
                let copy = || unsafe { stream.download(device.address, host, BULK_BYTES) };
                keep_deep(stream, COPY_DEPTH, window, copy)
            }
            Work::ReadFile(file, pieces, device) => {
                repeat(window, || read_file(stream, file, pieces, device))
            }
            Work::HoldPinned(pool) => repeat(window, || hold_pinned(driver, stream, pool)),
            Work::Compile => compile_often(driver, stream, window),
        }
    }
}

/// Keeps `depth` commands in flight, and counts them as they end.
fn keep_deep(
    stream: &Stream,
    depth: usize,
    window: Window,
    enqueue: impl Fn() -> Result<()>,
) -> Result<Tally> {
    // The commands of a very deep stream share events, so that both fit in what the driver holds.
    let group = depth.div_ceil(USUAL_DEPTH);
    let enqueue_group = |event: Event| {
        (0..group).try_for_each(|_| enqueue())?;
        stream.record(&event).map(|()| event)
    };
    let mut in_flight = VecDeque::new();
    for _ in 0..depth / group {
        in_flight.push_back(enqueue_group(Event::for_sleeping()?)?);
    }
    let mut ended = 0;
    while let Some(oldest) = in_flight.pop_front() {
        oldest.wait()?;
        ended += window.count(group);
        if !window.is_over() {
            in_flight.push_back(enqueue_group(oldest)?);
        }
    }
    Ok(Tally::Operations(ended))
}

fn repeat(window: Window, mut round: impl FnMut() -> Result<()>) -> Result<Tally> {
    let mut rounds = 0;
    while !window.is_over() {
        round()?;
        rounds += window.count(1);
    }
    Ok(Tally::Operations(rounds))
}

fn read_file(
    stream: &Stream,
    file: &File,
    pieces: &mut [PinnedMemory; 2],
    device: &DeviceMemory,
) -> Result<()> {
    let uploaded = [Event::for_sleeping()?, Event::for_sleeping()?];
    for (index, offset) in (0..BULK_BYTES as u64).step_by(PIECE_BYTES).enumerate() {
        let turn = index % 2;
        uploaded[turn].wait()?;
        let piece = pieces[turn].bytes();
        file.read_exact_at(piece, offset)?;
        // SAFETY: the device memory is a whole number of pieces, and this piece is left alone until
        // its event is done.
        unsafe { stream.upload(piece.as_ptr(), device.address + offset, PIECE_BYTES) }?;
        stream.record(&uploaded[turn])?;
    }
    uploaded.iter().try_for_each(Event::wait)
}

fn hold_pinned(driver: &Driver, stream: &Stream, pool: &Pool) -> Result<()> {
    let held = pool.take.lock().expect("no holder panics").recv()?;
    // SAFETY: the kernel takes one `u64` and touches no memory.
    let launched = unsafe { stream.launch(driver.other_spin, 1, 1, HELD_NANOS) };
    let ended = launched.and_then(|()| stream.wait());
    // Even after an error, or the other threads would wait for ever.
    pool.give.send(held).expect("`take` is alive");
    ended
}

fn compile_often(driver: &Driver, stream: &Stream, window: Window) -> Result<Tally> {
    let mut longest = Duration::ZERO;
    for due in window.every(COMPILE_PERIOD) {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        longest = longest.max(compile_and_run(driver, stream)?);
    }
    Ok(Tally::LongestCompile(longest))
}

/// Gives how long it took until the kernel could be launched.
fn compile_and_run(driver: &Driver, stream: &Stream) -> Result<Duration> {
    let started = Instant::now();
    let cubin = nvrtc::compile(driver, &fresh_source())?;
    // SAFETY: the image is NVRTC's. The kernel takes one pointer, and ignores a null one. The module
    // is unloaded once that has run, or on an error leaks.
    unsafe {
        let loaded = module::load_data(cubin.as_ptr().cast())?;
        let kernel = module::get_function(loaded, c"fresh".into())?;
        let took = started.elapsed();
        stream.launch(kernel, 1, 1, 0)?;
        stream.wait()?;
        module::unload(loaded)?;
        Ok(took)
    }
}
