//! NCCL, between the simulated devices of one process.
//!
//! Each rank is a [`Member`]. The members of one communicator share a [`World`], which carries
//! their messages. A group of collectives becomes one kernel, a [`Group`], which posts the rank's
//! input and finishes when its peers' inputs have come.
//!
//! It behaves as badly as the real NCCL can, so that tests meet the hard cases:
//!
//! - A rank's first collective is not enqueued until all peers have called theirs.
//! - A send waits for its receiver.
//! - When a rank aborts, its peers' kernels end with wrong data and no error, as happens with a
//!   kernel that writes straight to its peer.

mod group;
mod world;

use std::sync::Arc;

use self::group::Group;
pub(crate) use self::world::new_id;
use self::world::{Status, World};
use super::command::Command;
use super::device::Device;
use super::state::Connecting;
use crate::Result;
use crate::driver::StreamRef;
use crate::driver::nccl::{Exchange, IdBytes, Pattern, Rank};

/// One rank of a simulated communicator.
struct Member {
    device: Arc<Device>,
    context: usize,
    world: Arc<World>,
    rank: usize,
    /// The rank's key in `State::connecting`.
    handle: usize,
    /// A group that `issue` has accepted, with the index of its stream. `is_ready` enqueues it.
    pending: Option<(usize, Group)>,
}

pub(super) fn join(
    device: &Arc<Device>,
    context: usize,
    id: &IdBytes,
    rank: usize,
    ranks: usize,
) -> Result<Box<dyn Rank>> {
    let world = World::join(id, rank, ranks, &device.0, context)?;
    Ok(Box::new(Member {
        handle: device.0.lock().new_handle(),
        device: Arc::clone(device),
        context,
        world,
        rank,
        pending: None,
    }))
}

/// Makes a rank fall silent. If its peers are `told`, they get an error.
pub(crate) fn silence(id: &IdBytes, rank: usize, told: bool) {
    if let Some(world) = World::find(id) {
        world.set(
            rank,
            if told {
                Status::Killed
            } else {
                Status::Stopped
            },
        );
    }
}

impl Rank for Member {
    fn is_ready(&mut self) -> Result<bool> {
        let mut state = self.device.0.lock();
        state.enter("ncclCommGetAsyncError", None)?;
        let is_formed = self.world.check(self.rank)?;
        if !is_formed
            || state
                .connecting
                .get(&self.handle)
                .is_some_and(|connecting| (connecting.lacks_peers)())
        {
            return Ok(false);
        }
        state.connecting.remove(&self.handle);
        if let Some((stream, group)) = self.pending.take() {
            state.enqueue(stream, Command::Collective(Arc::new(group)), 1)?;
            self.device.0.stir(&mut state);
        }
        Ok(true)
    }

    unsafe fn issue(&mut self, group: &[Exchange], stream: StreamRef<'_>) -> Result<()> {
        let is_pair = |exchange: &Exchange| {
            matches!(exchange.pattern, Pattern::Send(_) | Pattern::Receive(_))
        };
        let connects = !group.iter().all(is_pair) && self.world.connect(self.rank);
        let mut state = self.device.0.lock();
        state.enter("ncclGroupEnd", None)?;
        state.rules.blocks("a collective")?;
        let is_first = state.code.has_run_nccl.insert(self.context);
        state.refuse_stall(is_first, self.context, "NCCL's first launch")?;
        if self.pending.is_some() {
            return Err(state
                .rules
                .violation("a collective while the last is in progress"));
        }
        if connects {
            let world = Arc::clone(&self.world);
            let connecting = Connecting {
                context: self.context,
                lacks_peers: Box::new(move || world.is_connecting()),
            };
            state.connecting.insert(self.handle, connecting);
        }
        let group = Group::new(&self.world, self.rank, group);
        self.pending = Some((state.stream(stream, None)?, group));
        Ok(())
    }

    fn finalize(&mut self) -> Result<()> {
        self.device.0.lock().enter("ncclCommFinalize", None)
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        let mut state = self.device.0.lock();
        state.enter("ncclCommDestroy", None)?;
        // A peer that was stopped never lets go of its connections.
        let (world, rank) = (Arc::clone(&self.world), self.rank);
        let lacks_peers = Box::new(move || world.has_stopped_peer(rank));
        let context = self.context;
        state.connecting.insert(
            self.handle,
            Connecting {
                context,
                lacks_peers,
            },
        );
        drop(state);
        while self.world.has_stopped_peer(self.rank) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.device.0.lock().connecting.remove(&self.handle);
        Ok(())
    }

    fn abort(self: Box<Self>) -> Result<()> {
        self.world.abort(self.rank);
        let mut state = self.device.0.lock();
        state.connecting.remove(&self.handle);
        state.enter("ncclCommAbort", None)
    }
}
