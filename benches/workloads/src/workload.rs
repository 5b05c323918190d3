//! The table of workloads.

use std::time::Duration;

use crate::bridge::STREAMS;
use crate::durations::Durations::{self, *};
use crate::durations::{MS, US};
use crate::neighbours::Load;
use crate::requests::{Form, Requests};
use crate::runtime::Host;
use crate::way::Way::{self, *};

pub struct Workload {
    pub name: &'static str,
    pub job: Job,
    /// The ways for which it means something.
    pub ways: &'static [Way],
    pub host: Host,
    /// Whether to measure how long other tasks wait for a worker. The probe itself costs CPU.
    pub bystander: bool,
    /// Whether it means something on the simulator, where most kernels take no time.
    pub on_simulator: bool,
}

#[derive(Clone, Copy)]
pub enum Job {
    Launches(Launches),
    Requests(Requests),
    /// Each of 24 streams has one closure of 16 kernels, of 2 ms and one block.
    Wide {
        rounds: usize,
    },
    /// One task runs closures of ten thousand kinds.
    Kinds {
        rounds: usize,
    },
    /// A kernel writes one `u32`, which the task receives.
    Scalar {
        rounds: usize,
    },
    /// Copies of 64 MiB.
    Copies {
        route: Route,
        rounds: usize,
    },
    /// Transfers of 256 MiB or 1 GiB.
    Moves {
        what: Move,
        rounds: usize,
    },
    /// 300 tensors of a cached file, 1 GiB in all, are allocated and read together.
    Checkpoint {
        rounds: usize,
    },
    /// Batches of a 1 ms kernel that fills the device, alone and then beside scattered downloads.
    BesideScatter {
        rounds: usize,
    },
    /// A kernel sends items, or checks a stop token.
    Running {
        what: Running,
        rounds: usize,
    },
    /// A small request of high priority is started every 2 ms, beside a batch of normal priority.
    Urgent {
        beside: Batch,
        requests: usize,
    },
    /// This many tasks wait at once.
    Waiters {
        tasks: usize,
    },
    /// Nothing happens.
    Idle,
}

/// Each task launches a spinning kernel, awaits it, and repeats.
#[derive(Clone, Copy)]
pub struct Launches {
    pub tasks: usize,
    pub streams: usize,
    pub durations: Durations,
    pub rounds: usize,
    /// What other tasks do on the same workers meanwhile.
    pub load: Option<Load>,
}

/// Between the device and which kind of host memory a copy goes, and which way.
#[derive(Clone, Copy)]
pub enum Route {
    PinnedUp,
    PinnedDown,
    SliceUp,
    SliceDown,
}

#[derive(Clone, Copy)]
pub enum Move {
    /// 1 GiB in a `Vec` that the call takes and gives back. `blocking` makes a pageable copy.
    OwnedUp,
    OwnedDown,
    /// 1 GiB from a cached file. `blocking` reads 64 MiB at a time and copies that.
    FileUp,
    /// 16,384 shuffled blocks of 16 KiB, in one call. `blocking` makes one pinned copy of 256 MiB.
    ScatterUp,
    ScatterDown,
    /// 256 MiB of an `f64`. `blocking` runs a plain kernel.
    Fill,
}

#[derive(Clone, Copy)]
pub enum Running {
    /// A 20 ms kernel sends one item after 2 ms.
    FirstItem,
    /// 1,024 threads each send an item of 16 bytes in each round.
    Items,
    /// A long kernel fills the device and checks every 10 µs, while eight other queues are busy.
    /// The delay is from dropping its future until its queue's fence resolves.
    Stop,
    /// A 20 ms kernel fills the device and checks every 100 µs, or not at all.
    TokenCost,
}

/// What runs beside urgent requests.
#[derive(Clone, Copy, PartialEq)]
pub enum Batch {
    Idle,
    /// 24 queues are kept full of 2 ms kernels of one block.
    Queues,
    /// 4 queues with room for 512 are kept full of them, which takes all of the device's room.
    Room,
    /// One queue uploads and one downloads 256 MiB of pinned memory, four copies deep.
    Copies,
    /// Eight tasks each read 256 MiB from a cached file, again and again.
    Transfers,
    /// Eight tasks each repeat: take 250 MiB of the 1 GiB of pinned memory, and hold it for a 50 ms
    /// kernel.
    Pinned,
    /// One queue is kept 250 ms deep, and a new kernel is compiled, run and dropped every 500 ms.
    Compile,
    /// 20 ms kernels fill the device, in blocks of 200 µs.
    Full,
    /// The same in blocks of 2 ms. This crate gives each side a partition.
    Blocks,
}

#[rustfmt::skip]
mod ways {
    use super::*;

    pub const EVERY: &[Way] = &[
        Ours, OursWhen, OursPoller, OursSpin, OursSleep,
        Blocking, SpawnBlocking, SleepingThread, HostFunc, CudaAsync,
    ];
    pub const RIVALS: &[Way] = &[Ours, Blocking, SpawnBlocking, SleepingThread, HostFunc, CudaAsync];
    /// Only a way that predicts can be surprised; the other two are for scale.
    pub const SURPRISE: &[Way] = &[Ours, OursSleep, CudaAsync];
    pub const MIXES: &[Way] = &[Ours, OursPoller, OursSpin, CudaAsync];
    pub const POLICIES: &[Way] = &[Ours, OursSpin, OursSleep];
    pub const REQUESTS: &[Way] = &[Ours, Blocking, Cudarc, Graph];
    pub const ALL_REQUESTS: &[Way] = &[Ours, OursUnchained, Blocking, Cudarc, Graph, CudaAsync];
    
pub const PINNED: &[Way] = &[Ours, Blocking];
    pub const SLICE: &[Way] = &[Ours, Blocking, Memcpy];
}

const RANDOM: Durations = Between(0, 4 * MS);

/// One task, with eight kernels on a fixed number of floats.
const REQUEST: Requests = Requests {
    tasks: 1,
    streams: 1,
    kernels: 8,
    rounds: 4000,
    is_ragged: false,
    form: Form::HostBuffer,
    nanos: 0,
    has_products: false,
    pause: None,
};
const RAGGED: Requests = Requests {
    is_ragged: true,
    ..REQUEST
};
const MANY: Requests = Requests {
    tasks: 32,
    streams: STREAMS,
    ..REQUEST
};

/// The workloads of a default run.
#[rustfmt::skip]
pub static STANDARD: &[Workload] = &[
    one_task("empty", Fixed(0), 5000).on_simulator(),
    one_task("100us", Fixed(100 * US), 1500),
    one_task("2ms", Fixed(2 * MS), 300),
    one_task("20ms", Fixed(20 * MS), 20),
    one_task("random", RANDOM, 250),
    one_task("jitter", Between(4 * MS, 6 * MS), 150),
    one_task("surprise", Surprise { long: 20 * MS, after: 10, short: 50 * US }, 5).by(ways::SURPRISE),
    many_tasks("one-queue", 64, 1, Fixed(10 * US), 200),
    many_tasks("eight-queues", 64, STREAMS, Fixed(0), 800).with_bystander().on_simulator(),
    many_tasks("many-workers", 64, STREAMS, Fixed(0), 800).on(Host::SixteenWorkers).on_simulator(),
    many_tasks("busy", 64, STREAMS, Between(0, MS), 100),
    many_tasks("flood", 20_000, STREAMS, Fixed(200 * US), 1).with_bystander().by(ways::RIVALS),
    new("scalar", Job::Scalar { rounds: 5000 }).by(ways::PINNED),
    copies("pinned-up", Route::PinnedUp, 80).by(ways::PINNED),
    copies("pinned-down", Route::PinnedDown, 80).by(ways::PINNED),
    copies("slice-up", Route::SliceUp, 16).with_bystander().by(ways::SLICE),
    copies("slice-down", Route::SliceDown, 16).with_bystander().by(ways::SLICE),
    moves("owned-up", Move::OwnedUp, 3).with_bystander(),
    moves("owned-down", Move::OwnedDown, 3).with_bystander(),
    moves("file-up", Move::FileUp, 3).with_bystander(),
    moves("scatter-up", Move::ScatterUp, 16),
    moves("scatter-down", Move::ScatterDown, 16),
    moves("fill", Move::Fill, 500),
    running("first-item", Running::FirstItem, 60),
    running("items", Running::Items, 65_536),
    running("stop", Running::Stop, 150),
    requests("request-1", Requests { kernels: 1, ..REQUEST }).on_simulator(),
    requests("request-8", REQUEST).by(ways::ALL_REQUESTS).on_simulator(),
    requests("request-40", Requests { kernels: 40, rounds: 2000, ..REQUEST }).on_simulator(),
    requests("request-200", Requests { kernels: 200, rounds: 500, ..REQUEST }),
    requests("request-ragged", Requests { kernels: 40, rounds: 2000, ..RAGGED }),
    requests("request-plain", Requests { form: Form::ThreeAwaits, ..RAGGED }),
    requests("request-vec", Requests { form: Form::PlainClosure, ..RAGGED }),
    requests("request-idle", Requests { pause: Some(Duration::from_millis(2)), rounds: 250, ..RAGGED }),
    requests("request-long", Requests { nanos: 100 * US, rounds: 400, ..REQUEST }),
    requests("request-blas", Requests { kernels: 48, has_products: true, rounds: 800, ..REQUEST }),
    requests("requests-1", Requests { kernels: 1, rounds: 2000, ..MANY }).on_simulator(),
    requests("requests-8", Requests { rounds: 1000, ..MANY }).by(ways::ALL_REQUESTS).on_simulator(),
    requests("requests-40", Requests { kernels: 40, rounds: 400, ..MANY }),
    requests("requests-ragged", Requests { kernels: 40, rounds: 400, is_ragged: true, ..MANY }),
    new("wide", Job::Wide { rounds: 10 }).by(ways::REQUESTS),
urgent("urgent-idle", Batch::Idle),
    urgent("urgent-queues", Batch::Queues),
    urgent("urgent-room", Batch::Room),
    urgent("urgent-copies", Batch::Copies),
    urgent("urgent-transfers", Batch::Transfers),
    urgent("urgent-pinned", Batch::Pinned),
    urgent("urgent-compile", Batch::Compile),
    urgent("urgent-full", Batch::Full),
urgent("urgent-blocks", Batch::Blocks),
];

/// The workloads that run only on request.
#[rustfmt::skip]
pub static EXTRA: &[Workload] = &[
    one_task("drift", Drift { low: 500 * US, high: 3 * MS, period: 150 }, 300),
    one_task("mixed", Mixed { main: 100 * US, other: 3 * MS }, 300),
    one_task("gaps", Gaps { kernel: 2 * MS, gap: 20 * MS }, 25),
    one_task("current-thread", Fixed(2 * MS), 200).on(Host::CurrentThread),
    one_task("two-cores", Fixed(2 * MS), 200).on(Host::TwoCores),
    many_tasks("two-cores-queues", 64, STREAMS, Fixed(0), 300).on(Host::TwoCores).with_bystander().on_simulator(),
    new("waiters-20k", Job::Waiters { tasks: 20_000 }).by(&[Ours]).on_simulator(),
    new("waiters-200k", Job::Waiters { tasks: 200_000 }).by(&[Ours]).on_simulator(),
    new("checkpoint", Job::Checkpoint { rounds: 3 }).by(&[Ours]),
    new("beside-scatter", Job::BesideScatter { rounds: 9 }).by(&[Ours]),
    new("kinds", Job::Kinds { rounds: 20_000 }).by(&[Ours, OursUnchained]),
running("token-cost", Running::TokenCost, 20),
    
    new("idle", Job::Idle).by(ways::POLICIES).on_simulator(),
];

/// Hosts and durations that a wait policy tuned to the standard workloads might handle badly. They
/// too run only on request.
#[rustfmt::skip]
pub static MIXES: &[Workload] = &[
    mix("one-worker", RANDOM, 250).on(Host::OneWorker),
    mix("one-core", RANDOM, 250).on(Host::OneCore),
    mix("busy-workers", RANDOM, 250).beside(Load::Full),
    mix("busy-steady", Fixed(2 * MS), 250).beside(Load::Full),
    mix("busy-short", Between(100 * US, 300 * US), 1000).beside(Load::Full),
    mix("busy-uneven", RANDOM, 250).beside(Load::Uneven),
    mix("loaded-workers", RANDOM, 250).beside(Load::Half),
    mix("loaded-steady", Fixed(2 * MS), 250).beside(Load::Half),
    mix("bimodal", Either(100 * US, 3 * MS), 300),
    mix("rarely-short", RarelyShort { usual: 2 * MS, one_in: 25 }, 500),
    mix("long-tail", LongTail { least: 500 * US, most: 20 * MS }, 400),
    mix("short-jitter", Between(100 * US, 300 * US), 1500),
    mix("random-gaps", RandomGaps { kernel: 2 * MS, longest_gap: 10 * MS }, 100),
];

pub fn all() -> impl Iterator<Item = &'static Workload> {
    STANDARD.iter().chain(EXTRA).chain(MIXES)
}

/// The workloads that `filters` name, in the table's order. A filter is a whole name, or what comes
/// before a hyphen in one: `slice` means `slice-up` and `slice-down`. One of the [`MIXES`] needs
/// its whole name, so that `random` does not bring in `random-gaps`; `mixes` means them all.
pub fn matching(filters: &[String]) -> anyhow::Result<Vec<&'static Workload>> {
    let matches = |workload: &Workload, filter: &str| {
        if MIXES.iter().any(|mix| mix.name == workload.name) {
            return filter == workload.name || filter == "mixes";
        }
        let rest = workload.name.strip_prefix(filter);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    if let Some(unknown) = filters.iter().find(|f| !all().any(|w| matches(w, f))) {
        let names: Vec<_> = all().map(|workload| workload.name).collect();
        anyhow::bail!(
            "no workload `{unknown}`; choose from {}, mixes",
            names.join(", ")
        );
    }
    Ok(all()
        .filter(|w| filters.iter().any(|f| matches(w, f)))
        .collect())
}

/// The workloads with exactly these names, in this order.
pub fn exactly(names: &[String]) -> anyhow::Result<Vec<&'static Workload>> {
    let find = |name: &String| {
        let found = all().find(|workload| workload.name == name);
        found.ok_or_else(|| anyhow::anyhow!("no workload `{name}`"))
    };
    names.iter().map(find).collect()
}

/// `count` times `scale`, rounded up.
pub fn scaled(count: usize, scale: f64) -> usize {
    (count as f64 * scale).ceil() as usize
}

/// The length of the unmeasured run before a measured one, as a share of it.
pub const WARM_UP: f64 = 0.1;

const fn new(name: &'static str, job: Job) -> Workload {
    Workload {
        name,
        job,
        ways: ways::EVERY,
        host: Host::FourWorkers,
        bystander: false,
        on_simulator: false,
    }
}

const fn one_task(name: &'static str, durations: Durations, rounds: usize) -> Workload {
    many_tasks(name, 1, 1, durations, rounds)
}

const fn mix(name: &'static str, durations: Durations, rounds: usize) -> Workload {
    one_task(name, durations, rounds).by(ways::MIXES)
}

const fn many_tasks(
    name: &'static str,
    tasks: usize,
    streams: usize,
    durations: Durations,
    rounds: usize,
) -> Workload {
    let launches = Launches {
        tasks,
        streams,
        durations,
        rounds,
        load: None,
    };
    new(name, Job::Launches(launches))
}

const fn requests(name: &'static str, requests: Requests) -> Workload {
    new(name, Job::Requests(requests)).by(ways::REQUESTS)
}

const fn copies(name: &'static str, route: Route, rounds: usize) -> Workload {
    new(name, Job::Copies { route, rounds })
}

const fn moves(name: &'static str, what: Move, rounds: usize) -> Workload {
    new(name, Job::Moves { what, rounds }).by(ways::PINNED)
}

const fn running(name: &'static str, what: Running, rounds: usize) -> Workload {
    new(name, Job::Running { what, rounds }).by(&[Ours])
}

const fn urgent(name: &'static str, beside: Batch) -> Workload {
    let requests = 1000;
    let job = Job::Urgent { beside, requests };
    new(name, job).by(ways::PINNED).on_simulator()
}

impl Workload {
    const fn by(self, ways: &'static [Way]) -> Self {
        Self { ways, ..self }
    }

    const fn on(self, host: Host) -> Self {
        Self { host, ..self }
    }

    const fn beside(mut self, load: Load) -> Self {
        match &mut self.job {
            Job::Launches(launches) => launches.load = Some(load),
            _ => panic!("only launches can be measured beside other tasks"),
        }
        self
    }

    const fn with_bystander(mut self) -> Self {
        self.bystander = true;
        self
    }

    const fn on_simulator(mut self) -> Self {
        self.on_simulator = true;
        self
    }

    /// Whether both can be measured in one process. Pinning applies to a whole process, and pools
    /// that an earlier workload had grown would hide what a waiter allocates.
    pub fn shares_process_with(&self, other: &Self) -> bool {
        let needs_fresh_heap = |workload: &Self| matches!(workload.job, Job::Waiters { .. });
        self.host.cpus() == other.host.cpus() && !needs_fresh_heap(self) && !needs_fresh_heap(other)
    }
}
