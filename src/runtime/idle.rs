//! Driver calls that wait for the device, and that nobody is waiting for.
//!
//! Some calls of other threads would wait with them. A pause would make `try_submit` fail just
//! because a value was dropped, so instead they are put off until nothing is in flight.

use std::sync::Arc;

use super::schedule::Call;
use super::{Engine, Role};
use crate::Result;
use crate::sync::{MILLISECOND, Nanos};

/// How often the poller looks for an idle moment, while a dropped module waits for one.
const IDLE_PERIOD: Nanos = 10 * MILLISECOND;

pub(super) type IdleCall = Box<dyn FnOnce(&Engine) -> Result<()> + Send>;

impl Engine {
    /// Runs `call` on the loader thread. If the `Gpu` fails first, it is leaked.
    pub(crate) fn defer_until_idle(
        self: &Arc<Self>,
        call: impl FnOnce(&Engine) -> Result<()> + Send + 'static,
    ) {
        let mut calls = self.idle_calls.lock();
        calls.push(Box::new(call));
        let is_first = calls.len() == 1;
        drop(calls);
        if is_first {
            self.defer(Role::Loader, Self::make_idle_calls);
        }
    }

    fn make_idle_calls(self: &Arc<Self>) -> Result<()> {
        if self.health.failure().is_some() {
            std::mem::forget(std::mem::take(&mut *self.idle_calls.lock()));
        } else if self.health.in_flight() > 0 {
            let engine = Arc::clone(self);
            let look = Call::unawaited(move || {
                let is_busy = engine.health.in_flight() > 0 && engine.health.failure().is_none();
                if !is_busy {
                    engine.defer(Role::Loader, Self::make_idle_calls);
                }
                is_busy.then_some(IDLE_PERIOD)
            });
            self.add_call(look, IDLE_PERIOD);
        } else {
            // One at a time, as work may come meanwhile.
            let mut calls = self.idle_calls.lock();
            let call = calls.pop();
            let more = !calls.is_empty();
            drop(calls);
            if more {
                self.defer(Role::Loader, Self::make_idle_calls);
            }
            return call.map_or(Ok(()), |call| call(self));
        }
        Ok(())
    }
}
