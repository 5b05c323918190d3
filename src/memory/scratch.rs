//! Reusing the memory of a dropped buffer before its work has finished.
//!
//! If only one timeline still uses a dropped buffer, whatever comes later on that timeline may have
//! its memory: the stream keeps the two in order. The new region takes over the duty to free it.
//! It shares the payment too, so both must have the same payer.
//! An offer is only a hint of where to look: the region's marks decide who gets it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use crate::admission::Account;
use crate::driver::Address;
use crate::timeline::Timeline;
use crate::track::Region;

/// A dropped buffer of this size is reused before its work ends. All smaller ones that fit in the
/// device's room add up to little.
pub(super) const SMALLEST_SCRATCH: usize = 64 << 10;

/// The address of the account that pays for some memory, or zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Payer(usize);

impl Payer {
    pub(super) fn new(account: Option<&Arc<Account>>) -> Self {
        Self(account.map_or(0, |it| Arc::as_ptr(it).addr()))
    }

    pub(super) fn of(region: &Region) -> Self {
        Self::new(region.payment().map(|it| it.account()))
    }
}

/// Who may reuse a block, by the address of their timeline, and then its size and address.
type Key = ((usize, Payer), usize, Address);

/// The allocations that are large enough to be worth reusing.
#[derive(Default)]
pub(super) struct Scratch {
    /// Each one's size, which may be more than its region's, and its key if it is in `dropped`.
    blocks: HashMap<Address, (usize, Option<Key>)>,
    dropped: BTreeMap<Key, Weak<Region>>,
}

impl Scratch {
    pub(super) fn add(&mut self, address: Address, bytes: usize) {
        if bytes >= SMALLEST_SCRATCH {
            self.blocks.insert(address, (bytes, None));
        }
    }

    /// Forgets a block, and returns its size if it was known.
    pub(super) fn remove(&mut self, address: Address) -> Option<usize> {
        let (bytes, key) = self.blocks.remove(&address)?;
        if let Some(key) = key {
            self.dropped.remove(&key);
        }
        Some(bytes)
    }

    /// The buffer of `region` was dropped, and only `timeline` is still using it.
    pub(super) fn offer(&mut self, region: &Arc<Region>, timeline: &Arc<Timeline>) {
        if let Some((bytes, key)) = self.blocks.get_mut(&region.address()) {
            let user = (Arc::as_ptr(timeline).addr(), Payer::of(region));
            let new = (user, *bytes, region.address());
            if let Some(earlier) = key.replace(new) {
                self.dropped.remove(&earlier);
            }
            self.dropped.insert(new, Arc::downgrade(region));
        }
    }

    /// Takes out the smallest offer on `timeline` that has `bytes`, and at most twice that.
    pub(super) fn take(
        &mut self,
        timeline: &Arc<Timeline>,
        payer: Payer,
        bytes: usize,
    ) -> Option<Weak<Region>> {
        let user = (Arc::as_ptr(timeline).addr(), payer);
        let fitting = (user, bytes, 0)..=(user, bytes.saturating_mul(2), Address::MAX);
        let key = *self.dropped.range(fitting).next()?.0;
        self.blocks.entry(key.2).and_modify(|block| block.1 = None);
        self.dropped.remove(&key)
    }
}
