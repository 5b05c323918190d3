//! A value of the user's that must outlive work, and is never dropped on an executor's thread after
//! that work.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::marks::Marks;
use super::tracked::Tracked;
use crate::Error;
use crate::runtime::{Engine, Role};
use crate::sync::Mutex;
use crate::timeline::{Access, Resource};

/// A user's value that submissions hold. Once any work has held it, it is dropped on the cleanup
/// thread, because its destructor may block.
pub(crate) struct Kept {
    marks: Marks,
    state: Mutex<State>,
}

struct State {
    /// `None` once the value has been disowned.
    value: Option<Boxed>,
    /// The last engine whose work held the value. That engine's cleanup thread drops it.
    engine: Option<Arc<Engine>>,
}

/// An owned `Box<dyn Send>`, stored as a raw pointer. A real `Box` would assert that it is the only
/// pointer to the value, but the caller of `Kept::new` has one too.
struct Boxed(NonNull<dyn Send>);

// SAFETY: it owns a value that is `Send`.
unsafe impl Send for Boxed {}

impl Drop for Boxed {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and those who borrow from it hold the `Kept`.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Kept {
    /// Boxes `value`, and also returns its address. The address is valid until the `Kept` is
    /// dropped or, after `disown`, until the caller frees the box.
    pub(crate) fn new<T: Send + 'static>(value: T) -> (Arc<Self>, NonNull<T>) {
        let address = NonNull::from(Box::leak(Box::new(value)));
        let state = Mutex::new(State {
            value: Some(Boxed(address)),
            engine: None,
        });
        let marks = Marks::new();
        (Arc::new(Self { marks, state }), address)
    }

    /// Gives up ownership of the box. The caller must free it, through the address that `new`
    /// returned.
    pub(crate) fn disown(&self) {
        std::mem::forget(self.state.lock().value.take());
    }
}

impl Tracked for Kept {
    fn marks(&self) -> &Marks {
        &self.marks
    }

    fn held_by(&self, engine: &Arc<Engine>) {
        let earlier = self.state.lock().engine.replace(Arc::clone(engine));
        drop(earlier);
    }
}

impl Resource for Kept {
    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        if self.marks.set_leaked(cause, access) {
            engine.counters.leaked_values.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        let value = state.value.take();
        let engine = state.engine.take();
        drop(state);
        match (value, engine) {
            (value, _) if !self.marks.is_ours() => std::mem::forget(value),
            // cudarc cannot free a slice that a failed capture allocated, or wait for its events.
            (mut value @ Some(_), Some(engine)) if self.marks.was_captured() => {
                engine.defer(Role::Cleanup, move |engine| {
                    engine
                        .driver()
                        .without_stored_errors(&mut || drop(value.take()));
                    Ok(())
                });
            }
            (Some(value), Some(engine)) => engine.defer(Role::Cleanup, move |_| {
                drop(value);
                Ok(())
            }),
            // No work ever held the value, so it is dropped here like any other.
            _ => {}
        }
    }
}
