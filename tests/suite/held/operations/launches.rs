//! Kernels and graphs, and each way to run a closure.

use anyhow::{Result, ensure};
use cuda_await::{ByValue, Error, Submission};

use crate::held::kernels::WORDS_4K;
use crate::held::step::{Skipped, Step};
use crate::held::stock::{Device, Known, Stocked};
use crate::held::world::Relay;
use crate::rig::kernels::one;

const MOST_COMMANDS: usize = 488;

/// The places in the driver that a launch takes.
fn places(argument_bytes: usize) -> usize {
    (argument_bytes + 2304).div_ceil(4096)
}

pub async fn run(step: Step) -> Result<()> {
    let kernels = step.kernels.clone();
    let value = step.value();
    let echo = move |s: &Submission| kernels.echo(s, value);
    match step.pooled {
        true => step.expect(step.gpu.run(echo), value),
        false => step.expect(step.queue.run(echo).label("echo"), value),
    }
    Ok(())
}

pub async fn add<B: Stocked>(step: Step) -> Result<()> {
    let Known { mut buffer, value } = step.take::<B>()?;
    let added = step.submit(|s| step.kernels.add(s, &mut buffer, step.len, 1));
    step.expect(added.await?, ());
    step.put(buffer, value + 1);
    Ok(())
}

/// Up to as many commands as a closure may have: a fill, and launches.
pub async fn long_closure(step: Step) -> Result<()> {
    let commands = step.size(step.load.at_most(MOST_COMMANDS), 1.0);
    let mut buffer = step.take::<Device>()?.buffer;
    let value = step.value();
    let added = step.submit(|s| {
        s.fill(&mut buffer, value)?;
        (1..commands).try_for_each(|_| step.kernels.add(s, &mut buffer, step.len, 1))
    });
    step.expect(added.await?, ());
    step.put(buffer, value + commands as u32 - 1);
    Ok(())
}

/// Up to as many commands as a closure may ask for.
pub async fn room(step: Step) -> Result<()> {
    let commands = step.size(step.load.at_most(1000), 1.0);
    let value = step.value();
    let work = |s: &Submission| {
        (1..commands).try_for_each(|_| step.kernels.empty(s))?;
        step.kernels.echo(s, value)
    };
    let submitted = match step.pooled {
        true => step.gpu.submit(work),
        false => step.queue.submit(work),
    };
    step.expect(submitted.room(commands).await?, value);
    Ok(())
}

pub async fn cooperative(step: Step) -> Result<()> {
    let store = &step.kernels.store;
    let value = step.value();
    let launched = step.submit(|s| {
        let mut slot = s.slot::<u32>()?;
        // SAFETY: it writes one `u32`.
        unsafe { s.launch(store, one().cooperative(), (&mut slot, value)) }.map(|()| slot)
    });
    step.expect(launched.await?, value);
    Ok(())
}

pub async fn large_arguments<const WORDS: usize>(step: Step) -> Result<()> {
    let kernel = match WORDS {
        WORDS_4K => &step.demanding.last_of_4k,
        _ => &step.demanding.last_of_32k,
    };
    let each = places(8 + 4 * WORDS);
    let value = step.value();
    let most = if step.one_in(4) { MOST_COMMANDS } else { 1 };
    let launches = step.size(step.load.at_most(most), each as f64);
    let launched = step.submit_large(launches * each, |s| {
        let mut slot = s.slot::<u32>()?;
        let words = ByValue([value; WORDS]);
        for _ in 0..launches {
            // SAFETY: it takes that many words, and writes one `u32`.
            unsafe { s.launch(kernel, one(), (&mut slot, words)) }?;
        }
        Ok(slot)
    });
    step.expect(launched.await?, value);
    Ok(())
}

pub async fn large_stack(step: Step) -> Result<()> {
    let kernel = &step.demanding.stacks[step.below(2)];
    let value = step.value();
    let launched = step.submit(|s| {
        let mut slot = s.slot::<u32>()?;
        // SAFETY: it writes one `u32`.
        unsafe { s.launch(kernel, one(), (&mut slot, value)) }.map(|()| slot)
    });
    step.expect(launched.await?, value);
    Ok(())
}

pub async fn replay(step: Step) -> Result<()> {
    let counting = &step.counting;
    let graph = counting.graph.borrow().clone().ok_or(Skipped)?;
    ensure!(step.budget.get() > 0.0, Skipped);
    let most = if step.one_in(8) { 64 } else { 1 };
    let times = step.size(step.load.at_most(most), counting.nodes as f64 / 2.0);
    // No node takes more than two places, and nor does the graph itself.
    let replayed = step.submit_large(times * 2 * (counting.nodes + 1), |s| {
        let count = |()| counting.replays.update(|replays| replays + 1);
        (0..times).try_for_each(|_| s.replay(&graph).map(count))
    });
    step.expect(replayed.await?, ());
    Ok(())
}

pub async fn replay_with(step: Step) -> Result<()> {
    let mut relay = step.relay.take().ok_or(Skipped)?;
    try_relay(&step, &mut relay).await?;
    step.relay.replace(Some(relay));
    Ok(())
}

pub async fn try_relay(step: &Step, relay: &mut Relay) -> Result<()> {
    let Relay {
        graph,
        input,
        output,
    } = relay;
    let value = step.value();
    let replayed = step.submit(|s| {
        let mut last = s.slot()?;
        s.fill(input, value)?;
        s.replay_with(graph, (&*input, &mut *output))?;
        s.copy(&output.element(step.len - 1)?, &mut last)
            .map(|()| last)
    });
    step.expect(replayed.await?, value + 1);
    Ok(())
}

/// More commands than other closures may have. A flood that fills the hardware queue is documented
/// to block those who share it, so this stops short of that.
pub async fn offload(step: Step) -> Result<()> {
    let launches = step.size(step.load.at_most(990 - step.room), 1.0);
    let kernels = step.kernels.clone();
    let value = step.value();
    let offloaded = step.queue.offload(move |s| {
        (1..launches).try_for_each(|_| kernels.empty(s))?;
        kernels.echo(s, value)
    });
    step.expect(offloaded, value);
    Ok(())
}

pub async fn failing_closure(step: Step) -> Result<()> {
    let Known { mut buffer, value } = step.take::<Device>()?;
    let mut added = false;
    let failed = step.submit(|s| {
        step.kernels.add(s, &mut buffer, step.len, 1)?;
        added = true;
        Err::<(), _>(Error::other("on purpose"))
    });
    let Err(error) = failed.await else {
        anyhow::bail!("the closure's error was lost");
    };
    ensure!(added, error);
    step.put(buffer, value + 1);
    Ok(())
}

/// A whole request from plain memory. It has one of a few shapes, so a burst goes as chains.
pub async fn request(step: Step) -> Result<()> {
    let len = step.size(1 << 14, 0.002);
    let kernels = [1, 4, 30][step.below(3)];
    step.size(1, kernels.into());
    let value = step.value();
    let work = step.submit(|s| {
        // SAFETY: the copy writes all of it.
        let mut values = unsafe { s.alloc_uninit::<u32>(len) }?;
        s.copy(&s.upload(&vec![value; len])?, &mut values)?;
        (0..kernels).try_for_each(|_| step.kernels.add(s, &mut values, len, value))?;
        s.download_vec(&values)
    });
    step.expect(work.await?, vec![value * (kernels + 1); len]);
    Ok(())
}
