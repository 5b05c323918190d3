//! The scheduler and the cache, through `Engine`.

use std::time::Duration;

use cuda_await::ErrorKind;
use futures::future::join_all;
use generate::{Finish, Refusal, Settings};

use crate::rig::{BLOCKS, Rig, SETTINGS};
use crate::tiny::{CONTEXT, END, Tiny, tokens};

async fn rig(change: impl FnOnce(&mut Settings)) -> Rig {
    let mut settings = SETTINGS;
    change(&mut settings);
    Rig::new(Tiny::new(), settings).await
}

/// Runs requests of mixed lengths at once, of which a quarter leave early.
async fn crowd(rig: Rig) {
    let mut rng = fastrand::Rng::with_seed(2);
    let blocks = rig.engine.free_blocks();
    let requests = (0..32).map(|seed| {
        let len = rng.usize(1..=30);
        let max_tokens = rng.usize(1..=24);
        let rig = &rig;
        let asked = rig.ask(seed, len, max_tokens);
        let wanted = rng.usize(..max_tokens);
        async move {
            match seed % 4 {
                0 => asked.leave_after(wanted, &rig.model).await,
                _ => rig.finish(asked).await,
            }
        }
    });
    join_all(requests).await;
    rig.settle().await;
    assert_eq!(rig.engine.free_blocks(), blocks);
}

#[tokio::test]
async fn a_crowd_gets_the_references_tokens() {
    crowd(rig(|_| {}).await).await;
}

#[tokio::test]
async fn a_crowd_gets_them_with_decoding_in_a_partition() {
    crowd(rig(|settings| settings.decode_multiprocessors = Some(16)).await).await;
}

#[tokio::test]
async fn a_crowd_shares_a_cache_of_five_blocks() {
    crowd(rig(|it| it.cache_tokens = 5 * 16).await).await;
}

#[tokio::test]
async fn a_prompt_is_read_in_chunks_up_to_the_end_of_the_context() {
    let rig = rig(|_| {}).await;
    for len in [1, 6, 7, 8, 14, 16, 17, CONTEXT - 3] {
        let before = rig.passes();
        rig.finish(rig.ask(len as u64, len, 3)).await;
        assert_eq!(rig.passes() - before, len.div_ceil(7) as u64 + 2);
    }
}

#[tokio::test]
async fn two_steps_are_in_flight() {
    let rig = rig(|_| {}).await;
    let hold = rig.simulator.hold_all();
    let mut asked = rig.ask(0, 3, 10);
    for done in 1..=5 {
        rig.step(&hold, 1).await;
        assert_eq!((asked.arrived(), rig.passes()), (done, done as u64 + 2));
    }
    hold.release();
    rig.finish(asked).await;
}

#[tokio::test]
async fn a_request_joins_a_running_batch() {
    let rig = rig(|_| {}).await;
    let hold = rig.simulator.hold_all();
    let mut first = rig.ask(0, 3, 30);
    rig.step(&hold, 3).await;
    let mut second = rig.ask(1, 5, 30);
    rig.step(&hold, 6).await;
    let before = (first.arrived(), second.arrived());
    rig.step(&hold, 1).await;
    assert_eq!(first.arrived(), before.0 + 1);
    assert_eq!(second.arrived(), before.1 + 1);
    hold.release();
    tokio::join!(rig.finish(first), rig.finish(second));
}

#[tokio::test]
async fn a_request_waits_for_blocks_or_for_a_seat() {
    for (cache_tokens, batch) in [(32, 6), (256, 1)] {
        let rig = rig(|it| (it.cache_tokens, it.batch) = (cache_tokens, batch)).await;
        let hold = rig.simulator.hold_all();
        let mut first = rig.ask(0, 3, 20);
        let mut second = rig.ask(1, 3, 5);
        rig.step(&hold, 10).await;
        assert_eq!((first.arrived(), second.arrived()), (10, 0));
        hold.release();
        tokio::join!(rig.finish(first), rig.finish(second));
    }
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_blocks_within_a_step() {
    // The prompt takes three passes, so it leaves during each of those, and then while decoding.
    for passes in 0..6 {
        let rig = rig(|_| {}).await;
        let hold = rig.simulator.hold_all();
        let asked = rig.ask(0, 20, 40);
        rig.step(&hold, passes).await;
        assert_eq!(rig.engine.free_blocks(), BLOCKS - 4);
        drop(asked);
        rig.step(&hold, 1).await;
        assert_eq!(rig.engine.free_blocks(), BLOCKS, "after {passes} passes");
    }
}

#[tokio::test]
async fn a_client_that_leaves_as_it_joins_frees_its_blocks_within_a_step() {
    let rig = rig(|_| {}).await;
    let hold = rig.simulator.hold_all();
    let first = rig.ask(0, 3, 13);
    rig.step(&hold, 1).await;
    let mut second = rig.ask(1, 3, 40);
    while second.arrived() == 0 {
        rig.step(&hold, 1).await;
    }
    drop(second);
    rig.step(&hold, 1).await;
    assert_eq!(rig.engine.free_blocks(), BLOCKS - 1);
    hold.release();
    rig.finish(first).await;
}

/// The simulator does not check the order of uses of the cache. So steps are made slow, and a
/// prompt that did not wait for one would be overwritten by it.
#[tokio::test(start_paused = true)]
async fn a_blocks_next_owner_waits_for_the_step_that_still_writes_it() {
    let rig = rig(|it| it.cache_tokens = 16).await;
    rig.simulator.set_duration_with("embed", |launch| {
        let is_step = launch.slice::<u32>(1)?[0] > END;
        Ok(Duration::from_secs(is_step.into()))
    });
    for seed in 0..4 {
        let first = rig.ask(seed, 1, 15);
        let second = rig.ask(seed + 4, 7, 9);
        first.leave_after(2, &rig.model).await;
        rig.finish(second).await;
    }
}

#[tokio::test]
async fn the_end_token_ends_an_answer_and_its_work() {
    let rig = Rig::new(Tiny::reciting("Hi"), SETTINGS).await;
    let hold = rig.simulator.hold_all();
    let mut asked = rig.ask(0, 1, 60);
    rig.step(&hold, 3).await;
    assert_eq!(asked.completion.text().await.unwrap(), "Hi");
    assert_eq!(asked.completion.tokens.last(), Some(&END));
    assert_eq!(asked.completion.finish, Some(Finish::Stop));
    rig.step(&hold, 1).await;
    assert_eq!(rig.engine.free_blocks(), BLOCKS);
}

#[tokio::test]
async fn a_character_of_several_tokens_comes_whole() {
    let rig = Rig::new(Tiny::reciting("aé€🦀"), SETTINGS).await;
    for (max_tokens, expected, finish) in [
        (20, &["a", "é", "€", "🦀", ""][..], Finish::Stop),
        (5, &["a", "é", "\u{FFFD}"], Finish::Length),
    ] {
        // An empty prompt stands for the end token.
        let mut completion = rig.engine.complete(Vec::new(), max_tokens).unwrap();
        let mut pieces = Vec::new();
        while let Some(piece) = completion.next().await.unwrap() {
            pieces.push(piece);
        }
        assert_eq!(pieces, expected);
        assert_eq!(completion.finish, Some(finish));
    }
}

#[tokio::test]
async fn a_prompt_is_not_truncated() {
    let rig = rig(|_| {}).await;
    let text = "two wörds";
    assert_eq!(rig.engine.encode(text.into()).await.unwrap(), tokens(text));
}

#[tokio::test]
async fn a_request_that_the_cache_could_never_hold_is_refused() {
    let rig = rig(|it| it.cache_tokens = 16).await;
    let refusal = rig.engine.complete(vec![1], 16).err().unwrap().to_string();
    assert!(refusal.ends_with("fit in the cache of 16"), "{refusal}");
    rig.finish(rig.ask(0, 1, 15)).await;
}

#[tokio::test]
async fn the_scheduler_answers_before_it_ends() {
    let rig = rig(|_| {}).await;
    let mut asked = rig.ask(0, 10, 10);
    drop(rig.engine);
    rig.scheduler.await.unwrap().unwrap();
    assert_eq!(asked.arrived(), 10);
}

#[tokio::test]
async fn a_fault_fails_running_waiting_and_later_requests() {
    let rig = rig(|it| it.batch = 2).await;
    let hold = rig.simulator.hold_all();
    let requests = [3, 40, 3, 3].map(|len| rig.ask(0, len, 20));
    rig.step(&hold, 3).await;
    rig.simulator.fault();
    for mut asked in requests {
        let error = asked.completion.text().await.unwrap_err();
        assert_eq!(error.to_string(), "the engine has stopped");
    }
    let error = rig.scheduler.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Faulted);
    let later = rig.engine.complete(vec![1], 1);
    assert!(matches!(later, Err(Refusal::Stopped)));
}
