//! Recording a timeline's commands, and flushing them to its stream.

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

/// The driver blocks at about seven patched nodes for each place.
const PATCHES_PER_PLACE: usize = 5;

/// Patching this many nodes takes as long as a few more launches cost the device.
const PART: usize = 14;
const MOST_PARTS: usize = 8;

pub(in crate::timeline) struct Recorder {
    store: Arc<Store>,
    green: Option<Arc<SharedGreen>>,
    /// Only the thread that has the timeline's turn records, but any may flush.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    record: Record,
    cache: ChainCache,
    flushed: Flushed,
    /// The commands that have gone in chains.
    chained: u64,
}

/// What has reached the driver since the open submission last asked.
#[derive(Default)]
pub(crate) struct Flushed {
    pub(crate) places: usize,
    pub(crate) refusal: Option<Refusal>,
}

/// The driver refused a command. Later ones were left out, but for those that initialise a buffer.
pub(crate) struct Refusal {
    pub(crate) error: Error,
    /// It refused one of those too.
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
    /// Whether commands can wait for a flush. Other code that has the stream may launch there at any
    /// moment, unseen, and expects to come after them.
    pub(crate) fn can_record(&self) -> bool {
        self.recorder.is_some() && !self.is_exposed()
    }

    /// Adds a command of the open submission, if the timeline `can_record`.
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

    /// Puts what is recorded on the stream, for the open submission itself. The context is bound.
    ///
    /// If it `may_cut`, commands that need many patches go as several chains, so that the device starts
    /// while the rest is patched.
    pub(crate) fn flush(&self, may_cut: impl FnOnce(usize) -> bool) -> Flushed {
        self.recorder
            .as_ref()
            .map_or_else(Flushed::default, |recorder| {
                let mut state = recorder.state.lock();
                self.issue_record(recorder, &mut state, may_cut);
                std::mem::take(&mut state.flushed)
            })
    }

    /// Makes a chain for what is recorded, if it would otherwise go one by one. The context is bound.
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

    /// Like `flush`, for other work that comes after the open submission. That hears of it later.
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
        let mut is_cut = count > 1 && state.cache.is_changing(shape) && may_cut(len);
        let mut lacking = parts
            .clone()
            .filter(|(part, shape)| is_cut && !state.cache.has_own(*shape, part.len()));
        if let Some((part, shape)) = lacking.next() {
            is_cut = false;
            if state.cache.misses(shape, part.len(), self.engine.now()) {
                recorder
                    .store
                    .order(self.progress.timeline.clone(), shape, part.len());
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

    /// Returns the places of the commands that were patched in, unless nothing was issued.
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
                .order(self.progress.timeline.clone(), shape, part.len());
        }
        let chain = choice.chain?;
        (chain.used, chain.position) = (now, self.progress.open.position());
        // SAFETY: `record` was promised it.
        let launched = unsafe {
            chain.launch(
                &**self.engine.driver(),
                &state.record,
                part.clone(),
                self.stream(),
            )
        };
        // A kernel that launches kernels cannot be patched in. Any real fault shows again one by one.
        let patched = launched.inspect_err(|_| state.cache.refuse(shape)).ok()?;
        state.chained += part.len() as u64;
        state.flushed.places += 1 + patched / PATCHES_PER_PLACE;
        Some(patched)
    }

    fn issue_each(&self, state: &mut State, part: Range<usize>) {
        let State {
            record, flushed, ..
        } = state;
        for index in part {
            let (command, note) = (record.command(index), record.note(index));
            // SAFETY: `record` was promised it.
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
