//! The room for all chains of a `Gpu`, and making and destroying them on our own threads.
//!
//! The driver keeps graphs in a store of its own. To grow that, it waits for the device and stalls every
//! launch meanwhile. It never shrinks it, and reuses the room of graphs that were destroyed. So the
//! `Gpu` fills some of it with *blanks* when it opens, and destroys as many as it needs just before it
//! makes a chain. Making one then holds nobody, and all chains together are bounded. Users' graphs borrow up to half of
//! that room in the same way.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::kept::KeptChain;
use super::shelf::STALE;
use crate::driver::Chain;
use crate::runtime::{Engine, Role};
use crate::sync::{Mutex, Nanos};
use crate::timeline::{SharedGreen, Timeline};

/// Room is counted in *units*, each that of one blank.
const UNIT_NODES: usize = 16;
const UNITS: usize = 256;
/// The device memory of one unit, as measured with driver 580.
const UNIT_BYTES: usize = 144 << 10;

pub(super) fn units(nodes: usize) -> usize {
    nodes.div_ceil(UNIT_NODES)
}

pub(crate) struct Store {
    engine: Arc<Engine>,
    /// Locked while a graph is made or destroyed, so a worker only ever tries to lock it.
    blanks: Mutex<Vec<Chain>>,
    /// The timelines that have asked for a chain.
    users: Mutex<Vec<Weak<Timeline>>>,
    units_in_use: AtomicUsize,
    units_lent: AtomicUsize,
}

/// The room of a user's graph. It is dropped on one of our threads, after that graph was destroyed.
pub(crate) struct GraphReservation {
    store: Arc<Store>,
    units: usize,
}

impl Drop for GraphReservation {
    fn drop(&mut self) {
        self.store
            .add_blanks(&mut self.store.blanks.lock(), self.units);
        self.store.units_lent.fetch_sub(self.units, Relaxed);
    }
}

impl Store {
    /// Gives none if the driver cannot make chains. *Stalls.*
    pub(crate) fn open(engine: &Arc<Engine>) -> Option<Arc<Self>> {
        let store = Self {
            engine: Arc::clone(engine),
            blanks: Mutex::new(Vec::new()),
            users: Mutex::new(Vec::new()),
            units_in_use: 0.into(),
            units_lent: 0.into(),
        };
        store.add_blanks(&mut store.blanks.lock(), UNITS);
        let is_empty = store.blanks.lock().is_empty();
        (!is_empty).then(|| Arc::new(store))
    }

    /// The device memory in queues' chains.
    pub(crate) fn bytes(&self) -> usize {
        self.units_in_use.load(Relaxed) * UNIT_BYTES
    }

    /// A failure only leaves less room, and commands then go one by one.
    fn add_blanks(&self, blanks: &mut Vec<Chain>, count: usize) {
        let blank = |_| self.engine.driver().create_chain(UNIT_NODES, None).ok();
        if self.engine.health.is_open() {
            blanks.extend((0..count).map_while(blank));
        }
    }

    /// Destroys so many blanks, if there are as many.
    fn make_room(&self, blanks: &mut Vec<Chain>, units: usize) -> Option<()> {
        let left = blanks.len().checked_sub(units)?;
        blanks
            .drain(left..)
            .for_each(|blank| _ = self.engine.driver().destroy_chain(blank));
        Some(())
    }

    /// Makes room for a user's graph of so many `nodes`, which the caller then makes at once. It runs on
    /// the loader thread.
    pub(crate) fn lend(self: &Arc<Self>, nodes: usize) -> Option<GraphReservation> {
        let units = units(nodes) + 1;
        (self.units_lent.load(Relaxed) + units <= UNITS / 2).then_some(())?;
        self.make_room(&mut self.blanks.lock(), units)?;
        self.units_lent.fetch_add(units, Relaxed);
        Some(GraphReservation {
            store: Arc::clone(self),
            units,
        })
    }

    /// Has a chain of `len` nodes made for commands of this `shape`, and put on the timeline's shelf.
    pub(super) fn order(self: &Arc<Self>, timeline: Weak<Timeline>, shape: u64, len: usize) {
        let store = Arc::clone(self);
        self.engine.defer(Role::Loader, move |engine| {
            if let Some(timeline) = timeline.upgrade() {
                let made = store.make(&timeline, len);
                let now = engine.now();
                timeline.with_shelf(|it| {
                    it.ended(made.map(|it| KeptChain::new(it, len, shape, now)), now)
                });
            }
            Ok(())
        });
    }

    fn make(&self, timeline: &Arc<Timeline>, len: usize) -> Option<Chain> {
        self.engine.health.admitting().ok()?;
        let stale = self.engine.now().saturating_sub(STALE);
        let has_room = || timeline.with_shelf(|shelf| shelf.has_room(len)) == Some(true);
        if !has_room() {
            self.take_from(timeline, stale);
        }
        if self.blanks.lock().len() < units(len) {
            self.take_from_all(stale);
        }
        has_room().then_some(())?;

        self.make_with(&mut self.blanks.lock(), timeline, len)
    }

    /// Makes a chain on this thread, unless that means waiting. It takes about as long as launching
    /// its commands one by one. The context is bound.
    pub(super) fn make_now(&self, timeline: &Timeline, len: usize) -> Option<Chain> {
        self.make_with(&mut *self.blanks.try_lock()?, timeline, len)
    }

    fn make_with(&self, blanks: &mut Vec<Chain>, timeline: &Timeline, len: usize) -> Option<Chain> {
        self.make_room(blanks, units(len))?;
        let Ok(chain) = self
            .engine
            .driver()
            .create_chain(len, timeline.green().map(|it| it.get()))
        else {
            self.add_blanks(blanks, units(len));
            return None;
        };
        self.units_in_use.fetch_add(units(len), Relaxed);
        let mut users = self.users.lock();
        users.retain(|it| it.strong_count() > 0 && !std::ptr::eq(it.as_ptr(), timeline));
        users.push(timeline.progress.timeline.clone());
        Some(chain)
    }

    /// Destroys every chain that no work in flight has launched. Blocks.
    pub(crate) fn trim(&self) {
        self.take_from_all(Nanos::MAX);
    }

    fn take_from_all(&self, last_used: Nanos) {
        let users: Vec<_> = self.users.lock().iter().filter_map(Weak::upgrade).collect();
        users.iter().for_each(|it| self.take_from(it, last_used));
    }

    /// The driver frees a chain's room only once its launches have ended, so those that run are left.
    fn take_from(&self, timeline: &Timeline, last_used: Nanos) {
        let goes =
            |it: &KeptChain| it.used <= last_used && timeline.progress().is_done(it.position);
        self.destroy(
            timeline
                .with_shelf(|shelf| shelf.take(goes))
                .unwrap_or_default(),
        );
    }

    fn destroy(&self, chains: Vec<KeptChain>) {
        let mut blanks = self.blanks.lock();
        for kept in chains {
            let units = units(kept.len());
            if self.engine.driver().destroy_chain(kept.chain).is_ok() {
                self.add_blanks(&mut blanks, units);
            }
            self.units_in_use.fetch_sub(units, Relaxed);
        }
    }

    /// Their timeline is gone, and its work has ended.
    pub(super) fn destroy_soon(
        self: &Arc<Self>,
        chains: Vec<KeptChain>,
        green: Option<Arc<SharedGreen>>,
    ) {
        let store = Arc::clone(self);
        self.engine.defer(Role::Loader, move |_| {
            let _outlives_the_chains = green;
            store.destroy(chains);
            Ok(())
        });
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let blanks = std::mem::take(self.blanks.get_mut());
        self.engine.defer(Role::Loader, |engine| {
            let destroy = |blank| engine.driver().destroy_chain(blank);
            blanks.into_iter().map(destroy).fold(Ok(()), Result::and)
        });
    }
}
