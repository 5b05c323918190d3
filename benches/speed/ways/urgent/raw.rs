//! The requests of the way `blocking`: one thread enqueues each on a stream of high priority when
//! it is due, and polls the oldest meanwhile. It allocates nothing from the driver as it goes.

use std::collections::VecDeque;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use workloads::meter::micros;
use workloads::row::Metrics;
use workloads::workload::Batch;

use super::plan::{REQUEST_BYTES, REQUEST_PERIOD, SHIFT, WARM_UP_REQUESTS, check, contents};
use super::raw_batch;
use super::stream::{Event, Stream};
use super::window::Window;
use crate::ways::driver::Driver;
use crate::ways::raw_transfers::{DeviceMemory, PinnedMemory};

/// The most requests in flight. Their commands are fewer than would block a launch.
const SLOTS: usize = 192;

pub fn measure(driver: &'static Driver, batch: Batch, requests: usize) -> Result<Metrics> {
    driver.bind()?;
    let mut server = Server::new(driver)?;
    // The threads only borrow these: freeing memory would stall the requests that are left.
    let mut workers = raw_batch::prepare(driver, batch)?;
    for _ in 0..WARM_UP_REQUESTS {
        server.serve([Instant::now()].into_iter())?;
    }

    let window = Window::for_batch(batch, requests);
    thread::scope(|scope| {
        let threads: Vec<_> = workers
            .iter_mut()
            .map(|worker| scope.spawn(move || worker.run(driver, window)))
            .collect();
        let delays = server.serve(window.every(REQUEST_PERIOD))?;
        let tallies = threads
            .into_iter()
            .map(|thread| thread.join().expect("the batch does not panic"));
        Ok(window.metrics(delays, tallies.collect::<Result<_>>()?))
    })
}

struct Server {
    /// It is dropped first, and waits for all work that uses the memory.
    stream: Stream,
    /// Requests take turns at it, in the stream's order.
    device: DeviceMemory,
    free: Vec<Slot>,
    in_flight: VecDeque<Request>,
    next_index: usize,
}

struct Slot {
    host: PinnedMemory,
    ended: Event,
}

struct Request {
    index: usize,
    started: Instant,
    slot: Slot,
}

impl Server {
    fn new(driver: &'static Driver) -> Result<Self> {
        let slot = |_| {
            let host = PinnedMemory::new(driver, REQUEST_BYTES)?;
            let ended = Event::for_polling()?;
            Ok(Slot { host, ended })
        };
        Ok(Self {
            stream: Stream::high_priority()?,
            device: DeviceMemory::new(driver, REQUEST_BYTES)?,
            free: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            in_flight: VecDeque::with_capacity(SLOTS),
            next_index: 0,
        })
    }

    /// Starts a request at each of `times`, and gives their delays in microseconds.
    fn serve(&mut self, times: impl Iterator<Item = Instant>) -> Result<Vec<f64>> {
        let mut times = times.peekable();
        let mut delays = Vec::new();
        let mut woke = Instant::now();
        loop {
            while let Some(delay) = self.finish_oldest()? {
                delays.push(delay);
            }
            match times.peek() {
                Some(&due) if due <= Instant::now() && !self.free.is_empty() => {
                    // Oversleeping is no part of the delay. Being held up by an earlier request is.
                    self.start(due.max(woke))?;
                    times.next();
                }
                _ if !self.in_flight.is_empty() => std::hint::spin_loop(),
                Some(&due) => {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    woke = Instant::now();
                }
                None => return Ok(delays),
            }
        }
    }

    fn start(&mut self, started: Instant) -> Result<()> {
        let index = self.next_index;
        self.next_index += 1;
        let slot = self.free.pop().expect("the caller saw a free slot");
        self.in_flight.push_back(Request {
            index,
            started,
            slot,
        });
        let slot = &mut self.in_flight.back_mut().expect("it was just added").slot;

        let host = slot.host.bytes();
        host.copy_from_slice(contents(index));
        let host = host.as_mut_ptr();
        let device = self.device.address;
        let stream = &self.stream;
        // SAFETY: both buffers have `REQUEST_BYTES`, and the slot is left alone until its event is
        // done. The kernel takes one `u64` and touches no memory.
        unsafe {
            stream.upload(host, device, REQUEST_BYTES)?;
            stream.launch(self.device.driver.spin, 1, 1, 0)?;
            stream.download(device + SHIFT as u64, host, REQUEST_BYTES - SHIFT)?;
        }
        stream.record(&slot.ended)
    }

    /// Gives the delay of the oldest request, if that has ended.
    fn finish_oldest(&mut self) -> Result<Option<f64>> {
        match self.in_flight.front() {
            Some(oldest) if oldest.slot.ended.is_done()? => {}
            _ => return Ok(None),
        }
        let mut oldest = self.in_flight.pop_front().expect("it was just seen");
        let delay = micros(oldest.started.elapsed());
        let received = &oldest.slot.host.bytes()[..REQUEST_BYTES - SHIFT];
        check(oldest.index, received)?;
        self.free.push(oldest.slot);
        Ok(Some(delay))
    }
}
