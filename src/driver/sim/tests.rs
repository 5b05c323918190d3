//! Each of the simulator's checks fires. The crate itself must never trip one, so these tests break
//! the rules through the driver trait.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the simulator checks every handle"
)]

use std::sync::Arc;

use super::{Device, Simulated};
use crate::driver::{Address, Bound, CaptureMode, Driver, Extent, Image, StreamRef};
use crate::driver::{Command, Params, Route, TypeTag};
use crate::{LaunchConfig, Result};

struct Bench {
    device: Arc<Device>,
    driver: Arc<dyn Driver>,
    streams: [StreamRef<'static>; 2],
    block: Address,
    hold: usize,
}

/// Runs `test` on a held device, where both streams have seen an allocation of 8 bytes.
fn with_bench(test: impl FnOnce(&Bench)) {
    let device = Device::new();
    let driver: Arc<dyn Driver> = Simulated::open(&device).unwrap();
    let _bound = Bound::new(&*driver).unwrap();
    let hold = device.hold(None, false);
    let streams = [(); 2].map(|()| new_stream(&*driver));
    driver.create_pool().unwrap();
    let block = driver.allocate(8, streams[0]).unwrap();
    driver.order(streams[0], streams[1]).unwrap();
    let driver = Arc::clone(&driver);
    let bench = Bench {
        device,
        driver,
        streams,
        block,
        hold,
    };
    test(&bench);
    assert_eq!(bench.device.take_violations(), [""; 0]);
}

fn new_stream(driver: &dyn Driver) -> StreamRef<'static> {
    let stream = driver.in_background(|| driver.create_stream(false));
    unsafe { StreamRef::new(stream.unwrap().raw) }
}

fn target(start: Address, bytes: usize) -> Extent {
    Extent::new(start, bytes, true)
}

fn copy(to: Address, from: Address, bytes: usize) -> Command<'static> {
    Command::copy(
        target(to, bytes),
        Extent::new(from, bytes, false),
        Route::Engine,
    )
}

impl Bench {
    fn write(&self, stream: StreamRef<'_>, offset: Address, count: usize) -> Result<()> {
        let to = target(self.block + offset, count);
        unsafe { self.driver.issue(Command::fill(to, &[1]), stream) }
    }

    #[track_caller]
    fn caught<T>(&self, result: Result<T>, words: &str) {
        let violations = self.device.take_violations();
        assert!(result.is_err() && violations.len() == 1, "{violations:?}");
        assert!(violations[0].contains(words), "{violations:?}");
    }
}

#[test]
fn use_after_free() {
    with_bench(|bench| unsafe {
        let [a, b] = bench.streams;
        let driver = &bench.driver;
        bench.caught(bench.write(a, 4, 5), "not allocated");
        bench.write(b, 0, 8).unwrap();
        bench.caught(driver.free(bench.block, a), "while work may be using it");
        driver.free(bench.block, b).unwrap();
        bench.caught(bench.write(b, 0, 1), "use after free");
        bench.caught(driver.free(bench.block, b), "not allocated");

        let event = driver.create_event(false).unwrap();
        driver
            .destroy_event(super::super::Event(
                event.0,
                crate::driver::handles::EventOwner::Ours,
            ))
            .unwrap();
        bench.caught(driver.query(&event), "use after free of an event");
    });
}

#[test]
fn freeing_pinned_memory_that_is_in_use() {
    with_bench(|bench| unsafe {
        let driver = &bench.driver;
        let pinned = driver
            .in_background(|| driver.allocate_pinned(8, &mut |call| call()))
            .unwrap();
        driver
            .issue(copy(pinned, bench.block, 8), bench.streams[0])
            .unwrap();
        bench.caught(
            driver.in_background(|| driver.free_pinned(pinned, 8, &mut |call| call())),
            "while work may be using it",
        );
    });
}

#[test]
fn conflicting_accesses() {
    with_bench(|bench| unsafe {
        let [a, b] = bench.streams;
        let block = bench.block;
        // Reads of one range, and writes of different ones, do not conflict.
        bench.driver.issue(copy(block + 2, block, 2), a).unwrap();
        bench.driver.issue(copy(block + 4, block, 2), b).unwrap();
        bench.caught(bench.write(b, 3, 1), "conflicting");
        bench.caught(bench.write(b, 1, 1), "conflicting");
        bench.driver.order(a, b).unwrap();
        bench.write(b, 0, 8).unwrap();
    });
}

#[test]
fn a_blocking_call_on_a_callers_thread() {
    with_bench(|bench| {
        bench.caught(
            bench.driver.allocate_pinned(8, &mut |call| call()),
            "which blocks",
        );
        bench.caught(bench.driver.create_stream(false), "which blocks");
        let driver = &bench.driver;
        let [stream, _] = bench.streams;
        let ptx = ".version 7.0 .entry deep(.param .b8 x[4096]) { .local .b8 stack[2048]; }";
        let library = || driver.assemble(Image::check(ptx.into()).unwrap()).unwrap();
        bench.caught(driver.load(library()), "which blocks");
        // A load waits for the device.
        bench.device.release(bench.hold);
        let module = driver.in_background(|| driver.load(library())).unwrap();
        bench.device.hold(None, false);

        let pinned = driver
            .in_background(|| driver.allocate_pinned(8, &mut |call| call()))
            .unwrap();
        let copied = unsafe { driver.issue(copy(pinned, pinned + 4, 4), stream) };
        bench.caught(copied, "from host to host");

        let mut kernels = driver.list_kernels(&module).unwrap().unwrap();
        let ready = driver.in_background(|| driver.ready_next(&module, &mut kernels));
        let (_, deep) = ready.unwrap().unwrap();
        bench.device.set_twin("deep", Arc::new(|_, _, _| Ok(())));
        let config = LaunchConfig::new(1, 1);
        let mut params = Params::new();
        params.push(&[0; 4096], TypeTag::of::<u8>(), None);
        let launch = |_| unsafe {
            driver.issue(Command::launch(&deep, &config, params.arguments()), stream)
        };
        bench.caught(launch(0), "grows the stack");
        bench.device.0.lock().code.reserved_stack = 2048;
        // Arguments of this size take two places.
        bench.caught((0..511).try_for_each(launch), "full queue");
    });
}

#[test]
fn a_full_launch_queue() {
    with_bench(|bench| {
        let driver = &bench.driver;
        let [first, _] = bench.streams;
        let fill = |stream| unsafe {
            let start = driver.allocate(1, stream)?;
            (0..1021).try_for_each(|_| driver.issue(copy(start, start, 1), stream))
        };
        fill(first).unwrap();
        bench.caught(bench.write(first, 0, 1), "full queue");
        let another = || new_stream(&**driver);
        (1..8).for_each(|_| fill(another()).unwrap());
        bench.caught(fill(another()), "full queue");
        driver.in_background(|| bench.write(first, 0, 1)).unwrap();
    });
}

#[test]
fn a_call_that_breaks_another_threads_capture() {
    with_bench(|bench| {
        let driver = &bench.driver;
        let [captured, _] = bench.streams;
        let event = driver.create_event(false).unwrap();
        let simulated: &Simulated = driver.downcast().unwrap();
        simulated
            .begin_capture_in(captured, CaptureMode::GLOBAL)
            .unwrap();
        driver.query(&event).unwrap();
        let unrelaxed = std::thread::scope(|scope| scope.spawn(|| driver.query(&event)).join());
        bench.caught(unrelaxed.unwrap(), "breaks a graph capture");
        assert_eq!(
            driver.end_capture(captured).err().unwrap().driver_code(),
            Some(901)
        );

        driver.begin_capture(captured).unwrap();
        driver.record(&event, captured).unwrap();
        bench.caught(driver.query(&event), "captured event");
    });
}

#[test]
fn a_call_in_the_wrong_context() {
    with_bench(|bench| {
        let other: Arc<dyn Driver> = Simulated::open(&bench.device).unwrap();
        bench.caught(other.create_event(false), "wrong context");
        let stream = bench.streams[0];
        bench.caught(
            other.in_background(|| other.allocate(1, stream)),
            "another context",
        );
    });
}
