//! Random programs over several queues, against a model in which all work runs at once.

mod budgets;
mod captures;
mod repeats;
mod sections;

use cuda_await::nccl::{Communicator, Id};
use cuda_await::{
    DeviceBuffer, ErrorKind, Gpu, GpuFuture, MemoryBudget, Owned, Priority, Slot, WaitPolicy,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::rig::*;
use captures::{Captured, Command, Kept, OURS, THEIRS, commands};

const QUEUES: usize = 3;
const PARTITIONED: usize = QUEUES - 1;
const BUFFERS: usize = 3;
/// The largest is reused as scratch.
const LENGTHS: [usize; 4] = [1, 1, 8, 16 << 10];

/// Which future, graph or kept buffer a step means is a number, taken modulo how many there are.
#[derive(Clone, Debug)]
enum Step {
    Add {
        queue: usize,
        buffer: usize,
        amount: u32,
    },
    Copy {
        queue: usize,
        from: usize,
    },
    Replace {
        queue: usize,
        buffer: usize,
        len: usize,
        adopted: bool,
    },
    /// Copies a buffer to the host and back, through a host buffer of the queue's priority. If that
    /// is `bulk`, it then goes to the device and back as a whole.
    ThroughHost {
        queue: usize,
        buffer: usize,
        bulk: bool,
        adopted: bool,
    },
    /// The back half takes the place of the next buffer.
    Split(usize),
    /// Copies the front half to the back, as bytes.
    CopyWithin {
        queue: usize,
        buffer: usize,
    },
    /// Adds 1 to the front half and 2 to the back, through two views.
    AddToHalves {
        queue: usize,
        buffer: usize,
    },
    /// Adds to the queue's own element of the cache.
    Unordered(usize),
    /// Dirties a temporary, whose memory a later one, or a new buffer, may get.
    Scratch(usize),
    /// Reserves for this many elements, and has the queue's allocations paid from that.
    Charge {
        queue: usize,
        len: usize,
    },
    Uncharge(usize),
    /// Gathers the constant buffer into a new one, on the partition, and drops the future.
    Collective,
    Chain {
        queue: usize,
        future: usize,
    },
    Closure {
        queue: usize,
        commands: Vec<Command>,
    },
    Capture {
        commands: Vec<Command>,
        while_held: bool,
    },
    Replay {
        queue: usize,
        graph: usize,
    },
    DropGraph(usize),
    DropKept(usize),
    Poll(usize),
    Cancel(usize),
    Forget(usize),
    Hold(usize),
    LetOneThrough(usize),
    Release(usize),
    /// Releases all holds, and adds to a buffer in an exclusive closure, which borrows a library.
    Exclusive {
        queue: usize,
        buffer: usize,
    },
    /// Makes a channel through the queue, and drops it.
    Channel(usize),
    Settle,
    Fault,
}

fn step() -> impl Strategy<Value = Step> {
    let queue = || 0..QUEUES;
    let buffer = || 0..BUFFERS;
    let future = any::<usize>;
    prop_oneof![
        40 => (queue(), buffer(), 1..100_u32).prop_map(|(queue, buffer, amount)| Step::Add { queue, buffer, amount }),
        15 => (queue(), buffer()).prop_map(|(queue, from)| Step::Copy { queue, from }),
        15 => (queue(), buffer(), prop::sample::select(&LENGTHS[..]), prop::bool::weighted(0.2))
            .prop_map(|(queue, buffer, len, adopted)| Step::Replace { queue, buffer, len, adopted }),
        10 => (queue(), buffer(), prop::bool::weighted(0.3), any::<bool>())
            .prop_map(|(queue, buffer, bulk, adopted)| Step::ThroughHost { queue, buffer, bulk, adopted }),
        2 => (queue(), buffer()).prop_map(|(queue, buffer)| Step::Exclusive { queue, buffer }),
        2 => queue().prop_map(Step::Channel),
        8 => buffer().prop_map(Step::Split),
        5 => (queue(), buffer()).prop_map(|(queue, buffer)| Step::CopyWithin { queue, buffer }),
        5 => (queue(), buffer()).prop_map(|(queue, buffer)| Step::AddToHalves { queue, buffer }),
        5 => queue().prop_map(Step::Unordered),
        15 => queue().prop_map(Step::Scratch),
        20 => (queue(), 0..3 * LENGTHS[3]).prop_map(|(queue, len)| Step::Charge { queue, len }),
        5 => queue().prop_map(Step::Uncharge),
        15 => (queue(), future()).prop_map(|(queue, future)| Step::Chain { queue, future }),
        10 => (queue(), commands()).prop_map(|(queue, commands)| Step::Closure { queue, commands }),
        10 => (commands(), any::<bool>()).prop_map(|(commands, while_held)| Step::Capture { commands, while_held }),
        15 => (queue(), future()).prop_map(|(queue, graph)| Step::Replay { queue, graph }),
        4 => future().prop_map(Step::DropGraph),
        8 => future().prop_map(Step::DropKept),
        15 => future().prop_map(Step::Poll),
        15 => future().prop_map(Step::Cancel),
        2 => future().prop_map(Step::Forget),
        15 => queue().prop_map(Step::Hold),
        10 => queue().prop_map(Step::LetOneThrough),
        10 => queue().prop_map(Step::Release),
        6 => Just(Step::Collective),
        5 => Just(Step::Settle),
        1 => Just(Step::Fault),
    ]
}

type Pending = (GpuFuture<(Slot<u32>, Owned<Token>)>, u32);

struct World {
    rig: Rig,
    queues: Vec<cuda_await::Queue>,
    communicator: Option<Communicator>,
    budget: MemoryBudget,
    /// The same queues, charged to grants.
    charged: [Option<cuda_await::Queue>; QUEUES],
    holds: [Option<cuda_await::sim::Hold>; QUEUES],
    buffers: Vec<DeviceBuffer<u32>>,
    model: [Vec<u32>; BUFFERS],
    cache: DeviceBuffer<u32>,
    cache_model: [u32; QUEUES],
    /// Constant buffers, of this `Gpu` and of another.
    ours: DeviceBuffer<u32>,
    theirs: DeviceBuffer<u32>,
    graphs: Vec<Captured>,
    kept: Kept,
    futures: Vec<Pending>,
    /// Forgotten until the end, when they must still be right.
    forgotten: Vec<Pending>,
    drops: Drops,
    tokens: usize,
    faulted: bool,
}

impl World {
    fn pick(&mut self, future: usize) -> Option<Pending> {
        let index = future.checked_rem(self.futures.len())?;
        Some(self.futures.swap_remove(index))
    }

    fn check<T>(&self, outcome: cuda_await::Result<T>) -> Option<T> {
        let excused = |error: &cuda_await::Error| match error.kind() {
            ErrorKind::Full => true,
            ErrorKind::OutOfMemory => error.to_string().contains("the grant's"),
            kind => self.faulted && kind == ErrorKind::Faulted,
        };
        outcome
            .map_err(|error| assert!(excused(&error), "{error:?}"))
            .ok()
    }

    /// Changes the buffers on the device and in the model, then reads one back.
    fn submit(
        &mut self,
        queue: usize,
        read: usize,
        change: impl FnOnce(&cuda_await::Submission, &mut Self) -> cuda_await::Result<()>,
    ) {
        self.submit_to(&self.queues[queue].clone(), read, change);
    }

    fn submit_to(
        &mut self,
        queue: &cuda_await::Queue,
        read: usize,
        change: impl FnOnce(&cuda_await::Submission, &mut Self) -> cuda_await::Result<()>,
    ) {
        let submitted = queue.try_submit(|s| {
            self.tokens += 1;
            let token = s.own(self.drops.token()).1;
            change(s, self)?;
            let buffer = &self.buffers[read];
            Ok((self.rig.kernels.sum(s, buffer, buffer.len())?, token))
        });
        let future = self.check(submitted);
        self.futures
            .extend(future.map(|future| (future, self.model[read].iter().sum())));
    }

    async fn take(&mut self, step: Step) {
        match step {
            Step::Add {
                queue,
                buffer,
                amount,
            } => self.submit(queue, buffer, |s, world| {
                let values = &mut world.buffers[buffer];
                let model = &mut world.model[buffer];
                model.iter_mut().for_each(|value| *value += amount);
                world.rig.kernels.add(s, values, model.len(), amount)
            }),
            Step::Copy { queue, from } => self.submit(queue, from, |s, world| {
                let to = (from + 1) % BUFFERS;
                world.model[to][0] = world.model[from][0];
                let [from, to] = world.buffers.get_disjoint_mut([from, to]).unwrap();
                s.copy(&from.slice(..1)?, &mut to.slice_mut(..1)?)
            }),
            Step::Replace {
                queue,
                buffer,
                len,
                adopted,
            } => self.submit_charged(queue, buffer, |s, world| {
                let mut new = s.alloc_zeroed(len)?;
                if adopted {
                    world.tokens += 1;
                    let address = new.address();
                    let owner = (new, world.drops.token());
                    // SAFETY: the owner has the elements. The fill orders later uses after its own.
                    new = unsafe { world.rig.gpu.adopt_raw_memory(address, len, owner) }?;
                    s.fill(&mut new, 0)?;
                }
                (world.buffers[buffer], world.model[buffer]) = (new, vec![0; len]);
                Ok(())
            }),
            Step::ThroughHost {
                queue,
                buffer,
                bulk,
                adopted,
            } => {
                let len = self.model[buffer].len();
                let taken = self.queues[queue].host_buffer(if bulk { 1 << 18 } else { len });
                let Some(mut host) = self.check(promptly(taken).await) else {
                    return;
                };
                if adopted && !self.faulted {
                    self.tokens += 1;
                    let (start, len) = (host.try_write().unwrap().as_mut_ptr(), host.len());
                    let owner = (host, self.drops.token());
                    // SAFETY: the owner has the elements, and nothing else uses them.
                    host =
                        unsafe { self.rig.gpu.adopt_raw_host_memory(start, len, owner) }.unwrap();
                }
                self.submit(queue, buffer, |s, world| {
                    let values = &mut world.buffers[buffer];
                    s.copy(values, &mut host.slice_mut(..len)?)?;
                    s.fill(values, u32::MAX)?;
                    if bulk {
                        s.copy(&s.upload(&host)?, &mut host)?;
                    }
                    s.copy(&host.slice(..len)?, values)
                });
            }
            Step::Split(buffer) => {
                let next = (buffer + 1) % BUFFERS;
                let half = self.model[buffer].len() / 2;
                if half > 0 {
                    self.buffers[next] = self.buffers[buffer].split_off(half).unwrap();
                    self.model[next] = self.model[buffer].split_off(half);
                }
            }
            Step::CopyWithin { queue, buffer } => self.submit(queue, buffer, |s, world| {
                let half = world.model[buffer].len() / 2;
                world.model[buffer].copy_within(..half, half);
                let mut bytes = world.buffers[buffer].slice_mut(..)?.cast::<u8>()?;
                s.copy_within(&mut bytes, ..4 * half, 4 * half)
            }),
            Step::AddToHalves { queue, buffer } => self.submit(queue, buffer, |s, world| {
                let half = world.model[buffer].len() / 2;
                let views = <[_; 2]>::from(world.buffers[buffer].split_at_mut(half)?);
                let models = <[_; 2]>::from(world.model[buffer].split_at_mut(half));
                let halves = views.into_iter().zip(models).zip(1..);
                for ((mut view, model), amount) in halves.filter(|it| !it.0.1.is_empty()) {
                    model.iter_mut().for_each(|value| *value += amount);
                    world.rig.kernels.add(s, &mut view, model.len(), amount)?;
                }
                Ok(())
            }),
            Step::Scratch(queue) => self.submit_charged(queue, 0, |s, _| {
                s.fill(&mut s.alloc_zeroed(LENGTHS[3])?, u32::MAX)
            }),
            Step::Unordered(queue) => self.submit(queue, 0, |s, world| {
                world.cache_model[queue] += 1;
                // SAFETY: each queue has its own element, which is read only after all work.
                let mut cache = unsafe { world.cache.unordered() };
                world
                    .rig
                    .kernels
                    .add(s, &mut cache.slice_mut(queue..=queue)?, 1, 1)
            }),
            Step::Collective => {
                let mut target = None;
                self.submit(PARTITIONED, 0, |s, _| {
                    s.alloc_zeroed(LENGTHS[3]).map(|it| target = Some(it))
                });
                if let (Some(mut target), Some(communicator)) = (target, &self.communicator) {
                    drop(communicator.all_gather(&self.ours, &mut target));
                    self.kept.push((target, OURS));
                }
            }
            Step::Charge { queue, len } => self.charge(queue, len),
            Step::Uncharge(queue) => self.charged[queue] = None,
            Step::Chain { queue, future } => {
                let Some((future, expected)) = self.pick(future) else {
                    return;
                };
                let chained = self.queues[queue].try_submit(|s| {
                    let (mut slot, token) = s.chain(future)?;
                    self.rig.kernels.add(s, &mut slot, 1, 1000)?;
                    Ok((slot, token))
                });
                let future = self.check(chained);
                self.futures
                    .extend(future.map(|future| (future, expected + 1000)));
            }
            Step::Closure { queue, commands } => self.submit_charged(queue, 0, |s, world| {
                let kept = world.run_commands(s, &commands, false)?;
                world.kept.extend(kept);
                Ok(())
            }),
            Step::Capture {
                commands,
                while_held,
            } => self.capture(&commands, while_held).await,
            Step::Replay { queue, graph } => self.replay(queue, graph),
            Step::DropGraph(graph) => self.drop_graph(graph),
            Step::DropKept(buffer) => {
                if let Some(index) = buffer.checked_rem(self.kept.len()) {
                    self.kept.swap_remove(index);
                }
            }
            Step::Poll(future) => {
                let Some((mut future, expected)) = self.pick(future) else {
                    return;
                };
                match futures::poll!(&mut future) {
                    std::task::Poll::Ready(outcome) => self.expect(outcome, expected),
                    std::task::Poll::Pending => self.futures.push((future, expected)),
                }
            }
            Step::Cancel(future) => drop(self.pick(future)),
            Step::Forget(future) => {
                let future = self.pick(future);
                self.forgotten.extend(future);
            }
            Step::Hold(queue) => self.holds[queue] = Some(self.rig.sim().hold(&self.queues[queue])),
            Step::LetOneThrough(queue) => self.holds[queue].iter().for_each(|hold| hold.step()),
            Step::Release(queue) => self.holds[queue] = None,
            Step::Exclusive { queue, buffer } => self.add_exclusively(queue, buffer).await,
            Step::Channel(queue) => self.open_channel(queue).await,
            Step::Settle => self.rig.settle().await,
            Step::Fault => {
                self.faulted = true;
                self.rig.fault();
            }
        }
    }

    fn expect(&self, outcome: cuda_await::Result<(u32, Token)>, expected: u32) {
        assert!(
            self.check(outcome)
                .is_none_or(|(value, _)| value == expected)
        );
    }
}

async fn run(program: Vec<Step>, policy: WaitPolicy) {
    let rig = Rig::simulated(Gpu::builder().room(40).wait_policy(policy)).await;
    let mut queues = Vec::new();
    let mut buffers = Vec::new();
    let (partition, _) = rig.gpu.partition(8).await.unwrap();
    let high = rig.gpu.queue_builder().priority(Priority::High);
    // `PARTITIONED` is the last.
    for builder in [high, rig.gpu.queue_builder(), partition.queue_builder()] {
        queues.push(builder.room(20).create().await.unwrap());
    }
    for _ in 0..BUFFERS {
        buffers.push(rig.queue.upload(&[0; 8]).await.unwrap());
    }
    let peer = rig.another_gpu().await.queue().await.unwrap();
    let mut communicator = None;
    if program.iter().any(|step| matches!(step, Step::Collective)) {
        let id = Id::new(&rig.gpu).await.unwrap();
        communicator = Some(
            Communicator::join(&queues[PARTITIONED], id, 0, 1)
                .await
                .unwrap(),
        );
    }
    let mut world = World {
        communicator,
        ours: rig.queue.upload(&[OURS; LENGTHS[3]]).await.unwrap(),
        theirs: peer.upload(&[THEIRS; LENGTHS[3]]).await.unwrap(),
        graphs: Vec::new(),
        kept: Kept::new(),
        cache: rig.queue.upload(&[0; QUEUES]).await.unwrap(),
        cache_model: [0; QUEUES],
        budget: rig.gpu.memory_budget(budgets::LIMIT).unwrap(),
        charged: Default::default(),
        rig,
        queues,
        holds: Default::default(),
        buffers,
        model: std::array::from_fn(|_| vec![0; 8]),
        futures: Vec::new(),
        forgotten: Vec::new(),
        drops: Drops::default(),
        tokens: 0,
        faulted: false,
    };
    for step in program {
        world.take(step).await;
        world.check_budget();
    }

    world.holds = Default::default();
    if let Some(communicator) = world.communicator.take() {
        world.check(promptly(communicator.close()).await);
    }
    for (future, expected) in std::mem::take(&mut world.futures) {
        world.expect(promptly(future).await, expected);
    }
    // All work ends although the forgotten futures are neither polled nor dropped.
    eventually(0, || world.rig.gpu.stats().in_flight).await;
    for (future, expected) in std::mem::take(&mut world.forgotten) {
        world.expect(promptly(future).await, expected);
    }
    let cache = (&world.cache, &world.cache_model.to_vec());
    for (buffer, expected) in world.buffers.iter().zip(&world.model).chain([cache]) {
        let values = world.check(promptly(world.rig.queue.download(buffer)).await);
        assert!(values.is_none_or(|values| values == *expected));
    }
    while !world.graphs.is_empty() {
        world.drop_graph(0);
    }
    for (buffer, expected) in std::mem::take(&mut world.kept) {
        let values = world.check(promptly(world.rig.queue.download(&buffer)).await);
        assert!(values.is_none_or(|values| values == vec![expected; buffer.len()]));
    }
    world.buffers.clear();
    world.charged = Default::default();
    world.rig.settle().await;
    // A value that a fault has leaked may own a buffer.
    assert!(world.faulted || world.budget.stats().used == 0);
    let leaked = world.rig.gpu.stats().leaked_values;
    assert_eq!(world.drops.count() + leaked, world.tokens);
    assert!(world.faulted || leaked == 0);
    let constant = size_of::<u32>() * (world.cache.len() + world.ours.len());
    assert!(world.faulted || world.rig.gpu.stats().device_bytes == constant);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn results_are_right_and_payloads_drop_once_or_are_counted(
        program in prop::collection::vec(step(), 0..80),
        policy in prop::sample::select(&[WaitPolicy::Adaptive, WaitPolicy::Reactor][..]),
    ) {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(run(program, policy));
    }
}
