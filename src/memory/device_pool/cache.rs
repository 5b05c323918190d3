//! The blocks that a device pool holds, and the choice of which buffer gets which. It only keeps
//! the books, and makes no driver calls.
//!
//! A block is one allocation from the driver, and is never shared between buffers. So cudarc can
//! take it over and free it, and `compute-sanitizer` can see an overrun of it. A block is in one of
//! three states:
//!
//! - **Live.** A region owns it.
//! - **Offered.** Its buffer was dropped, and only one queue still uses it. Later work on that
//!   queue may have it at once, as the stream keeps the two in order. The offer is only a hint of
//!   where to look: the region's marks decide.
//! - **Idle.** No work uses it, so any queue may have it. When the cache is over its limit, the
//!   oldest idle blocks go back to the driver.
//!
//! A queue prefers the blocks that it last used, and among them the smallest, and then the lowest
//! address. So a closure that repeats gets the same addresses each time, in whatever order it drops
//! its buffers.
//!
//! A block may be larger than its buffer, which lets buffers of varying sizes reuse a few blocks.
//! The unused part is the block's *slack*. No budget pays for slack, so beyond a small share of
//! each block, its total is bounded.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use foldhash::HashMap;

use crate::admission::Account;
use crate::driver::Address;
use crate::timeline::Timeline;
use crate::track::{ALIGNMENT, Region};

/// A block may always exceed its buffer by the buffer's size divided by this.
const FREE_SLACK_SHARE: usize = 32;
/// While there is slack to spare, new blocks of up to this size are rounded up to a power of two.
const LARGEST_ROUNDED: usize = 1 << 20;
/// While there is slack to spare, a buffer may have a block of up to this many times its size.
const LOOSEST_FIT: usize = 4;
/// Evicting looks at every idle block, so their number is bounded too.
const MOST_IDLE_BLOCKS: usize = 8192;

/// Identifies the account that pays for some memory by its address, or is zero for none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Payer(usize);

impl Payer {
    const NOBODY: Self = Self(0);

    pub(super) fn new(account: Option<&Arc<Account>>) -> Self {
        Self(account.map_or(0, |account| Arc::as_ptr(account).addr()))
    }

    pub(super) fn of(region: &Region) -> Self {
        Self::new(region.payment().map(|payment| payment.account()))
    }
}

/// The queue and account that have first claim on a block. An offered block is still being paid
/// for, so only the same payer may take it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claimant {
    /// The address of the queue's timeline, used only as an identity.
    queue: usize,
    payer: Payer,
}

impl Claimant {
    pub(super) const NOBODY: Self = Self {
        queue: 0,
        payer: Payer::NOBODY,
    };

    pub(super) fn new(timeline: &Arc<Timeline>, payer: Payer) -> Self {
        let queue = Arc::as_ptr(timeline).addr();
        Self { queue, payer }
    }

    /// Returns the same queue with no payer, which is how idle blocks are filed.
    fn unpaid(self) -> Self {
        Self {
            payer: Payer::NOBODY,
            ..self
        }
    }
}

struct Block {
    size: usize,
    /// The bytes that the block's buffer does not use. It is zero while the block is idle.
    slack: usize,
    claimant: Claimant,
    /// The value of `Cache::returns` when the block became idle. `None` if it is live or offered.
    idle_since: Option<u64>,
}

/// A buffer that needs a block.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) claimant: Claimant,
    pub(super) bytes: usize,
    /// The total slack above which this request must fit tightly. A budget may have promised nearly
    /// all of the device, so for its buffers this is a small share of the budget.
    most_slack: usize,
}

impl Request {
    pub(super) fn new(
        timeline: &Arc<Timeline>,
        account: Option<&Arc<Account>>,
        bytes: usize,
    ) -> Self {
        Self {
            claimant: Claimant::new(timeline, Payer::new(account)),
            bytes,
            most_slack: account.map_or(usize::MAX, |account| {
                account.budget_size() / FREE_SLACK_SHARE
            }),
        }
    }
}

/// A block that is now live.
pub(super) struct Taken {
    pub(super) address: Address,
    /// The region that offered the block, if it was not idle. The caller must still get that region
    /// to give the block up.
    pub(super) offered_by: Option<Weak<Region>>,
}

/// All blocks of one pool, in any state, with indexes of those that can be reused.
pub(super) struct Cache {
    blocks: HashMap<Address, Block>,
    /// The offered and the idle blocks, by claimant, size and address. The value is an offered
    /// block's region, and `None` for an idle block.
    claims: BTreeMap<(Claimant, usize, Address), Option<Weak<Region>>>,
    /// The idle blocks by size and address, for requests that find none of their own.
    idle: BTreeSet<(usize, Address)>,
    idle_bytes: usize,
    most_idle_bytes: usize,
    /// The bytes of all live and offered blocks.
    used: usize,
    /// The slack of all live and offered blocks.
    slack: usize,
    most_slack: usize,
    /// How many times a block has become idle. It is the clock by which the oldest are found.
    returns: u64,
}

impl Cache {
    /// Creates a cache that keeps up to `most_idle_bytes`. If that is zero, nothing is kept, and
    /// each block has exactly its buffer's size.
    pub(super) fn new(most_idle_bytes: usize) -> Self {
        Self {
            blocks: HashMap::default(),
            claims: BTreeMap::new(),
            idle: BTreeSet::new(),
            idle_bytes: 0,
            most_idle_bytes,
            used: 0,
            slack: 0,
            most_slack: most_idle_bytes / 4,
            returns: 0,
        }
    }

    pub(super) fn used(&self) -> usize {
        self.used
    }

    pub(super) fn idle_bytes(&self) -> usize {
        self.idle_bytes
    }

    /// The sizes of the blocks that may serve a request.
    fn fitting(&self, request: Request) -> RangeInclusive<usize> {
        let bytes = request.bytes;
        if self.most_idle_bytes == 0 {
            return bytes..=bytes;
        }
        let tight = bytes + (bytes / FREE_SLACK_SHARE).max(ALIGNMENT);
        let spare = self
            .most_slack
            .min(request.most_slack)
            .saturating_sub(self.slack);
        let loose = bytes
            .saturating_mul(LOOSEST_FIT)
            .min(bytes.saturating_add(spare));
        bytes..=tight.max(loose)
    }

    /// The size to ask the driver for, so that later buffers of about this size fit too.
    pub(super) fn new_block_size(&self, request: Request) -> usize {
        let bytes = request.bytes;
        let power = bytes.max(ALIGNMENT).next_power_of_two();
        let step = (power / (2 * FREE_SLACK_SHARE)).max(ALIGNMENT);
        let rounded = (power <= LARGEST_ROUNDED).then_some(power);
        let fitting = self.fitting(request);
        let mut sizes = rounded.into_iter().chain([bytes.next_multiple_of(step)]);
        sizes.find(|size| fitting.contains(size)).unwrap_or(bytes)
    }

    /// Adds a live block of `size`, for a buffer of `bytes`.
    pub(super) fn add(&mut self, address: Address, size: usize, bytes: usize, claimant: Claimant) {
        let slack = size - bytes;
        self.used += size;
        self.slack += slack;
        self.blocks.insert(
            address,
            Block {
                size,
                slack,
                claimant,
                idle_since: None,
            },
        );
    }

    /// The blocks of these `sizes` that are kept for `claimant`, smallest first, each with its offer.
    fn claims_of(
        &self,
        claimant: Claimant,
        sizes: RangeInclusive<usize>,
    ) -> impl Iterator<Item = (Address, &Option<Weak<Region>>)> {
        let (least, most) = sizes.into_inner();
        let claims = self
            .claims
            .range((claimant, least, 0)..=(claimant, most, Address::MAX));
        claims.map(|(&(_, _, address), offer)| (address, offer))
    }

    /// The region that has offered the smallest block of one of these `sizes` to `claimant`.
    pub(super) fn offer_of(
        &self,
        claimant: Claimant,
        sizes: RangeInclusive<usize>,
    ) -> Option<Weak<Region>> {
        self.claims_of(claimant, sizes)
            .find_map(|(_, offer)| offer.clone())
    }

    /// Takes a block that fits the request. It prefers a block filed under the request's own queue
    /// and payer, then one under its queue with no payer, and then any idle block.
    pub(super) fn take(&mut self, request: Request) -> Option<Taken> {
        let Request {
            claimant, bytes, ..
        } = request;
        let (least, most) = self.fitting(request).into_inner();
        let own = |claimant| Some(self.claims_of(claimant, least..=most).next()?.0);
        let unpaid = || {
            Some(claimant.unpaid())
                .filter(|&unpaid| unpaid != claimant)
                .and_then(own)
        };
        let others = || {
            let mut idle = self.idle.range((least, 0)..=(most, Address::MAX));
            idle.next().map(|&(_, address)| address)
        };
        let address = own(claimant).or_else(unpaid).or_else(others)?;

        self.take_at(address, claimant, bytes)
    }

    /// Makes the block at `address` live, for a buffer of `bytes`.
    pub(super) fn take_at(
        &mut self,
        address: Address,
        claimant: Claimant,
        bytes: usize,
    ) -> Option<Taken> {
        let block = self.blocks.get_mut(&address)?;
        let offered_by = self
            .claims
            .remove(&(block.claimant, block.size, address))
            .flatten();
        if block.idle_since.take().is_some() {
            self.idle.remove(&(block.size, address));
            self.idle_bytes -= block.size;
            self.used += block.size;
        }
        self.slack = self.slack - block.slack + (block.size - bytes);
        (block.slack, block.claimant) = (block.size - bytes, claimant);
        Some(Taken {
            address,
            offered_by,
        })
    }

    /// Offers the block of a dropped buffer to `claimant`, whose queue is the only one still using
    /// it.
    pub(super) fn offer(&mut self, region: &Arc<Region>, claimant: Claimant) {
        let address = region.address();
        if let Some(block) = self.blocks.get_mut(&address) {
            if block.claimant != claimant {
                self.claims.remove(&(block.claimant, block.size, address));
            }
            block.claimant = claimant;
            self.claims.insert(
                (claimant, block.size, address),
                Some(Arc::downgrade(region)),
            );
        }
    }

    /// Forgets a block that is not idle, and returns its size.
    pub(super) fn remove(&mut self, address: Address) -> usize {
        let Some(block) = self.blocks.remove(&address) else {
            return 0;
        };
        self.claims.remove(&(block.claimant, block.size, address));
        self.used -= block.size;
        self.slack -= block.slack;
        block.size
    }

    /// Makes a block idle, now that no work uses it. Blocks that must go back to the driver as a
    /// result are added to `evicted`.
    pub(super) fn give_back(&mut self, address: Address, evicted: &mut Vec<Address>) {
        // One large block must not push all the small ones out.
        let fits = |block: &&mut Block| block.size <= self.most_idle_bytes / 2;
        let Some(block) = self.blocks.get_mut(&address).filter(fits) else {
            self.remove(address);
            return evicted.push(address);
        };
        if block.claimant.payer != Payer::NOBODY {
            self.claims.remove(&(block.claimant, block.size, address));
            block.claimant = block.claimant.unpaid();
        }
        self.claims
            .insert((block.claimant, block.size, address), None);
        self.idle.insert((block.size, address));
        self.returns += 1;
        block.idle_since = Some(self.returns);
        self.used -= block.size;
        self.idle_bytes += block.size;
        self.slack -= std::mem::take(&mut block.slack);
        if self.idle_bytes > self.most_idle_bytes || self.idle.len() > MOST_IDLE_BLOCKS {
            // Evicting sorts all idle blocks, so go a quarter below the limits to do it seldom.
            self.evict(
                self.most_idle_bytes / 4 * 3,
                MOST_IDLE_BLOCKS / 4 * 3,
                evicted,
            );
        }
    }

    /// Moves the oldest idle blocks to `evicted`, until the idle ones are within both `bytes` and
    /// `blocks`.
    pub(super) fn evict(&mut self, bytes: usize, blocks: usize, evicted: &mut Vec<Address>) {
        let age = |&(_, address): &(usize, Address)| (self.blocks[&address].idle_since, address);
        let mut by_age: Vec<_> = self.idle.iter().map(age).collect();
        by_age.sort_unstable();
        for (_, address) in by_age {
            if self.idle_bytes <= bytes && self.idle.len() <= blocks {
                break;
            }
            let block = self.blocks.remove(&address).expect("it is idle");
            self.claims.remove(&(block.claimant, block.size, address));
            self.idle.remove(&(block.size, address));
            self.idle_bytes -= block.size;
            evicted.push(address);
        }
    }
}
