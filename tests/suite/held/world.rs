//! What a program's operations share. It is made before the hold, and checked after it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use cuda_await::nccl::{Collective, Communicator, Id};
use cuda_await::{
    Error, ErrorKind, Fence, Gpu, Graph, MemoryBudget, Module, Priority, Queue, Submission,
};
use cudarc::driver::CudaFunction;
use fastrand::Rng;

use super::kernels::Demanding;
use super::plan::{Load, Plan, pick, size};
use super::stock::{Device, Host, Known, Stock, expect_all};
use super::tasks::Task;
use crate::rig::device::DEVICE;
use crate::rig::kernels::{Kernels, PTX};
use crate::rig::{Hold, Rig, Stream, eventually, on_gpu};

pub struct World {
    pub gpu: Gpu,
    pub kernels: Kernels,
    pub demanding: Demanding,
    pub load: Load,
    pub uses_pool: bool,
    /// Each with its room. Never empty.
    pub queues: RefCell<Vec<(Queue, usize)>>,
    /// A stream of other code's, which is held.
    pub stream: Stream,
    /// The kernel `add` as cudarc loaded it, on a GPU.
    pub foreign_add: Option<CudaFunction>,

    pub memory_budget: MemoryBudget,
    pub len: usize,
    pub on_device: Stock<Device>,
    pub on_host: Stock<Host>,
    pub fences: RefCell<Vec<Fence>>,
    pub counting: Counting,
    pub relay: RefCell<Option<Relay>>,
    /// It has one rank.
    pub communicator: RefCell<Option<Rc<Communicator>>>,
    /// A variable of a module.
    pub setting: RefCell<Option<Device>>,
    /// The only handle to its module.
    pub spare_module: RefCell<Option<Module>>,
    /// Dropping a value of cudarc's calls the driver, so these are kept until after the hold.
    pub foreign_values: RefCell<Vec<Box<dyn Any>>>,

    /// Tasks that operations have started, and that have not been polled yet.
    pub spawned: RefCell<Vec<Task>>,
    /// How much more work the program may ask for, in units of about one launch.
    pub budget: Cell<f64>,
    /// The program has started a call that may take the driver's lock.
    pub may_be_locked: Cell<bool>,
    /// The program has asked for enough slots to reach their limit.
    pub may_be_full: Cell<bool>,
    pub shut_down: Cell<bool>,
}

/// A graph that adds to a counter, with fills and copies in between.
pub struct Counting {
    pub graph: RefCell<Option<Graph>>,
    pub nodes: usize,
    pub replays: Cell<u32>,
    adds: u32,
    counter: Device,
}

impl Counting {
    async fn capture(rig: &Rig, rng: &mut Rng, most_nodes: usize) -> Result<Self> {
        let nodes = size(rng, most_nodes);
        let period = pick(rng, &[2, 2, 20, 500, 5000]);
        let mut counter = rig.queue.upload(&[0]).await?;
        let mut scratch = rig.queue.upload(&[0]).await?;
        let mut adds = 0;
        let graph = rig.queue.capture(|s| {
            (1..=nodes).try_for_each(|node| match (node % period, node / period % 8) {
                (0, 0) => s.copy(&counter, &mut scratch),
                (0, _) => s.fill(&mut scratch, node as u32),
                _ => {
                    adds += 1;
                    rig.kernels.add(s, &mut counter, 1, 1)
                }
            })
        });
        Ok(Self {
            graph: RefCell::new(Some(graph.await?)),
            nodes,
            replays: Cell::new(0),
            adds,
            counter,
        })
    }
}

/// A graph that copies `input` to scratch, adds 1, and copies that to `output`.
pub struct Relay {
    pub graph: Graph,
    pub input: Host,
    pub output: Host,
}

impl Relay {
    pub async fn capture(
        queue: &Queue,
        kernels: &Kernels,
        (input, mut output): (Host, Host),
    ) -> Result<Self> {
        let graph = queue.capture(|s| {
            let mut scratch = s.upload(&input)?;
            kernels.add(s, &mut scratch, input.len(), 1)?;
            s.copy(&scratch, &mut output)
        });
        Ok(Self {
            graph: graph.await?,
            input,
            output,
        })
    }
}

pub fn send_to_self<'a>(
    rank: &Communicator,
    from: &'a Device,
    to: &'a mut Device,
) -> Collective<'a> {
    rank.group(|group| {
        group.send(from, 0);
        group.recv(to, 0);
    })
}

impl World {
    pub async fn new(rig: &Rig, demanding: &Demanding, plan: &Plan, rng: &mut Rng) -> Result<Self> {
        let gpu = &rig.gpu;
        let mut queues = Vec::new();
        for &room in &plan.rooms {
            let priority = pick(rng, &[Priority::Normal, Priority::Normal, Priority::High]);
            let builder = gpu.queue_builder().room(room).priority(priority);
            queues.push((builder.create().await?, room));
        }
        // The simulator's kernels take time for each element.
        let len = size(rng, if on_gpu() { 1 << 17 } else { 1000 });
        let mut on_device = Vec::new();
        let mut on_host = Vec::new();
        for value in 1..=12 {
            let mut buffer = rig.queue.run(|s| s.alloc_zeroed(len)).await?;
            rig.queue.run(|s| s.fill(&mut buffer, value)).await?;
            on_device.push(Known { buffer, value });
        }
        for value in 13..=18 {
            let mut buffer = gpu.host_buffer(len).await?;
            buffer.try_write()?.fill(value);
            on_host.push(Known { buffer, value });
        }
        let mut relay = None;
        if plan.has("replay_with") {
            let buffers = gpu.host_buffers((len, len)).await?;
            relay = Some(Relay::capture(&rig.queue, &rig.kernels, buffers).await?);
        }
        let mut communicator = None;
        if plan.has("collective") {
            let queue = &queues[0].0;
            let joined = Communicator::join(queue, Id::new(gpu).await?, 0, 1).await?;
            // The first connects, which waits for the device.
            send_to_self(
                &joined,
                &on_device[0].buffer,
                &mut queue.alloc_zeroed(len).await?,
            )
            .await?;
            communicator = Some(Rc::new(joined));
        }
        // Leaves memory in the pinned pool, so that the program can take some without growing it.
        drop(gpu.host_buffer::<u8>(4 << 20).await?);
        let most_nodes = if plan.has("replay") { 4000 } else { 1 };
        let spare_module = match plan.has("drop_last_module") {
            true => Some(gpu.load(PTX).await?),
            false => None,
        };
        let foreign_add = on_gpu().then(|| DEVICE.module.load_function("add"));
        Ok(Self {
            gpu: gpu.clone(),
            kernels: rig.kernels.clone(),
            demanding: demanding.clone(),
            load: plan.load,
            uses_pool: plan.uses_pool,
            queues: RefCell::new(queues),
            stream: rig.stream(),
            foreign_add: foreign_add.transpose()?,
            memory_budget: gpu.memory_budget(1 << 18)?,
            len,
            on_device: RefCell::new(on_device),
            on_host: RefCell::new(on_host),
            fences: RefCell::default(),
            counting: Counting::capture(rig, rng, plan.load.at_most(most_nodes)).await?,
            relay: RefCell::new(relay),
            communicator: RefCell::new(communicator),
            setting: RefCell::new(Some(demanding.module.variable("setting").await?)),
            spare_module: RefCell::new(spare_module),
            foreign_values: RefCell::default(),
            spawned: RefCell::default(),
            budget: Cell::new(if on_gpu() { 20_000.0 } else { 6000.0 }),
            may_be_locked: Cell::new(false),
            may_be_full: Cell::new(false),
            shut_down: Cell::new(false),
        })
    }

    /// Holds the stream and the queues. The fence is not done for as long as that lasts.
    ///
    /// A heavily loaded queue gets a holding kernel of its own, and with it a hardware queue,
    /// before other streams are busy. The others only wait for the stream.
    pub async fn hold(&self, rig: &Rig, rng: &mut Rng) -> Result<(Vec<Hold>, Fence)> {
        const POOL_QUEUES: usize = 4;
        eventually(0, || self.gpu.stats().in_flight).await;
        let queues = self.queues.borrow().clone();
        let heavy = self.load == Load::Heavy;
        let mut holds = Vec::new();
        for (queue, _) in queues.iter().filter(|_| heavy) {
            holds.push(rig.hold(queue).await);
        }
        holds.push(self.stream.hold());
        let join = |s: &Submission| self.stream.join(s);
        for (queue, _) in queues.iter().filter(|_| !heavy && rng.u8(..4) > 0) {
            drop(queue.submit(join).await?);
        }
        // Each submission goes to the queue with the least work, which is one that is not held yet.
        for _ in (0..POOL_QUEUES).filter(|_| self.uses_pool) {
            let hold = self.gpu.submit(|s| match heavy && on_gpu() {
                true => s.stream().map(|its| holds.push(Box::new(DEVICE.hold(its)))),
                false => join(s),
            });
            drop(hold.await?);
        }
        Ok((holds, self.stream.when(&self.gpu, ()).fence()))
    }

    /// Whether the documentation allows `error`, given what the program has done.
    pub fn allows(&self, error: &Error) -> bool {
        match error.kind() {
            ErrorKind::Full => self.may_be_full.get(),
            ErrorKind::Shutdown => self.shut_down.get(),
            _ => false,
        }
    }

    /// Checks what is left once every task has ended.
    pub async fn check(&self, rig: &Rig) -> Result<()> {
        if let Some(communicator) = self.communicator.take().and_then(Rc::into_inner) {
            let closed = communicator.close().await;
            closed.or_else(|error| {
                if self.allows(&error) {
                    Ok(())
                } else {
                    Err(error)
                }
            })?;
        }
        if !self.shut_down.get() {
            for Known { buffer, value } in self.on_device.take() {
                let found = rig.queue.download(&buffer).await?;
                expect_all(&found, value).context("a device buffer")?;
            }
            for Known { buffer, value } in self.on_host.take() {
                expect_all(buffer.read().await?, value).context("a host buffer")?;
            }
            let counting = &self.counting;
            let count = rig.queue.download(&counting.counter).await?;
            expect_all(&count, counting.adds * counting.replays.get()).context("the graph")?;
        }
        eventually(0, || self.gpu.stats().in_flight).await;
        eventually(0, || self.memory_budget.stats().used).await;
        let stats = self.gpu.stats();
        ensure!(stats.failed == 0 && stats.leaked_bytes == 0, "{stats:?}");
        Ok(())
    }
}
