//! What a seed decides before its program starts.

use std::fmt;

use cuda_await::{Gpu, GpuBuilder, WaitPolicy};
use fastrand::Rng;

use super::operations::{Class, OPERATIONS, Operation};

/// Opening takes longer than most programs, so this many seeds in a row share a `Gpu`.
const SEEDS_PER_GPU: u64 = 5;

/// A device has 8 hardware queues of 1,021 commands. Once more streams than that are busy they
/// share them, and room no longer keeps a launch from blocking. Each load avoids that in one way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// At most 6 queues, all held, and filled to their limits.
    Heavy,
    /// Up to 64 queues, most of them held, whose work together fits in one hardware queue.
    Light,
}

impl Load {
    fn of(seed: u64) -> Self {
        match seed / SEEDS_PER_GPU % 3 {
            1 => Self::Light,
            _ => Self::Heavy,
        }
    }

    /// The most commands that one closure or graph should have, if a heavy load allows `heavy`.
    pub fn at_most(self, heavy: usize) -> usize {
        match self {
            Self::Heavy => heavy,
            Self::Light => heavy.min(8),
        }
    }
}

/// The settings of the `Gpu` that `seed` runs on.
pub fn builder(seed: u64) -> GpuBuilder {
    use WaitPolicy::{Adaptive, Reactor, Sleep, Spin};
    let mut rng = Rng::with_seed(seed / SEEDS_PER_GPU);
    let room = match Load::of(seed) {
        Load::Heavy => pick(&mut rng, &[2048, 4096, 4096]),
        Load::Light => 512,
    };
    let policy = pick(&mut rng, &[Adaptive, Reactor, Sleep, Spin]);
    Gpu::builder().room(room).wait_policy(policy)
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// A size from 1 to `most`. It is `most` one time in three, and otherwise of any magnitude.
pub fn size(rng: &mut Rng, most: usize) -> usize {
    match rng.u8(..3) {
        0 => most,
        _ => (most as f64).powf(rng.f64()).round() as usize,
    }
}

pub struct Plan {
    pub seed: u64,
    pub load: Load,
    /// The program ends with calls that take the driver's lock. What they leave to the background,
    /// such as unloading a module, could stall the next program, so it is the last on its `Gpu`.
    pub locks_driver: bool,
    /// The room of each queue.
    pub rooms: Vec<usize>,
    /// Whether `Gpu::run` and `Gpu::submit` are used, which adds four queues.
    pub uses_pool: bool,
    /// Each operation, with a seed of its own, so that skipping one does not change the others.
    pub steps: Vec<(&'static Operation, u64)>,
    /// For the rest of the set-up, and for the order of polls.
    pub rng: Rng,
}

impl Plan {
    pub fn new(seed: u64, skipped: &[&Operation]) -> Self {
        let mut rng = Rng::with_seed(seed);
        let load = Load::of(seed);
        let uses_pool = rng.u8(..4) == 0;
        let most_queues = match load {
            Load::Heavy if uses_pool => 2,
            Load::Heavy => 6,
            Load::Light => 64,
        };
        let rooms = (0..size(&mut rng, most_queues))
            .map(|_| pick(&mut rng, &[2, 16, 128, 128, 512, 512, 512, 512]))
            .collect();

        // Once the queues are full, later operations only wait. So a program uses just a few kinds,
        // and each kind has its turn at going first.
        let (locking, others): (Vec<_>, Vec<_>) = OPERATIONS
            .iter()
            .partition(|operation| operation.class == Class::LocksDriver);
        let turn = (seed / SEEDS_PER_GPU) as usize;
        let mut kinds = vec![others[(seed as usize - turn) % others.len()]];
        kinds.extend(others.iter().filter(|_| rng.u8(..4) == 0));
        let mut steps = vec![kinds[0]];
        steps.extend((0..rng.usize(10..80)).map(|_| pick(&mut rng, &kinds)));

        let locks_driver = seed % SEEDS_PER_GPU == SEEDS_PER_GPU - 1;
        if locks_driver {
            // Early, while there is still room, and then every other operation behind it.
            steps.truncate(rng.usize(1..10));
            steps.push(locking[turn % locking.len()]);
            let mut behind = others;
            // Four such programs in a row have every locking operation between them.
            behind.extend(locking.iter().skip(turn % 4).step_by(4));
            rng.shuffle(&mut behind);
            steps.extend(behind);
        }
        let mut steps: Vec<_> = steps.into_iter().map(|step| (step, rng.u64(..))).collect();
        steps.retain(|(step, _)| skipped.iter().all(|other| other.name != step.name));
        Self {
            seed,
            load,
            locks_driver,
            rooms,
            uses_pool,
            steps,
            rng,
        }
    }

    pub fn has(&self, operation: &str) -> bool {
        self.steps.iter().any(|(step, _)| step.name == operation)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seed = self.seed;
        let load = self.load;
        let queues = self.rooms.len();
        let pool = if self.uses_pool { " and the pool" } else { "" };
        write!(f, "seed {seed} ({load:?}, queues: {queues}{pool})")
    }
}
