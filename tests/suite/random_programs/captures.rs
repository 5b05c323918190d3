//! Graphs, refused commands and a second `Gpu`, in random programs.

use cuda_await::{DeviceBuffer, ErrorKind, Graph, Result, Submission};
use proptest::prelude::*;

use super::{LENGTHS, PARTITIONED, World};

/// One thing that a closure or a capture does. Each value that it keeps is its own.
#[derive(Clone, Debug)]
pub enum Command {
    /// Allocates a buffer of this length, and fills it with a value.
    Keep(usize, u32),
    /// The same, but drops the buffer.
    Scratch(usize),
    /// Uploads this `Gpu`'s constant buffer, and keeps the copy.
    Upload,
    /// Uploads the other `Gpu`'s, which a capture refuses. The closure goes on.
    UploadFromPeer,
    /// Drops the buffer that was kept last.
    Drop,
    /// A copy of the wrong length, from a new buffer. The closure goes on.
    Refused(usize),
}

pub const OURS: u32 = 11;
pub const THEIRS: u32 = 22;

pub fn commands() -> impl Strategy<Value = Vec<Command>> {
    let len = || prop::sample::select(&LENGTHS[2..]);
    let command = prop_oneof![
        (len(), 1..100_u32).prop_map(|(len, value)| Command::Keep(len, value)),
        len().prop_map(Command::Scratch),
        Just(Command::Upload),
        Just(Command::UploadFromPeer),
        Just(Command::Drop),
        len().prop_map(Command::Refused),
    ];
    prop::collection::vec(command, 1..6)
}

/// Buffers, each with the value that all its elements must have.
pub type Kept = Vec<(DeviceBuffer<u32>, u32)>;

pub struct Captured {
    pub graph: Graph,
    pub kept: Kept,
    pub replayed: bool,
}

impl World {
    pub fn run_commands(
        &self,
        s: &Submission,
        commands: &[Command],
        in_graph: bool,
    ) -> Result<Kept> {
        let mut kept = Kept::new();
        for command in commands {
            match *command {
                Command::Keep(len, value) => {
                    let mut buffer = s.alloc_zeroed(len)?;
                    s.fill(&mut buffer, value)?;
                    kept.push((buffer, value));
                }
                Command::Scratch(len) => s.fill(&mut s.alloc_zeroed(len)?, u32::MAX)?,
                Command::Upload => kept.push((s.upload(&self.ours)?, OURS)),
                Command::UploadFromPeer => match s.upload(&self.theirs) {
                    Err(error) if in_graph && error.kind() == ErrorKind::InvalidInput => {}
                    uploaded => kept.push((uploaded?, THEIRS)),
                },
                Command::Drop => drop(kept.pop()),
                Command::Refused(len) => {
                    let refused =
                        s.copy(&s.alloc_zeroed::<u32>(len)?, &mut s.alloc_zeroed(len + 1)?);
                    assert!(refused.is_err());
                }
            }
        }
        Ok(kept)
    }

    /// The capture is on a queue that is never held, and is skipped if that has no room.
    pub async fn capture(&mut self, commands: &[Command], while_held: bool) {
        let hold = while_held.then(|| self.rig.sim().hold_all());
        let mut kept = None;
        let queue = self.rig.queue.clone();
        let mut capture = Box::pin(queue.capture(|s| {
            kept = Some(self.run_commands(s, commands, true)?);
            Ok(())
        }));
        let mut graph = futures::poll!(&mut capture);
        drop(hold);
        if graph.is_pending() {
            self.rig.settle().await;
            graph = futures::poll!(&mut capture);
        }
        drop(capture);
        if let std::task::Poll::Ready(graph) = graph {
            let captured = self.check(graph).zip(kept).map(|(graph, kept)| Captured {
                graph,
                kept,
                replayed: false,
            });
            self.graphs.extend(captured);
        }
    }

    pub fn replay(&mut self, queue: usize, graph: usize) {
        if let Some(index) = graph.checked_rem(self.graphs.len()) {
            let replay = self.queues[queue].try_submit(|s| s.replay(&self.graphs[index].graph));
            if queue == PARTITIONED {
                return assert!(replay.is_err(), "a graph was replayed in another partition");
            }
            self.graphs[index].replayed |= self.check(replay).is_some();
        }
    }

    /// Its buffers live on. They are zero unless it was replayed.
    pub fn drop_graph(&mut self, graph: usize) {
        if let Some(index) = graph.checked_rem(self.graphs.len()) {
            let Captured { kept, replayed, .. } = self.graphs.swap_remove(index);
            let expected = |(buffer, value)| (buffer, if replayed { value } else { 0 });
            self.kept.extend(kept.into_iter().map(expected));
        }
    }
}
