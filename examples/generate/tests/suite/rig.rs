//! An engine on a simulator of its own.

use cuda_await::Gpu;
use cuda_await::sim::{Hold, Simulator};
use futures::FutureExt;
use generate::{Completion, Engine, Settings, twins};
use tokio::task::{JoinHandle, unconstrained, yield_now};

use crate::tiny::{Tiny, prompt};

pub const BLOCKS: usize = 16;
pub const SETTINGS: Settings = Settings {
    decode_multiprocessors: None,
    batch: 6,
    chunk: 7,
    cache_tokens: 16 * BLOCKS,
    backlog: 64,
};

pub struct Rig {
    pub model: Tiny,
    pub engine: Engine,
    pub scheduler: JoinHandle<cuda_await::Result<()>>,
    pub simulator: Simulator,
}

/// A completion, with the prompt to check it against.
pub struct Asked {
    prompt: Vec<u32>,
    max_tokens: usize,
    pub completion: Completion,
}

impl Rig {
    pub async fn new(model: Tiny, settings: Settings) -> Self {
        let simulator = twins::simulator();
        let folder = model.save();
        let gpu = Gpu::simulated(&simulator).await.unwrap();
        let (engine, scheduler) = Engine::start(&gpu, folder.path(), settings).await.unwrap();
        // Work left over from loading would use up the steps of a hold.
        simulator.settled().await;
        Self {
            model,
            engine,
            scheduler: tokio::spawn(scheduler),
            simulator,
        }
    }

    pub fn ask(&self, seed: u64, len: usize, max_tokens: usize) -> Asked {
        let prompt = prompt(seed, len);
        Asked {
            completion: self.engine.complete(prompt.clone(), max_tokens).unwrap(),
            prompt,
            max_tokens,
        }
    }

    /// Waits for the whole answer, and checks it against the reference.
    pub async fn finish(&self, mut asked: Asked) {
        asked.completion.text().await.unwrap();
        assert_eq!(asked.completion.tokens.len(), asked.max_tokens);
        self.model.check(&asked.prompt, &asked.completion.tokens);
    }

    /// The passes that have been submitted, on both queues.
    pub fn passes(&self) -> u64 {
        *self.simulator.calls().get("cuGraphLaunch").unwrap_or(&0)
    }

    /// Lets the device and the scheduler take turns until neither has more to do. Between two
    /// passes, the scheduler may need a turn each for a result, a host buffer and a submission.
    pub async fn settle(&self) {
        let mut quiet_turns = 0;
        while quiet_turns < 4 {
            let before = self.passes();
            self.simulator.settled().await;
            yield_now().await;
            quiet_turns += 1;
            if self.passes() != before {
                quiet_turns = 0;
            }
        }
    }

    /// Runs `count` passes, oldest first.
    pub async fn step(&self, hold: &Hold, count: usize) {
        self.settle().await;
        for _ in 0..count {
            hold.step();
            self.settle().await;
        }
    }
}

impl Asked {
    /// Counts the tokens so far, without waiting.
    pub fn arrived(&mut self) -> usize {
        _ = unconstrained(self.completion.text()).now_or_never();
        self.completion.tokens.len()
    }

    /// Waits for at least `count` tokens, checks them, and leaves.
    pub async fn leave_after(mut self, count: usize, model: &Tiny) {
        while self.completion.tokens.len() < count {
            self.completion.next().await.unwrap().unwrap();
        }
        model.check(&self.prompt, &self.completion.tokens);
    }
}
