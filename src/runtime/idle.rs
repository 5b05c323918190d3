//! Driver calls that stall, and that nobody is waiting for.
//!
//! A pause lasts until the device is idle, and just dropping a value should not cause that. So these
//! calls wait for a moment at which nothing is in flight, and are made in a pause that is short.

use std::sync::Arc;

use super::DeviceRoom;
use crate::Result;
use crate::forecast::tuning::IDLE_PERIOD;
use crate::runtime::{Engine, Role};

pub(super) type IdleCall = Box<dyn FnOnce(&Engine) -> Result<()> + Send>;

impl DeviceRoom {
    /// If the `Gpu` fails first, `call` is leaked.
    pub(crate) fn when_idle(
        self: &Arc<Self>,
        call: impl FnOnce(&Engine) -> Result<()> + Send + 'static,
    ) {
        let mut calls = self.idle_calls.lock();
        calls.push(Box::new(call));
        let is_first = calls.len() == 1;
        drop(calls);
        if is_first {
            self.await_idle();
        }
    }

    fn await_idle(self: &Arc<Self>) {
        let room = Arc::clone(self);
        self.engine().repeat(0, move || {
            let (engine, room) = (room.engine(), Arc::clone(&room));
            if engine.health.failure().is_some() {
                std::mem::forget(std::mem::take(&mut *room.idle_calls.lock()));
            } else if engine.health.in_flight() > 0 {
                return Some(IDLE_PERIOD);
            } else {
                engine.defer(Role::Loader, move |_| room.make_idle_calls());
            }
            None
        });
    }

    fn make_idle_calls(self: &Arc<Self>) -> Result<()> {
        let (engine, health) = (self.engine(), &self.engine().health);
        self.paused(|| {
            if health.in_flight() > 0 || health.failure().is_some() {
                self.await_idle();
                return Ok(());
            }
            let calls = std::mem::take(&mut *self.idle_calls.lock());
            calls
                .into_iter()
                .map(|call| call(engine))
                .fold(Ok(()), Result::and)
        })
    }
}
