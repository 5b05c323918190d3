//! Each form of payload: on completion, on an early drop, and after a fault.

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator, Global};
use cuda_await::{ErrorKind, Owned, RawBox, RawMut, RawRef, Result};

use crate::rig::*;

/// Counts a drop for each block that it gets back.
struct Counting(Drops);

// SAFETY: it forwards to the global allocator.
unsafe impl Allocator for Counting {
    fn allocate(&self, layout: Layout) -> std::result::Result<NonNull<[u8]>, AllocError> {
        Global.allocate(layout)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        drop(self.0.token());
        // SAFETY: the caller's promise.
        unsafe { Global.deallocate(block, layout) };
    }
}

type Custom = allocator_api2::boxed::Box<u32, Counting>;

/// The three forms that own something. Each counts one drop.
fn owning(drops: &Drops) -> (Owned<Token>, Owned<RawBox<u32>>, Owned<Custom>) {
    let counter = drops.clone();
    // SAFETY: the pointer is a box's, and only the deleter frees it.
    let raw = unsafe {
        Owned::from_raw(NonNull::from(Box::leak(Box::new(2))), move |pointer| {
            drop((Box::from_raw(pointer.as_ptr()), counter.token()));
        })
    };
    let custom = Custom::new_in(3, Counting(drops.clone()));
    (Owned::new(drops.token()), raw, Owned::new(custom))
}

/// The four forms that borrow.
fn borrowing(
    tokens: &mut [Token; 4],
) -> (&Token, &mut Token, RawRef<'_, Token>, RawMut<'_, Token>) {
    let [a, b, c, d] = tokens;
    // SAFETY: both pointers are borrows for the same lifetime.
    unsafe { (a, b, RawRef::new(c.into()), RawMut::new(d.into())) }
}

#[tokio::test]
async fn completion_hands_each_form_back() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let stream = rig.stream();
    let mut tokens = [(); 4].map(|()| drops.token());
    let addresses = tokens.each_ref().map(|token| &raw const *token);
    let hold = stream.hold();
    let mut future = stream
        .record()
        .when(&rig.gpu, ((), owning(&drops), borrowing(&mut tokens)));
    rig.settle().await;
    assert_pending(&mut future);
    drop(hold);

    let ((), (token, mut raw, custom), (a, b, c, d)) = future.await?;
    *raw += 10;
    assert_eq!((*raw, *custom), (12, 3));
    assert_eq!([a, b, c, d].map(|token| &raw const *token), addresses);
    rig.settle().await;
    assert_eq!(drops.count(), 0);
    drop((token, raw, custom));
    assert_eq!(drops.count(), 3);
    Ok(())
}

#[tokio::test]
async fn an_early_drop_destroys_what_is_owned_once_after_the_work() {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let stream = rig.stream();
    let mut tokens = [(); 4].map(|()| drops.token());
    let hold = stream.hold();
    drop(stream.when(&rig.gpu, (owning(&drops), borrowing(&mut tokens))));
    rig.settle().await;
    assert_eq!(drops.count(), 0);
    drop(hold);
    eventually(3, || drops.count()).await;
    rig.settle().await;
    assert_eq!(drops.threads(), ["gpu-cleanup"; 3]);
}

#[tokio::test]
async fn a_fault_leaks_and_counts_what_is_owned() {
    if ran_apart(|| ()).await {
        return;
    }
    let rig = Rig::new().await;
    let drops = Drops::default();
    let stream = rig.stream();
    let mut tokens = [(); 4].map(|()| drops.token());
    let _hold = stream.hold();
    let future = stream.when(&rig.gpu, (owning(&drops), borrowing(&mut tokens)));
    rig.fault();
    assert_error(promptly(future).await, ErrorKind::Faulted, "700");
    assert_error(
        stream.when(&rig.gpu, owning(&drops)).await,
        ErrorKind::Faulted,
        "700",
    );
    eventually(6, || rig.gpu.stats().leaked_values).await;
    rig.settle().await;
    assert_eq!(drops.count(), 0);
}

#[tokio::test]
async fn a_raw_reference_is_not_formed_by_an_earlier_future() -> Result<()> {
    let rig = Rig::new().await;
    let next = rig.another_queue().await;
    let mut value = 1;
    let mut smuggled = None;
    let idle = rig.stream();
    let hold = rig.hold(&rig.queue).await;
    // SAFETY: it is a borrow.
    let raw = unsafe { RawMut::new(NonNull::from(&mut value)) };
    let first = rig.queue.try_submit(|_| Ok(raw))?;
    drop(next.try_submit(|s| s.chain(first).map(|raw| smuggled = Some(raw)))?);
    let mut early = idle.when(&rig.gpu, smuggled.unwrap());
    promptly(early.fence()).await?;
    assert_pending(&mut early);
    drop(hold);
    assert_eq!(early.await?, &mut 1);
    Ok(())
}

#[test]
fn a_payload_that_no_work_had_drops_at_once() {
    let drops = Drops::default();
    drop(owning(&drops));
    assert_eq!(drops.count(), 3);
}
