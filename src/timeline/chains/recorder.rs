//! Recording a timeline's commands, and flushing them to its stream.
//!
//! Only the thread that has the timeline's turn records. But any thread may flush, when its own
//! work must be ordered after a command that is still in the record. The recorder's lock serialises
//! them. Each flush adds its result to [`Flushed`], where the open submission collects it at its
//! own next flush. So the submission is charged for its commands, and learns of a refusal,
//! whichever thread issued them.

use std::ops::Range;
use std::sync::Arc;

use super::cache::ChainCache;
use super::kept::KeptChain;
use super::record::{Note, Record, mix};
use super::store::Store;
use crate::driver::{Command, Operation};
use crate::sync::Mutex;
use crate::timeline::{SharedGreen, Timeline};
use crate::{Error, Result};

/// How many patched nodes are charged as one place in the launch queue. The driver blocks at about
/// seven for each place, so this leaves a margin.
const PATCHES_PER_PLACE: usize = 5;

/// The least length of a part, when a long record is cut into several chains. Patching this many
/// nodes takes the host as long as a few more launches cost the device.
const PART: usize = 14;
const MOST_PARTS: usize = 8;

/// A timeline's record, and its cache of chains.
pub(in crate::timeline) struct Recorder {
    store: Arc<Store>,
    /// The green context of the timeline's partition, which must outlive the chains.
    green: Option<Arc<SharedGreen>>,
    /// Only the thread that has the timeline's turn records, but any may flush.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    record: Record,
    cache: ChainCache,
    flushed: Flushed,
    /// How many commands have gone in chains, for the statistics.
    chained: u64,
}

/// What has reached the driver since the open submission last asked.
#[derive(Default)]
pub(crate) struct Flushed {
    /// The places in the launch queue that the commands took.
    pub(crate) places: usize,
    pub(crate) refusal: Option<Refusal>,
}

/// The driver's refusal of a recorded command. The commands after it were left out, except for
/// those that initialise a new buffer.
pub(crate) struct Refusal {
    pub(crate) error: Error,
    /// Whether such an initialisation failed too, so that a buffer may still show an earlier
    /// buffer's contents.
    pub(crate) left_uninitialised: bool,
}

impl Recorder {
    pub(in crate::timeline) fn new(store: &Arc<Store>, green: Option<&Arc<SharedGreen>>) -> Self {
        Self {
            store: Arc::clone(store),
            green: green.cloned(),
            state: Mutex::new(State::default()),
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let chains = self.state.get_mut().cache.take(|_| true);
        if !chains.is_empty() {
            self.store.destroy_soon(chains, self.green.take());
        }
    }
}

impl Timeline {
    /// Whether commands may wait in the record.
    ///
    /// They may not once other code has the stream. That code can launch at any moment without our
    /// knowing, and expects to come after our earlier commands.
    pub(crate) fn can_record(&self) -> bool {
        self.recorder.is_some() && !self.is_exposed()
    }

    /// Adds a command of the open submission to the record. The caller has checked `can_record`.
    /// Fails if the driver has refused an earlier command.
    ///
    /// # Safety
    ///
    /// As for `Driver::issue`. The submission flushes before it ends.
    pub(crate) unsafe fn record(&self, command: Command<'_>, note: Note<'_>) -> Result<()> {
        let mut state = self.recorder.as_ref().expect("it can record").state.lock();
        if let Some(refusal) = &state.flushed.refusal {
            return Err(refusal.error.clone());
        }
        state.record.push(command, note);
        Ok(())
    }

    /// Puts the record on the stream, on behalf of the open submission, and returns the result of
    /// all flushes since its last call. The context must be bound.
    ///
    /// `may_cut` is given the number of commands. If it agrees, a record that needs many patches
    /// goes as several chains, so that the device starts while the rest is being patched.
    pub(crate) fn flush(&self, may_cut: impl FnOnce(usize) -> bool) -> Flushed {
        self.recorder
            .as_ref()
            .map_or_else(Flushed::default, |recorder| {
                let mut state = recorder.state.lock();
                self.issue_record(recorder, &mut state, may_cut);
                std::mem::take(&mut state.flushed)
            })
    }

    /// Makes a chain for the recorded commands, if they would otherwise be issued one by one. The
    /// context is bound.
    pub(crate) fn make_chain_now(&self) {
        let Some(recorder) = &self.recorder else {
            return;
        };
        let State { record, cache, .. } = &mut *recorder.state.lock();
        if record.is_worth_chaining()
            && cache.lacks(record, record.shape())
            && let Some(chain) = recorder.store.make_now(self, record.len())
        {
            cache.add(KeptChain::new(
                chain,
                record.len(),
                record.shape(),
                self.engine.now(),
            ));
        }
    }

    /// Puts the record on the stream, so that other work can be ordered after it. The open
    /// submission gets the result from its next `flush`.
    pub(in crate::timeline) fn flush_for_others(&self) {
        if let Some(recorder) = &self.recorder {
            self.issue_record(recorder, &mut recorder.state.lock(), |_| false);
        }
    }

    pub(in crate::timeline) fn chained(&self) -> u64 {
        self.recorder
            .as_ref()
            .map_or(0, |recorder| recorder.state.lock().chained)
    }

    pub(super) fn with_cache<T>(&self, edit: impl FnOnce(&mut ChainCache) -> T) -> Option<T> {
        self.recorder
            .as_ref()
            .map(|recorder| edit(&mut recorder.state.lock().cache))
    }

    /// Issues and clears the record: as one chain, as several, or command by command.
    fn issue_record(
        &self,
        recorder: &Recorder,
        state: &mut State,
        may_cut: impl FnOnce(usize) -> bool,
    ) {
        let (len, shape) = (state.record.len(), state.record.shape());
        if !state.record.is_worth_chaining() {
            self.issue_each(state, 0..len);
            return state.record.clear();
        }
        let count = (len / PART).min(MOST_PARTS);
        let parts = (0..count).map(|index| {
            (
                len * index / count..len * (index + 1) / count,
                mix(shape, index as u64 + 1),
            )
        });
        // Cutting pays only if most nodes will need a patch, and needs a chain for each part.
        // Missing chains are requested one at a time, and until all exist the record goes whole.
        let mut is_cut = count > 1 && state.cache.is_changing(shape) && may_cut(len);
        let mut lacking = parts
            .clone()
            .filter(|(part, shape)| is_cut && !state.cache.has_own(*shape, part.len()));
        if let Some((part, shape)) = lacking.next() {
            is_cut = false;
            if state.cache.misses(shape, part.len(), self.engine.now()) {
                recorder
                    .store
                    .request_chain(self.progress.timeline.clone(), shape, part.len());
            }
        }
        let issue = |(part, shape): (Range<usize>, u64)| {
            let patched = self.issue_chain(recorder, state, part.clone(), shape);
            patched.unwrap_or_else(|| {
                self.issue_each(state, part);
                0
            })
        };
        let patched: usize = if is_cut {
            parts.map(issue).sum()
        } else {
            [(0..len, shape)].into_iter().map(issue).sum()
        };
        if count > 1 {
            state.cache.set_changing(shape, patched > PART);
        }
        state.record.clear();
    }

    /// Launches a `part` of the record as a chain, and returns the places of the commands that had
    /// to be patched in. Returns `None` if nothing was launched, in which case the caller issues
    /// the part command by command.
    fn issue_chain(
        &self,
        recorder: &Recorder,
        state: &mut State,
        part: Range<usize>,
        shape: u64,
    ) -> Option<usize> {
        state.flushed.refusal.is_none().then_some(())?;
        let now = self.engine.now();
        let choice = state.cache.choose(&state.record, part.clone(), shape, now);
        if choice.wants_chain {
            recorder
                .store
                .request_chain(self.progress.timeline.clone(), shape, part.len());
        }
        let chain = choice.chain?;
        (chain.used, chain.position) = (now, self.progress.open.position());
        // SAFETY: the caller of `Timeline::record` vouched for each recorded command.
        let launched = unsafe {
            chain.launch(
                &**self.engine.driver(),
                &state.record,
                part.clone(),
                self.stream(),
            )
        };
        // Some kernels cannot be patched in, such as one that launches kernels itself. The error
        // can be dropped, as a real fault shows again when the commands go one by one.
        let patched = launched.inspect_err(|_| state.cache.refuse(shape)).ok()?;
        state.chained += part.len() as u64;
        state.flushed.places += 1 + patched / PATCHES_PER_PLACE;
        Some(patched)
    }

    /// Issues a `part` of the record command by command. After a refusal, only commands that
    /// initialise a buffer are still issued.
    fn issue_each(&self, state: &mut State, part: Range<usize>) {
        let State {
            record, flushed, ..
        } = state;
        for index in part {
            let (command, note) = (record.command(index), record.note(index));
            // SAFETY: the caller of `Timeline::record` vouched for each recorded command.
            let issue = || unsafe { self.engine.driver().issue(command, self.stream()) };
            if flushed.refusal.is_none() {
                flushed.refusal = issue().err().map(|error| Refusal {
                    error: match command.operation {
                        Operation::Launch { .. } => {
                            error.during(format_args!("launching {:?}", note.name))
                        }
                        _ => error,
                    },
                    left_uninitialised: false,
                });
            }
            match &mut flushed.refusal {
                Some(_) if !note.initialises => continue,
                // The closure may have kept the buffer, which must not show an earlier one's contents.
                Some(refusal) => refusal.left_uninitialised |= issue().is_err(),
                None => {}
            }
            flushed.places += note.places;
        }
    }
}
