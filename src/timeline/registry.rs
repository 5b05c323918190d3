//! All timelines of one `Gpu`: one for each stream, however many queues adopt it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::chains::{Recorder, Store};
use super::green::SharedGreen;
use super::spare::SpareStreams;
use super::state::{Kind, Timeline};
use super::stream::{Origin, SharedStream};
use crate::admission::{GpuGate, Room, Survey, Tenant};
use crate::driver::ForeignStream;
use crate::runtime::Engine;
use crate::sync::{Mutex, MutexGuard, Nanos};
use crate::{Priority, Result};

/// The registry of a `Gpu`'s timelines, with the stores that new ones draw on. It keeps no timeline
/// alive.
pub(crate) struct Timelines {
    gate: Arc<GpuGate>,
    /// `None` if the driver cannot make chains.
    chains: Option<Arc<Store>>,
    pub(crate) spare_streams: Arc<SpareStreams>,
    all: Mutex<HashMap<Key, Weak<Timeline>>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// The driver's id of the timeline's stream.
    Stream(u64),
    /// The address of a timeline that has no stream.
    Follower(usize),
}

impl Timelines {
    /// Makes an empty registry, and reserves the driver's memory for chains. *Stalls*: the driver
    /// waits for an idle device, and blocks every launch meanwhile.
    pub(crate) fn new(gate: Arc<GpuGate>) -> Arc<Self> {
        let timelines = Arc::new(Self {
            chains: Store::open(gate.engine()),
            spare_streams: SpareStreams::new(gate.engine()),
            all: Mutex::new(HashMap::new()),
            gate,
        });
        timelines
            .gate
            .shared()
            .add_tenant(Arc::downgrade(&timelines) as _);
        timelines
    }

    pub(crate) fn chains(&self) -> Option<&Arc<Store>> {
        self.chains.as_ref()
    }

    pub(crate) fn gate(&self) -> &Arc<GpuGate> {
        &self.gate
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        self.gate.engine()
    }

    /// Makes a timeline on a new stream. *Stalls*, unless a spare stream has just been destroyed
    /// for it.
    pub(crate) fn create(
        &self,
        name: String,
        priority: Priority,
        room: usize,
        green: Option<&Arc<SharedGreen>>,
    ) -> Result<Arc<Timeline>> {
        let driver = self.engine().driver();
        let high = priority == Priority::High;
        let stream = match green {
            Some(green) => driver.create_green_stream(green.get(), high),
            None => driver.create_stream(high),
        };
        let origin = green.cloned().map_or_else(
            || Origin::Context(Arc::clone(&self.spare_streams)),
            Origin::Green,
        );
        let stream = SharedStream::new(self.engine(), stream?, origin);
        let id = driver.stream_id(stream.get().borrow())?;
        let are_on = self.engine().config.chains && !driver.launches_block();
        let recorder = self
            .chains
            .as_ref()
            .filter(|_| are_on)
            .map(|store| Recorder::new(store, green));
        Ok(self.find_or_add(id, name, &stream, priority, room, recorder))
    }

    /// Returns the timeline of a foreign stream, and a handle that keeps `stream` alive. If the
    /// stream already has a timeline, that keeps its name, its priority and its room.
    pub(crate) fn adopt(
        &self,
        name: String,
        stream: impl ForeignStream + Send + Sync + 'static,
        priority: Priority,
        room: usize,
    ) -> Result<(Arc<Timeline>, Arc<SharedStream>)> {
        let adopted = self.engine().driver().adopt_stream(stream);
        let (stream, id) = adopted.map_err(|error| self.engine().observe(error))?;
        let stream = SharedStream::new(self.engine(), stream, Origin::Foreign);
        let timeline = self.find_or_add(id, name, &stream, priority, room, None);
        timeline.expose();
        // The handle that the timeline was made with may only borrow the stream. So the timeline
        // also keeps the newest handle, and those that queues still have.
        let mut state = timeline.state.lock();
        let unused = |stream: &mut Arc<SharedStream>| Arc::strong_count(stream) == 1;
        let unused: Vec<_> = state.adoptions.extract_if(.., unused).collect();
        state.adoptions.push(Arc::clone(&stream));
        drop((state, unused));
        Ok((timeline, stream))
    }

    /// Makes a timeline whose events are recorded on foreign streams.
    pub(crate) fn follower(&self) -> Arc<Timeline> {
        let timeline = Timeline::follower(self.engine());
        let key = Key::Follower(Arc::as_ptr(&timeline).addr());
        self.pruned().insert(key, Arc::downgrade(&timeline));
        timeline
    }

    /// Locks the map, and removes dead timelines if it is about to grow.
    fn pruned(&self) -> MutexGuard<'_, HashMap<Key, Weak<Timeline>>> {
        let mut all = self.all.lock();
        if all.len() == all.capacity() {
            all.retain(|_, timeline| timeline.strong_count() > 0);
            // Leave as much free space as there are live entries, so that pruning takes amortised
            // constant time.
            let live = all.len();
            all.reserve(live);
        }
        all
    }

    fn find_or_add(
        &self,
        id: u64,
        name: String,
        stream: &Arc<SharedStream>,
        priority: Priority,
        room: usize,
        recorder: Option<Recorder>,
    ) -> Arc<Timeline> {
        let mut all = self.pruned();
        let entry = all.entry(Key::Stream(id)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let timeline = Timeline::new(
                name,
                Arc::clone(stream),
                Room::new(&self.gate, priority, room),
                Kind::Stream,
                recorder,
            );
            *entry = Arc::downgrade(&timeline);
            timeline
        })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Timeline>> {
        self.all.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// When the oldest work in flight was submitted.
    pub(crate) fn oldest(&self) -> Option<Nanos> {
        let oldest =
            |timeline: &Arc<Timeline>| Some(timeline.state.lock().in_flight.front()?.submitted);
        self.all().iter().filter_map(oldest).min()
    }
}

impl Tenant for Timelines {
    /// Tells a drain what the gate cannot see: which queues are stuck, which long closures have
    /// nothing on the device, and how old the foreign work is. It also has the poller look promptly
    /// at all work that the drain waits for.
    fn survey(&self, survey: &mut Survey) {
        for timeline in self.all() {
            match timeline.kind {
                Kind::Stream if survey.leaves_out_stuck => timeline.survey_stuck(survey),
                // Other code's work may be waiting for a stuck queue, and nothing shows whether it is.
                Kind::Follower if survey.leaves_out_stuck => continue,
                _ => {}
            }
            let oldest = timeline
                .state
                .lock()
                .in_flight
                .front()
                .map(|it| it.submitted);
            let Some(submitted) = oldest else {
                survey.quiet.extend(
                    timeline
                        .room()
                        .outlasting_closure()
                        .filter(|_| timeline.is_stream_idle()),
                );
                continue;
            };
            timeline.hurry(timeline.last());
            if timeline.kind == Kind::Follower {
                let age = self.engine().now().saturating_sub(submitted);
                survey.foreign_age = survey.foreign_age.max(Some(age));
            }
        }
    }
}
