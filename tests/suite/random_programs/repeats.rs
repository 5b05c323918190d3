//! Closures that repeat with small changes, with chains on and off. These also run on a GPU.

use cuda_await::{DeviceBuffer, DownloadVec, Gpu, Result, Submission};
use fastrand::Rng;
use futures::future::try_join_all;

use crate::rig::*;

const BUFFERS: usize = 3;
const LEN: usize = 600;

/// It works on the first `len` elements of its buffer.
#[derive(Clone, Copy)]
struct Command {
    action: Action,
    buffer: usize,
    len: usize,
    value: u32,
}

#[derive(Clone, Copy)]
enum Action {
    Add,
    Fill,
    CopyToNext,
    Upload,
    /// Replaces the buffer with a new one that is not zeroed, and a copy of it.
    Move,
    /// Replaces the buffer with zeros.
    Renew,
    /// It ends a chain.
    Time,
}

fn draw(rng: &mut Rng) -> Command {
    use Action::*;
    let actions = [
        Add, Add, Add, Add, Add, Add, Add, Add, Fill, CopyToNext, CopyToNext, Upload, Move, Renew,
        Time,
    ];
    Command {
        action: rng.choice(actions).unwrap(),
        buffer: rng.usize(..BUFFERS),
        len: rng.usize(1..=LEN),
        value: rng.u32(..1000),
    }
}

fn change(commands: &mut Vec<Command>, rng: &mut Rng) {
    let (index, new) = (rng.usize(..commands.len()), draw(rng));
    match rng.u32(..12) {
        0 => commands[index].value = new.value,
        1 => commands[index].len = new.len,
        2 => commands[index].buffer = new.buffer,
        3 => commands[index] = new,
        4 => commands.insert(index, new),
        5 if commands.len() > 1 => _ = commands.remove(index),
        6 => commands.iter_mut().for_each(|it| it.len = new.len),
        _ => {}
    }
}

impl Command {
    fn enqueue(self, rig: &Rig, s: &Submission, buffers: &mut [DeviceBuffer<u32>]) -> Result<()> {
        let Self {
            action,
            buffer,
            len,
            value,
        } = self;
        let [this, next] = buffers
            .get_disjoint_mut([buffer, (buffer + 1) % BUFFERS])
            .unwrap();
        match action {
            Action::Add => rig.kernels.add(s, &mut this.slice_mut(..len)?, len, value),
            Action::Fill => s.fill(&mut this.slice_mut(..len)?, value),
            Action::CopyToNext => s.copy(&this.slice(..len)?, &mut next.slice_mut(..len)?),
            Action::Upload => s.copy(&s.upload(&vec![value; len])?, &mut this.slice_mut(..len)?),
            Action::Move => {
                // SAFETY: the copy writes all of it.
                let mut new = unsafe { s.alloc_uninit(LEN) }?;
                s.copy(this, &mut new).map(|()| *this = new)
            }
            Action::Renew => s.alloc_zeroed(LEN).map(|new| *this = new),
            Action::Time => s.time().map(drop),
        }
    }

    fn apply(self, model: &mut [Vec<u32>]) {
        let Self {
            action,
            buffer,
            len,
            value,
        } = self;
        let [this, next] = model
            .get_disjoint_mut([buffer, (buffer + 1) % BUFFERS])
            .unwrap();
        match action {
            Action::Add => this[..len].iter_mut().for_each(|it| *it += value),
            Action::Fill | Action::Upload => this[..len].fill(value),
            Action::CopyToNext => next[..len].copy_from_slice(&this[..len]),
            Action::Renew => this.fill(0),
            Action::Move | Action::Time => {}
        }
    }
}

/// A few kinds of closure share two queues and all buffers, with several in flight. Returns how many
/// commands went in chains.
async fn run(rig: &Rig, seed: u64) -> Result<u64> {
    let mut rng = Rng::with_seed(seed);
    let queues = [rig.another_queue().await, rig.high_queue().await];
    let zeros = (0..BUFFERS).map(|_| rig.queue.alloc_zeroed(LEN));
    let mut buffers = try_join_all(zeros).await?;
    let mut model = vec![vec![0; LEN]; BUFFERS];
    let mut kinds = [4, 12, 70].map(|most| {
        (0..rng.usize(1..most))
            .map(|_| draw(&mut rng))
            .collect::<Vec<_>>()
    });
    let mut in_flight = Vec::new();
    for round in 0..120 {
        let commands = &mut kinds[rng.usize(..3)];
        change(commands, &mut rng);
        commands.iter().for_each(|it| it.apply(&mut model));
        let work = queues[usize::from(rng.u32(..4) == 0)].submit(|s| {
            commands
                .iter()
                .try_for_each(|it| it.enqueue(rig, s, &mut buffers))?;
            buffers
                .iter()
                .map(|it| s.download_vec(it))
                .collect::<Result<Vec<DownloadVec<_>>>>()
        });
        in_flight.push((work.await?, model.clone()));
        match rng.u32(..6) {
            0 => drop(in_flight.pop()),
            1 | 2 if round < 119 => continue,
            _ => {}
        }
        for (work, expected) in in_flight.drain(..) {
            assert!(work.await? == expected, "seed {seed}, round {round}");
        }
    }
    Ok(queues.iter().map(|it| it.stats().chained).sum())
}

#[tokio::test]
async fn results_are_the_same_with_chains_on_and_off() -> Result<()> {
    for are_on in [true, false] {
        let rig = Rig::with(Gpu::builder().chains(are_on)).await;
        let mut chained = 0;
        for seed in 0..if on_gpu() { 60 } else { 10 } {
            chained += run(&rig, seed).await?;
        }
        assert_eq!(chained > 0, are_on);
        rig.assert_usable().await?;
    }
    Ok(())
}
