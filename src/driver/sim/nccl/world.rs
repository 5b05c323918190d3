//! What the ranks of one communicator share: who is there, and the messages between them.
//!
//! Ranks may be on different devices, so a world has a lock of its own. A device's thread takes it
//! while it holds the device's lock, to ask whether a collective can finish. So a world's lock is
//! always taken second, and [`World::change`] releases it before it wakes the devices.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::driver::nccl::IdBytes;
use crate::driver::sim::thread::Shared;
use crate::{Error, ErrorKind, Result};

/// The world of each id. An id is plain bytes that ranks pass around, so a global table is the only
/// way to get from it to the world.
static WORLDS: Mutex<BTreeMap<IdBytes, Weak<World>>> = Mutex::new(BTreeMap::new());

pub(crate) fn new_id() -> IdBytes {
    static MADE: AtomicU64 = AtomicU64::new(1);
    let mut id = [0; 128];
    id[..8].copy_from_slice(&MADE.fetch_add(1, Relaxed).to_le_bytes());
    id
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Alive,
    /// The rank sends and receives nothing, and its peers are not told.
    Stopped,
    /// The rank sends and receives nothing, and its peers get an error.
    Killed,
}

/// Messages on one lane arrive in order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Collectives,
    Sends,
    /// Carries a receiver's word that it has arrived, which the matching send waits for.
    Arrivals,
}

/// From which rank, to which, and on which lane.
pub(super) type Route = (usize, usize, Lane);

struct Peer {
    device: Weak<Shared>,
    context: usize,
    status: Status,
    has_connected: bool,
    has_aborted: bool,
}

/// One communicator, as all of its ranks see it.
pub(super) struct World {
    pub(super) ranks: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    peers: HashMap<usize, Peer>,
    mail: HashMap<Route, VecDeque<Arc<[u8]>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn failure(message: String) -> Error {
    Error::new(ErrorKind::Aborted, message)
}

impl World {
    pub(super) fn find(id: &IdBytes) -> Option<Arc<Self>> {
        lock(&WORLDS).get(id)?.upgrade()
    }

    pub(super) fn join(
        id: &IdBytes,
        rank: usize,
        ranks: usize,
        device: &Arc<Shared>,
        context: usize,
    ) -> Result<Arc<Self>> {
        let mut worlds = lock(&WORLDS);
        worlds.retain(|_, world| world.strong_count() > 0);
        let known = worlds.get(id).and_then(Weak::upgrade);
        let world = known.unwrap_or_else(|| {
            Arc::new(Self {
                ranks,
                state: Mutex::default(),
            })
        });
        worlds.insert(*id, Arc::downgrade(&world));
        drop(worlds);
        world.change(|state| {
            if world.ranks != ranks || state.peers.contains_key(&rank) {
                let message =
                    format!("rank {rank} of {ranks} does not fit with those that have joined");
                return Err(failure(message));
            }
            if state.peers.values().any(|peer| peer.context == context) {
                return Err(failure("two ranks cannot share a Gpu".into()));
            }
            let peer = Peer {
                context,
                device: Arc::downgrade(device),
                status: Status::Alive,
                has_connected: false,
                has_aborted: false,
            };
            state.peers.insert(rank, peer);
            Ok(())
        })?;
        Ok(world)
    }

    /// Changes the state, and then wakes the device of every rank. The caller must hold no device's
    /// lock.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let value = change(&mut state);
        let devices: Vec<_> = state
            .peers
            .values()
            .filter_map(|peer| peer.device.upgrade())
            .collect();
        drop(state);
        for device in devices {
            device.stir(&mut device.lock());
        }
        value
    }

    fn change_peer<T>(&self, rank: usize, change: impl FnOnce(&mut Peer) -> T) -> T {
        self.change(|state| change(state.peers.get_mut(&rank).expect("it has joined")))
    }

    pub(super) fn set(&self, rank: usize, status: Status) {
        self.change_peer(rank, |peer| peer.status = status);
    }

    pub(super) fn abort(&self, rank: usize) {
        self.change_peer(rank, |peer| peer.has_aborted = true);
    }

    /// Notes that a rank has called a collective, unless the rank is silent. Returns whether it had
    /// not connected before.
    pub(super) fn connect(&self, rank: usize) -> bool {
        self.change_peer(rank, |peer| {
            let is_first = !peer.has_connected;
            peer.has_connected |= peer.status == Status::Alive;
            is_first
        })
    }

    /// Returns whether some rank has yet to call its first collective.
    pub(super) fn is_connecting(&self) -> bool {
        !lock(&self.state)
            .peers
            .values()
            .all(|peer| peer.has_connected)
    }

    /// Whether a rank other than `rank` is stopped, and has not been aborted by the test.
    pub(super) fn has_stopped_peer(&self, rank: usize) -> bool {
        let state = lock(&self.state);
        let mut others = state.peers.iter().filter(|(other, _)| **other != rank);
        others.any(|(_, peer)| peer.status == Status::Stopped && !peer.has_aborted)
    }

    /// Returns whether all ranks have joined. It fails if any was killed; `rank` is only for the
    /// message.
    pub(super) fn check(&self, rank: usize) -> Result<bool> {
        let state = lock(&self.state);
        match state
            .peers
            .iter()
            .find(|(_, peer)| peer.status == Status::Killed)
        {
            Some((lost, _)) => Err(failure(format!(
                "rank {rank} has lost rank {lost}, which was killed"
            ))),
            None => Ok(state.peers.len() == self.ranks),
        }
    }

    /// Delivers a rank's messages, unless the rank is silent or has aborted.
    pub(super) fn post(&self, rank: usize, messages: Vec<(Route, Arc<[u8]>)>) {
        self.change(|state| {
            let peer = &state.peers[&rank];
            if peer.status == Status::Alive && !peer.has_aborted {
                for (route, message) in messages {
                    state.mail.entry(route).or_default().push_back(message);
                }
            }
        });
    }

    /// Returns whether `rank` can stop waiting for a message on each of these `routes`: all have
    /// come, or it has aborted, or a live sender has.
    pub(super) fn can_collect(&self, rank: usize, routes: &[Route]) -> bool {
        let state = lock(&self.state);
        let gives_up = |from: usize| {
            let peer = &state.peers[&from];
            peer.has_aborted && (from == rank || peer.status == Status::Alive)
        };
        gives_up(rank)
            || routes.iter().any(|route| gives_up(route.0))
            || state.has_mail(rank, routes)
    }

    /// Gives the messages, if all have come.
    pub(super) fn collect(&self, rank: usize, routes: &[Route]) -> Option<Vec<Arc<[u8]>>> {
        let mut state = lock(&self.state);
        let is_whole = state.has_mail(rank, routes);
        let take = |route| state.mail.get_mut(route)?.pop_front();
        is_whole.then(|| routes.iter().map(take).collect())?
    }
}

impl State {
    fn has_mail(&self, rank: usize, routes: &[Route]) -> bool {
        let expected = |route| routes.iter().filter(|&other| other == route).count();
        let has_come = |route| self.mail.get(route).map_or(0, VecDeque::len) >= expected(route);
        self.peers[&rank].status == Status::Alive && routes.iter().all(has_come)
    }
}
