//! Letting another device copy a pool's memory directly.
//!
//! Without that, the driver copies through the host. Some machines report peer access that silently
//! loses the data, as under an IOMMU, so it is first tried on a pool that holds nothing else.

use cudarc::driver::sys;

use super::context::Cuda;
use super::pool::Pool;
use super::status::call;
use crate::Result;
use crate::driver::{Address, Bound, ContextCalls, Extent, MemoryCalls, StreamCalls};

/// The bytes that the trial copy sends to the peer and back.
const PROOF: [u8; 16] = *b"there and back\r\n";

/// Gives `peer`'s device access to `owner`'s pools, if the driver offers that and a trial copy
/// works. `owner`'s context must be bound.
pub(super) fn admit(owner: &Cuda, peer: &Cuda) -> Result<()> {
    let device = peer.cudarc().cu_device();
    let mut claimed = 0;
    // SAFETY: both devices are those of live contexts.
    unsafe {
        call!(cuDeviceCanAccessPeer(
            &mut claimed,
            device,
            owner.cudarc().cu_device()
        ))
    }?;
    match owner.pools.get() {
        Some(pools) if claimed != 0 && is_direct_copy_right(owner, peer)? => pools.admit(device),
        _ => Ok(()),
    }
}

/// Has `peer` read and write a scratch pool of `owner`'s, and returns whether the bytes arrived.
fn is_direct_copy_right(owner: &Cuda, peer: &Cuda) -> Result<bool> {
    let pool = Pool::create(owner.cudarc().cu_device())?;
    let stream = owner.own().stream.raw as sys::CUstream;
    let mut both = [PROOF, [0; PROOF.len()]];
    let size = size_of_val(&both);
    let host = both.as_mut_ptr().cast();
    let mut start = 0;
    // SAFETY: the pool and its one allocation are ours, and that has the size of `both`. A copy of
    // pageable memory is done with it when it returns.
    unsafe {
        let tried = pool
            .admit(peer.cudarc().cu_device())
            .and_then(|()| pool.allocate(size, owner.own().stream.borrow()))
            .map(|address| start = address)
            .and_then(|()| call!(cuMemcpyHtoDAsync_v2(start, host, size, stream)))
            .and_then(|()| call!(cuStreamSynchronize(stream)))
            .and_then(|()| copy_through(peer, owner, start))
            .and_then(|()| call!(cuMemcpyDtoHAsync_v2(host, start, size, stream)))
            .and_then(|()| call!(cuStreamSynchronize(stream)));
        if start != 0 {
            sys::cuMemFreeAsync(start, stream);
        }
        pool.destroy();
        tried?;
    }
    Ok(both == [PROOF; 2])
}

/// Has `peer` copy the proof at `start` into its own memory, and from there to just after it.
///
/// # Safety
///
/// `owner` has two proofs' worth of memory there.
unsafe fn copy_through(peer: &Cuda, owner: &Cuda, start: Address) -> Result<()> {
    let _bound = Bound::new(peer)?;
    let stream = peer.own().stream.borrow();
    let at = |start, cuda: &Cuda| (Extent::new(start, PROOF.len(), true), cuda.context());
    let middle = peer.allocate(PROOF.len(), stream)?;
    let end = start + PROOF.len() as Address;
    // SAFETY: the caller's promise, and the middle is freed after the copies.
    unsafe {
        let copied = peer
            .copy_peer(at(middle, peer), at(start, owner), stream)
            .and_then(|()| peer.copy_peer(at(end, owner), at(middle, peer), stream));
        copied
            .and(peer.synchronize(stream))
            .and(peer.free(middle, stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::cuda::{ContextSource, PendingCall};

    #[test]
    #[ignore = "needs a GPU"]
    fn the_proof_passes_where_copies_work() {
        let open = |()| {
            Cuda::find(ContextSource::Ordinal(0), PendingCall::new())
                .and_then(Cuda::open)
                .unwrap()
        };
        let [owner, peer] = [(); 2].map(open);
        assert!(is_direct_copy_right(&owner, &peer).unwrap());
    }
}
