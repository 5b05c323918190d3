//! Proof that no rank gave up in the middle of a collective.
//!
//! A kernel that is aborted stops waiting, but goes on telling its peers that data has come. So a peer's
//! kernel can end with wrong data and no error. Each call is therefore followed by a small exchange
//! between the same ranks, of words that they read from the host only then. A rank clears its words
//! before it aborts, so its peers get a wrong receipt or none.
//!
//! A word is a hash of all calls between those ranks so far. That keeps stale data from passing, and
//! also finds ranks that are out of step.
//!
//! A rank knows when it has aborted, so it needs no receipt from itself. A plain communicator has none
//! at all, as its peers would take one for their next call.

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

/// The ranks that an exchange is between.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Peers {
    All,
    To(usize),
    From(usize),
}

/// The hash of all calls so far, for each.
#[derive(Default)]
pub(super) struct Hashes(HashMap<Peers, u64>);

impl Hashes {
    /// Ranks may have been built apart, so this cannot use the standard library's hasher.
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

    /// That of a pair covers both directions. It is the same for one's `To` and the other's `From`.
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

/// It is never zero.
fn mix(hash: u64, part: u64) -> u64 {
    (hash.rotate_left(23) ^ part)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(31)
        .max(1)
}

/// The words of one call.
pub(super) struct Receipt {
    /// Pinned memory with the words to send, and then those that came back.
    words: Arc<Region>,
    expected: Vec<u64>,
}

/// Their place on the device.
pub(super) struct ReceiptExchange {
    group: Vec<Exchange>,
    on_host: [Extent; 2],
    on_device: Extent,
}

impl Receipt {
    /// Takes memory that the submission holds, and enqueues no exchange yet. It gives nothing if no
    /// other rank takes part.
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
            .allocate(encoder, bytes, None, IfShort::MakeDo)?
            .address();
        let mut group = Vec::new();
        for (index, peers) in all.into_iter().enumerate() {
            let hash = hashes.word(peers);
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
        // SAFETY: the region is pinned and aligned, and the host uses it only through this.
        unsafe { std::slice::from_raw_parts(self.words.address() as _, self.words.bytes() / WORD) }
    }

    /// The submission has ended.
    pub(super) fn is_right(&self) -> bool {
        let came = self.words()[self.expected.len()..].iter();
        came.zip(&self.expected)
            .all(|(came, expected)| came.load(SeqCst) == *expected)
    }

    /// Makes it wrong for every peer, unless the device has already got past the call itself.
    pub(super) fn clear(&self) {
        let sent = &self.words()[..self.expected.len()];
        sent.iter().for_each(|word| word.store(0, SeqCst));
    }
}

impl ReceiptExchange {
    /// Enqueues it after the call itself. `issue` returns once a group is on the stream.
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
