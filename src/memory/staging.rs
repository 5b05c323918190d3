//! The pinned reserve through which plain slices are copied, a piece at a time.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use super::pinned::Pinned;
use super::{Allocation, Operand, PinnedPool};
use crate::Result;
use crate::poller::{Access, Engine, Place, Thread, Timer};
use crate::sync::{MILLISECOND, Mutex, Nanos};

/// Copying this much keeps a worker for a fraction of a millisecond.
pub(crate) const PIECE_BYTES: usize = 1 << 20;
const RESERVE_BYTES: usize = 16 * PIECE_BYTES;
const SPILL_PERIOD: Nanos = 5 * MILLISECOND;

pub(crate) struct Staging {
    reserve: Arc<PinnedPool>,
    downloads: Mutex<Downloads>,
}

#[derive(Default)]
struct Downloads {
    pieces: Vec<Weak<Piece>>,
    /// A transfer is short of staging, and the timer is set.
    spilling: bool,
}

impl Staging {
    /// Blocks.
    pub(super) fn open(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            reserve: PinnedPool::reserve(engine, RESERVE_BYTES, 256)?,
            downloads: Mutex::new(Downloads::default()),
        }))
    }

    pub(crate) fn place(&self) -> Place<'_, Pinned> {
        Place::new(&self.reserve.gate)
    }

    /// Takes between 1 and `PIECE_BYTES` bytes, which still hold what an earlier transfer left.
    pub(crate) fn poll_take(
        self: &Arc<Self>,
        place: &mut Place<'_, Pinned>,
        bytes: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Arc<Allocation>>> {
        let granted = place.poll_take(self.reserve.want([bytes]), cx);
        if granted.is_pending() && !std::mem::replace(&mut self.downloads.lock().spilling, true) {
            let timer = Arc::clone(self);
            self.reserve.engine().set_timer(SPILL_PERIOD, timer);
        }
        granted.map(|starts| Ok(self.reserve.wrap(starts??[0], bytes)))
    }

    /// Tracks staging that work has been told to write.
    pub(crate) fn expect(&self, allocation: Arc<Allocation>) -> Arc<Piece> {
        let piece = Arc::new(Piece(Mutex::new(Contents::Staged(allocation))));
        let pieces = &mut self.downloads.lock().pieces;
        if pieces.len() == pieces.capacity() {
            pieces.retain(|piece| piece.strong_count() > 0);
        }
        pieces.push(Arc::downgrade(&piece));
        piece
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.reserve.trim()
    }
}

/// While transfers wait, downloads that nobody collects move to the heap and make way.
impl Timer for Staging {
    fn tick(self: Arc<Self>) -> Option<Nanos> {
        let mut downloads = self.downloads.lock();
        downloads.spilling = self.reserve.gate.waiting() > 0;
        let pieces = downloads.spilling.then(|| downloads.pieces.clone())?;
        drop(downloads);
        self.reserve.engine().defer(Thread::Memory, move |_| {
            let live = pieces.iter().filter_map(Weak::upgrade);
            live.for_each(|piece| piece.spill());
            Ok(())
        });
        Some(SPILL_PERIOD)
    }
}

/// Part of a download.
pub(crate) struct Piece(Mutex<Contents>);

enum Contents {
    Staged(Arc<Allocation>),
    Spilled(Vec<u8>),
}

impl Contents {
    /// Fails unless the work that writes the bytes has finished.
    fn bytes(&self) -> Result<&[u8]> {
        match self {
            Self::Staged(staged) => {
                staged.try_free_for(Access::Read)?;
                // SAFETY: one work writes a piece, and it is done.
                Ok(unsafe { std::slice::from_raw_parts(staged.host_pointer(), staged.bytes()) })
            }
            Self::Spilled(bytes) => Ok(bytes),
        }
    }
}

impl Piece {
    /// Copies `bytes` into fresh staging of the same size, and describes it.
    pub(crate) fn stage<'a>(staged: &'a mut Arc<Allocation>, bytes: &[u8]) -> Operand<'a> {
        assert!(Arc::get_mut(staged).is_some() && staged.bytes() == bytes.len());
        // SAFETY: the sizes match, and as it is not shared, no work is using it.
        unsafe {
            bytes
                .as_ptr()
                .copy_to_nonoverlapping(staged.host_pointer(), bytes.len())
        };
        Operand::whole(staged, bytes.len())
    }

    pub(crate) fn copy_to(&self, target: &mut [u8]) -> Result<()> {
        target.copy_from_slice(self.0.lock().bytes()?);
        Ok(())
    }

    fn spill(&self) {
        let mut contents = self.0.lock();
        if let (Contents::Staged(_), Ok(bytes)) = (&*contents, contents.bytes()) {
            let spilled = Contents::Spilled(bytes.to_vec());
            let staged = std::mem::replace(&mut *contents, spilled);
            // Returning the staging wakes a task.
            drop(contents);
            drop(staged);
        }
    }
}
