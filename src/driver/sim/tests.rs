//! Each of the simulator's checks fires. The crate itself must never trip one, so these tests break
//! the rules through the driver trait.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the simulator checks every handle"
)]

use std::sync::Arc;

use super::{Device, Simulated};
use crate::Result;
use crate::driver::{Address, Bound, CaptureMode, Driver, Fill, Stream};

struct Bench {
    device: Arc<Device>,
    driver: Arc<dyn Driver>,
    streams: [Stream; 2],
    block: Address,
}

/// Runs `test` on a held device, where both streams have seen an allocation of 8 bytes.
fn with_bench(test: impl FnOnce(&Bench)) {
    let device = Device::new();
    let driver: Arc<dyn Driver> = Simulated::open(&device).unwrap();
    let _bound = Bound::new(&*driver).unwrap();
    device.hold(None);
    let streams = [(); 2].map(|()| {
        driver
            .in_background(|| driver.create_stream(false))
            .unwrap()
            .raw
    });
    let block = unsafe { driver.allocate(8, streams[0]) }.unwrap();
    unsafe { driver.order(streams[0], streams[1]) }.unwrap();
    let driver = Arc::clone(&driver);
    let bench = Bench {
        device,
        driver,
        streams,
        block,
    };
    test(&bench);
    assert_eq!(bench.device.take_violations(), [""; 0]);
}

impl Bench {
    fn write(&self, stream: Stream, offset: Address, count: usize) -> Result<()> {
        let (start, pattern, stride) = (self.block + offset, &[1][..], 1);
        unsafe {
            self.driver.fill(
                Fill {
                    start,
                    pattern,
                    stride,
                    count,
                },
                stream,
            )
        }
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
        let ([a, b], driver) = (bench.streams, &bench.driver);
        bench.caught(bench.write(a, 4, 5), "not allocated");
        bench.write(b, 0, 8).unwrap();
        bench.caught(driver.free(bench.block, a), "while work may be using it");
        driver.free(bench.block, b).unwrap();
        bench.caught(bench.write(b, 0, 1), "use after free");
        bench.caught(driver.free(bench.block, b), "not allocated");

        let event = driver.create_event(false).unwrap();
        driver.destroy_event(event).unwrap();
        bench.caught(driver.query(event), "use after free of an event");
    });
}

#[test]
fn freeing_pinned_memory_that_is_in_use() {
    with_bench(|bench| unsafe {
        let driver = &bench.driver;
        let pinned = driver.in_background(|| driver.allocate_pinned(8)).unwrap();
        driver
            .copy(pinned, bench.block, 8, bench.streams[0])
            .unwrap();
        bench.caught(
            driver.in_background(|| driver.free_pinned(pinned)),
            "while work may be using it",
        );
    });
}

#[test]
fn conflicting_accesses() {
    with_bench(|bench| unsafe {
        let ([a, b], block) = (bench.streams, bench.block);
        // Reads of one range, and writes of different ones, do not conflict.
        bench.driver.copy(block + 2, block, 2, a).unwrap();
        bench.driver.copy(block + 4, block, 2, b).unwrap();
        bench.caught(bench.write(b, 3, 1), "conflicting");
        bench.caught(bench.write(b, 1, 1), "conflicting");
        bench.driver.order(a, b).unwrap();
        bench.write(b, 0, 8).unwrap();
    });
}

#[test]
fn a_blocking_call_on_a_callers_thread() {
    with_bench(|bench| {
        bench.caught(bench.driver.allocate_pinned(8), "which blocks");
        bench.caught(bench.driver.create_stream(false), "which blocks");
        bench.caught(
            unsafe { bench.driver.load(b".version 7.0\0") },
            "which blocks",
        );
    });
}

#[test]
fn a_full_launch_queue() {
    with_bench(|bench| {
        let (driver, [first, _]) = (&bench.driver, bench.streams);
        let fill = |stream| unsafe {
            let start = driver.allocate(1, stream)?;
            (0..1021).try_for_each(|_| driver.copy(start, start, 1, stream))
        };
        fill(first).unwrap();
        bench.caught(bench.write(first, 0, 1), "full queue");
        let another = || {
            driver
                .in_background(|| driver.create_stream(false))
                .unwrap()
                .raw
        };
        (1..8).for_each(|_| fill(another()).unwrap());
        bench.caught(fill(another()), "full queue");
        driver.in_background(|| bench.write(first, 0, 1)).unwrap();
    });
}

#[test]
fn a_call_that_breaks_another_threads_capture() {
    with_bench(|bench| unsafe {
        let (driver, [captured, _]) = (&bench.driver, bench.streams);
        let event = driver.create_event(false).unwrap();
        let simulated: &Simulated = driver.downcast().unwrap();
        simulated
            .begin_capture_in(captured, CaptureMode::GLOBAL)
            .unwrap();
        driver.query(event).unwrap();
        let unrelaxed = std::thread::scope(|scope| scope.spawn(|| driver.query(event)).join());
        bench.caught(unrelaxed.unwrap(), "breaks a graph capture");
        assert_eq!(
            driver.end_capture(captured).unwrap_err().driver_code(),
            Some(901)
        );

        driver.begin_capture(captured).unwrap();
        driver.record(event, captured).unwrap();
        bench.caught(driver.query(event), "captured event");
    });
}

#[test]
fn a_call_in_the_wrong_context() {
    with_bench(|bench| {
        let other: Arc<dyn Driver> = Simulated::open(&bench.device).unwrap();
        bench.caught(other.create_event(false), "wrong context");
        let stream = bench.streams[0];
        bench.caught(
            other.in_background(|| unsafe { other.allocate(1, stream) }),
            "another context",
        );
    });
}
