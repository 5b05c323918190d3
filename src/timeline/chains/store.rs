//! The room for all chains of a `Gpu`, and making and destroying them on our own threads.
//!
//! The driver keeps graphs in a store of its own. To grow that, it waits for the device and stalls every
//! launch meanwhile. It never shrinks it, and reuses the room of graphs that were destroyed. So the
//! `Gpu` fills some of it with *placeholders* when it opens, and destroys as many as it needs just before it
//! makes a chain. Making one then holds nobody, and all chains together are bounded. Users' graphs borrow up to half of
//! that room in the same way.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::cache::STALE;
use super::kept::{KeptChain, UNIT_NODES, units};
use crate::driver::Chain;
use crate::runtime::{Engine, Role};
use crate::sync::{Mutex, Nanos};
use crate::timeline::{SharedGreen, Timeline};

const UNITS: usize = 256;
/// The device memory of one unit, as measured with driver 580.
const UNIT_BYTES: usize = 144 << 10;

pub(crate) struct Store {
    engine: Arc<Engine>,
    /// Locked while a graph is made or destroyed, so a worker only ever tries to lock it.
    placeholders: Mutex<Vec<Chain>>,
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
            .add_placeholders(&mut self.store.placeholders.lock(), self.units);
        self.store.units_lent.fetch_sub(self.units, Relaxed);
    }
}

impl Store {
    /// Gives none if the driver cannot make chains. *Stalls.*
    pub(crate) fn open(engine: &Arc<Engine>) -> Option<Arc<Self>> {
        let store = Self {
            engine: Arc::clone(engine),
            placeholders: Mutex::new(Vec::new()),
            users: Mutex::new(Vec::new()),
            units_in_use: 0.into(),
            units_lent: 0.into(),
        };
        store.add_placeholders(&mut store.placeholders.lock(), UNITS);
        let is_empty = store.placeholders.lock().is_empty();
        (!is_empty).then(|| Arc::new(store))
    }

    /// The device memory in queues' chains.
    pub(crate) fn bytes(&self) -> usize {
        self.units_in_use.load(Relaxed) * UNIT_BYTES
    }

    /// A failure only leaves less room, and commands then go one by one.
    fn add_placeholders(&self, placeholders: &mut Vec<Chain>, count: usize) {
        let placeholder = |_| self.engine.driver().create_chain(UNIT_NODES, None).ok();
        if self.engine.health.is_open() {
            placeholders.extend((0..count).map_while(placeholder));
        }
    }

    /// Destroys so many placeholders, if there are as many.
    fn make_room(&self, placeholders: &mut Vec<Chain>, units: usize) -> Option<()> {
        let left = placeholders.len().checked_sub(units)?;
        placeholders
            .drain(left..)
            .for_each(|placeholder| _ = self.engine.driver().destroy_chain(placeholder));
        Some(())
    }

    /// Makes room for a user's graph of so many `nodes`, which the caller then makes at once. It runs on
    /// the loader thread.
    pub(crate) fn lend(self: &Arc<Self>, nodes: usize) -> Option<GraphReservation> {
        let units = units(nodes) + 1;
        (self.units_lent.load(Relaxed) + units <= UNITS / 2).then_some(())?;
        self.make_room(&mut self.placeholders.lock(), units)?;
        self.units_lent.fetch_add(units, Relaxed);
        Some(GraphReservation {
            store: Arc::clone(self),
            units,
        })
    }

    /// Has a chain of `len` nodes made for commands of this `shape`, and put on the timeline's cache.
    pub(super) fn order(self: &Arc<Self>, timeline: Weak<Timeline>, shape: u64, len: usize) {
        let store = Arc::clone(self);
        self.engine.defer(Role::Loader, move |engine| {
            if let Some(timeline) = timeline.upgrade() {
                let made = store.make(&timeline, len);
                let now = engine.now();
                timeline.with_cache(|cache| {
                    cache.ended(
                        made.map(|chain| KeptChain::new(chain, len, shape, now)),
                        now,
                    )
                });
            }
            Ok(())
        });
    }

    fn make(&self, timeline: &Arc<Timeline>, len: usize) -> Option<Chain> {
        self.engine.health.admitting().ok()?;
        let stale = self.engine.now().saturating_sub(STALE);
        let has_room = || timeline.with_cache(|cache| cache.has_room(len)) == Some(true);
        if !has_room() {
            self.take_from(timeline, stale);
        }
        if self.placeholders.lock().len() < units(len) {
            self.take_from_all(stale);
        }
        has_room().then_some(())?;

        self.make_with(&mut self.placeholders.lock(), timeline, len)
    }

    /// Makes a chain on this thread, unless that means waiting. It takes about as long as launching
    /// its commands one by one. The context is bound.
    pub(super) fn make_now(&self, timeline: &Timeline, len: usize) -> Option<Chain> {
        self.make_with(&mut *self.placeholders.try_lock()?, timeline, len)
    }

    fn make_with(
        &self,
        placeholders: &mut Vec<Chain>,
        timeline: &Timeline,
        len: usize,
    ) -> Option<Chain> {
        self.make_room(placeholders, units(len))?;
        let Ok(chain) = self
            .engine
            .driver()
            .create_chain(len, timeline.green().map(|it| it.get()))
        else {
            self.add_placeholders(placeholders, units(len));
            return None;
        };
        self.units_in_use.fetch_add(units(len), Relaxed);
        let mut users = self.users.lock();
        users.retain(|user| user.strong_count() > 0 && !std::ptr::eq(user.as_ptr(), timeline));
        users.push(timeline.progress.timeline.clone());
        Some(chain)
    }

    /// Destroys every chain that no work in flight has launched. Blocks.
    pub(crate) fn trim(&self) {
        self.take_from_all(Nanos::MAX);
    }

    fn take_from_all(&self, last_used: Nanos) {
        let users: Vec<_> = self.users.lock().iter().filter_map(Weak::upgrade).collect();
        users
            .iter()
            .for_each(|user| self.take_from(user, last_used));
    }

    /// The driver frees a chain's room only once its launches have ended, so those that run are left.
    fn take_from(&self, timeline: &Timeline, last_used: Nanos) {
        let goes = |chain: &KeptChain| {
            chain.used <= last_used && timeline.progress().is_done(chain.position)
        };
        self.destroy(
            timeline
                .with_cache(|cache| cache.take(goes))
                .unwrap_or_default(),
        );
    }

    fn destroy(&self, chains: Vec<KeptChain>) {
        let mut placeholders = self.placeholders.lock();
        for kept in chains {
            let units = units(kept.len());
            if self.engine.driver().destroy_chain(kept.chain).is_ok() {
                self.add_placeholders(&mut placeholders, units);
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
        let placeholders = std::mem::take(self.placeholders.get_mut());
        self.engine.defer(Role::Loader, |engine| {
            let destroy = |placeholder| engine.driver().destroy_chain(placeholder);
            placeholders
                .into_iter()
                .map(destroy)
                .fold(Ok(()), Result::and)
        });
    }
}
