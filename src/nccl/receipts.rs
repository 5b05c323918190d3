//! Receipts: proof that no rank gave up in the middle of a collective.
//!
//! An aborted NCCL kernel stops waiting for data, but goes on telling its peers that data has come.
//! So a peer's kernel can end with wrong data and no error. To catch that, each call is followed on
//! the stream by a small exchange of *words* between the same ranks:
//!
//! 1. When it issues the call, the communicator's thread writes the words into pinned memory.
//! 2. After the call's own kernel, the device copies the words in, exchanges them with the peers,
//!    and copies the answers back.
//! 3. When the submission has ended, the host compares the answers with what it expected.
//!
//! A rank zeroes its words before it aborts. The device reads them only after the call's kernel, so
//! if that kernel was cut short, the peers get a wrong receipt or none at all.
//!
//! A word is a hash of all calls between those ranks so far. So stale data from an earlier receipt
//! cannot pass, and ranks that have made different calls are found out too.
//!
//! A rank knows when it has aborted, so it needs no receipt from itself. A plain communicator has
//! no receipts at all, because a peer that is another program would take one for its next call.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::Result;
use crate::driver::nccl::{Exchange, Number, Pattern, Reduce};
use crate::driver::{Command, Extent, Route};
use crate::encode::{Cost, Encoder};
use crate::memory::{IfShort, Pools};
use crate::track::Region;

const WORD: usize = size_of::<u64>();

/// The ranks that take part in an exchange, as seen from this rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Peers {
    /// A collective of all ranks.
    All,
    /// A send to this peer.
    To(usize),
    /// A receive from this peer.
    From(usize),
}

/// A running hash of all exchanges so far, for each set of peers.
#[derive(Default)]
pub(super) struct Hashes(HashMap<Peers, u64>);

impl Hashes {
    /// Folds `exchange` into the hash for its peers, and returns those peers. A send and the
    /// matching receive hash alike.
    fn add(&mut self, exchange: &Exchange) -> Peers {
        let (peers, [pattern, how, root]) = match exchange.pattern {
            Pattern::Send(peer) => (Peers::To(peer), [0; 3]),
            Pattern::Receive(peer) => (Peers::From(peer), [0; 3]),
            Pattern::AllReduce(how) => (Peers::All, [1, how as usize, 0]),
            Pattern::Broadcast(root) => (Peers::All, [2, 0, root]),
            Pattern::Reduce(how, root) => (Peers::All, [3, how as usize, root]),
            Pattern::AllGather => (Peers::All, [4, 0, 0]),
            Pattern::ReduceScatter(how) => (Peers::All, [5, how as usize, 0]),
        };
        let hash = self.0.entry(peers).or_insert(1);
        for part in [
            pattern,
            how,
            root,
            exchange.element.code as usize,
            exchange.count,
        ] {
            *hash = mix(*hash, part as u64);
        }
        peers
    }

    /// Returns the receipt's word for `peers`. For a pair of ranks it covers both directions, and
    /// one rank's `To` word equals the other's `From` word.
    fn word(&self, peers: Peers) -> u64 {
        let back = match peers {
            Peers::All => Peers::All,
            Peers::To(peer) => Peers::From(peer),
            Peers::From(peer) => Peers::To(peer),
        };
        let [there, back] = [peers, back].map(|peers| self.0.get(&peers).copied().unwrap_or(1));
        mix(there, back)
    }
}

/// Folds `part` into `hash`. The result is never zero, which is the value of a cleared word. Ranks
/// may have been built with different compilers, so the standard library's hasher, whose algorithm
/// may change, cannot be used.
fn mix(hash: u64, part: u64) -> u64 {
    (hash.rotate_left(23) ^ part)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(31)
        .max(1)
}

/// The host's side of one call's receipt.
pub(super) struct Receipt {
    /// Pinned memory with the words to send, followed by as many words for the answers.
    words: Arc<Region>,
    /// The answers that mean that all went well.
    expected: Vec<u64>,
}

/// The device's side of a receipt: the commands that exchange its words.
pub(super) struct ReceiptExchange {
    /// One NCCL exchange for each word, in place in `on_device`.
    group: Vec<Exchange>,
    /// The two halves of `Receipt::words`: the words to send, and the answers.
    on_host: [Extent; 2],
    on_device: Extent,
}

impl Receipt {
    /// Prepares the receipt for `group`, in memory that the submission holds. The exchange is not
    /// enqueued yet. Returns `None` if no other rank takes part.
    pub(super) fn new(
        encoder: &Encoder,
        pools: &Pools,
        hashes: &mut Hashes,
        group: &[Exchange],
        rank: usize,
        ranks: usize,
    ) -> Result<Option<(Self, ReceiptExchange)>> {
        let mut all = BTreeSet::new();
        for exchange in group {
            match hashes.add(exchange) {
                Peers::All if ranks == 1 => {}
                Peers::To(peer) | Peers::From(peer) if peer == rank => {}
                Peers::All => all.extend([Peers::All]),
                // The sender must learn that its data was received, too.
                Peers::To(peer) | Peers::From(peer) => {
                    all.extend([Peers::To(peer), Peers::From(peer)])
                }
            }
        }
        if all.is_empty() {
            return Ok(None);
        }
        let bytes = all.len() * WORD;
        let mut receipt = Self {
            words: Arc::new(pools.inline.take(2 * bytes)?),
            expected: Vec::new(),
        };
        encoder.hold(&receipt.words);
        let on_device = pools
            .device
            .allocate(encoder, bytes, None, IfShort::AcceptLarger)?
            .address();
        let mut group = Vec::new();
        for (index, peers) in all.into_iter().enumerate() {
            let hash = hashes.word(peers);
            // All ranks should have the same hash, so the sum of their words is known in advance.
            let (pattern, sent, expected) = match peers {
                Peers::All => (
                    Pattern::AllReduce(Reduce::Sum),
                    hash,
                    hash.wrapping_mul(ranks as u64),
                ),
                Peers::To(peer) => (Pattern::Send(peer), hash, hash),
                Peers::From(peer) => (Pattern::Receive(peer), 0, hash),
            };
            receipt.words()[index].store(sent, SeqCst);
            receipt.expected.push(expected);
            let is_written = !matches!(peers, Peers::To(_));
            let word = Extent::new(on_device + (index * WORD) as u64, WORD, is_written);
            group.push(Exchange {
                pattern,
                element: u64::TYPE,
                count: 1,
                from: word,
                to: word,
            });
        }
        let half = |index: usize| {
            Extent::new(
                receipt.words.address() + (index * bytes) as u64,
                bytes,
                index == 1,
            )
        };
        let exchange = ReceiptExchange {
            group,
            on_host: [half(0), half(1)],
            on_device: Extent::new(on_device, bytes, true),
        };
        Ok(Some((receipt, exchange)))
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the region is pinned and aligned, and the host accesses it only as these atomics.
        unsafe { std::slice::from_raw_parts(self.words.address() as _, self.words.bytes() / WORD) }
    }

    /// Returns whether all answers are as expected. The call's submission must have ended.
    pub(super) fn is_right(&self) -> bool {
        let came = self.words()[self.expected.len()..].iter();
        came.zip(&self.expected)
            .all(|(came, expected)| came.load(SeqCst) == *expected)
    }

    /// Zeroes the words to send, which makes the receipt wrong for every peer. If the device has
    /// already read them, the call itself has completed, and the receipt rightly stays good.
    pub(super) fn clear(&self) {
        let sent = &self.words()[..self.expected.len()];
        sent.iter().for_each(|word| word.store(0, SeqCst));
    }
}

impl ReceiptExchange {
    /// Enqueues the exchange, which must follow the call itself. `issue` must return only once its
    /// group is on the stream, so that the copy of the answers comes after it.
    pub(super) fn enqueue(
        &self,
        encoder: &Encoder,
        issue: impl FnOnce(&[Exchange]) -> Result<()>,
    ) -> Result<()> {
        let copy = |to, from| {
            // SAFETY: the submission holds both sides, which have the same size.
            encoder.enqueue(Cost::plain(0), |driver, on| unsafe {
                driver.issue(Command::copy(to, from, Route::Kernel), on)
            })
        };
        copy(self.on_device, self.on_host[0])?;
        issue(&self.group)?;
        copy(self.on_host[1], self.on_device)
    }
}
