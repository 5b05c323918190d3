//! The driver's memory for all chains of a `Gpu`, and making and destroying chains in it. *Room*
//! here means that memory, and not places in the launch queue.
//!
//! The driver keeps graphs in a store of its own. To grow that store it waits for an idle device,
//! and stalls every launch meanwhile. It never shrinks the store, and reuses the room of graphs
//! that were destroyed.
//!
//! So when a `Gpu` opens, it fills some of the store with *placeholders*: chains that are never
//! launched. Just before it makes a real chain, it destroys enough placeholders to make room.
//! Making a chain then stalls nobody, and the memory of all chains together is bounded. Users'
//! graphs may reserve up to half of the room in the same way.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::cache::STALE;
use super::kept::{KeptChain, UNIT_NODES, units};
use crate::driver::Chain;
use crate::runtime::{Engine, Role};
use crate::sync::{Mutex, Nanos};
use crate::timeline::{SharedGreen, Timeline};

/// How many placeholders a `Gpu` starts with. Each takes one unit.
const UNITS: usize = 256;
/// The device memory of one unit, as measured with driver 580.
const UNIT_BYTES: usize = 144 << 10;

pub(crate) struct Store {
    engine: Arc<Engine>,
    /// Locked while a graph is made or destroyed, which is slow. So a worker only ever uses
    /// `try_lock`.
    placeholders: Mutex<Vec<Chain>>,
    /// The timelines for which a chain has been made, and from which stale chains can be taken.
    users: Mutex<Vec<Weak<Timeline>>>,
    /// The units in queues' chains.
    units_in_use: AtomicUsize,
    /// The units that users' graphs have reserved.
    units_lent: AtomicUsize,
}

/// The room that a user's graph has taken from the store. Dropping it makes placeholders again, so
/// it must be dropped on one of our threads, after the graph is destroyed.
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
    /// Makes the store and its placeholders. Returns `None` if the driver cannot make chains.
    /// *Stalls.*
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

    /// Makes up to `count` placeholders. A failure is ignored: it only leaves less room, so that
    /// more commands go one by one.
    fn add_placeholders(&self, placeholders: &mut Vec<Chain>, count: usize) {
        let placeholder = |_| self.engine.driver().create_chain(UNIT_NODES, None).ok();
        if self.engine.health.is_open() {
            placeholders.extend((0..count).map_while(placeholder));
        }
    }

    /// Destroys `units` placeholders. Returns `None`, and destroys nothing, if there are too few.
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

    /// Has the loader thread make a chain of `len` nodes for commands of this `shape`, and put it
    /// in the timeline's cache.
    pub(super) fn request_chain(
        self: &Arc<Self>,
        timeline: Weak<Timeline>,
        shape: u64,
        len: usize,
    ) {
        let store = Arc::clone(self);
        self.engine.defer(Role::Loader, move |engine| {
            if let Some(timeline) = timeline.upgrade() {
                let made = store.make(&timeline, len);
                let now = engine.now();
                timeline.with_cache(|cache| {
                    cache.end_request(
                        made.map(|chain| KeptChain::new(chain, len, shape, now)),
                        now,
                    )
                });
            }
            Ok(())
        });
    }

    /// Makes a chain on the loader thread. If room is short, it first evicts stale chains: the
    /// timeline's own, and then those of all timelines.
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

    /// Makes a chain on this thread, unless another thread is using the store. That takes about as
    /// long as launching `len` commands one by one. The context must be bound.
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

    /// Destroys the timeline's chains that have not been used since `last_used`. Chains that are
    /// still running are left, because the driver would not free their room yet.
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

    /// Has the loader thread destroy the chains of a timeline that has been dropped.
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
