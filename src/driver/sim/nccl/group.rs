//! The kernel of one group. Each rank sends its whole input to all that take part, and works out its
//! own output.

use std::slice;
use std::sync::Arc;

use smallvec::SmallVec;

use super::world::{Lane, Route, World};
use crate::driver::Extent;
use crate::driver::nccl::{Exchange, Pattern};
use crate::driver::sim::command::Collective;

/// What an output holds if its data never came.
const WRONG: u8 = 0x5A;

pub(super) struct Group {
    world: Arc<World>,
    rank: usize,
    exchanges: Vec<Exchange>,
    /// The route of each message that the exchanges expect, in order.
    incoming: Vec<Route>,
}

/// The ranks that an exchange talks to, and the lanes that it sends and listens on.
fn partners(pattern: Pattern, ranks: usize) -> (std::ops::Range<usize>, Lane, Lane) {
    match pattern {
        Pattern::Send(peer) => (peer..peer + 1, Lane::Sends, Lane::Arrivals),
        Pattern::Receive(peer) => (peer..peer + 1, Lane::Arrivals, Lane::Sends),
        _ => (0..ranks, Lane::Collectives, Lane::Collectives),
    }
}

impl Group {
    pub(super) fn new(world: &Arc<World>, rank: usize, exchanges: &[Exchange]) -> Self {
        let routes = |exchange: &Exchange| {
            let (peers, _, lane) = partners(exchange.pattern, world.ranks);
            peers.map(move |peer| (peer, rank, lane))
        };
        Self {
            world: Arc::clone(world),
            rank,
            exchanges: exchanges.into(),
            incoming: exchanges.iter().flat_map(routes).collect(),
        }
    }

    /// Computes this rank's output from its partners' inputs. Returns `None` if an input is too
    /// short, which means that the ranks' calls do not match.
    fn output(&self, exchange: &Exchange, inputs: &[Arc<[u8]>]) -> Option<Vec<u8>> {
        let size = exchange.element.size;
        let (how, first) = match exchange.pattern {
            Pattern::Broadcast(root) => return Some(inputs[root].to_vec()),
            Pattern::AllGather | Pattern::Send(_) | Pattern::Receive(_) => {
                return Some(inputs.concat());
            }
            Pattern::AllReduce(how) | Pattern::Reduce(how, _) => (how, 0),
            Pattern::ReduceScatter(how) => (how, self.rank * exchange.count),
        };
        let mut output = Vec::new();
        for index in first..first + exchange.count {
            let elements = inputs
                .iter()
                .map(|input| input.get(index * size..(index + 1) * size));
            output.extend((exchange.element.reduce)(
                how,
                &elements.collect::<Option<Vec<_>>>()?,
            ));
        }
        Some(output)
    }
}

impl Collective for Group {
    fn extents(&self) -> SmallVec<[Extent; 16]> {
        self.exchanges
            .iter()
            .flat_map(|it| [it.from, it.to])
            .collect()
    }

    unsafe fn start(&self) {
        let mut messages = Vec::new();
        for Exchange { pattern, from, .. } in &self.exchanges {
            // SAFETY: the caller's promise. An empty buffer may have no address.
            let input: Arc<[u8]> =
                unsafe { slice::from_raw_parts(from.start.max(1) as _, from.bytes) }.into();
            let (peers, lane, _) = partners(*pattern, self.world.ranks);
            messages.extend(peers.map(|peer| ((self.rank, peer, lane), Arc::clone(&input))));
        }
        self.world.post(self.rank, messages);
    }

    fn can_finish(&self) -> bool {
        self.world.can_collect(self.rank, &self.incoming)
    }

    unsafe fn finish(&self) {
        let mut messages = self.world.collect(self.rank, &self.incoming);
        for exchange @ Exchange { pattern, to, .. } in &self.exchanges {
            let count = partners(*pattern, self.world.ranks).0.len();
            let inputs = messages
                .as_mut()
                .map(|all| Vec::from_iter(all.drain(..count)));
            if to.write && to.bytes > 0 {
                // SAFETY: the caller's promise.
                let to = unsafe { slice::from_raw_parts_mut(to.start as *mut u8, to.bytes) };
                match inputs.and_then(|inputs| self.output(exchange, &inputs)) {
                    Some(output) if output.len() == to.len() => to.copy_from_slice(&output),
                    _ => to.fill(WRONG),
                }
            }
        }
    }
}
