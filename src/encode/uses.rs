//! Holding the resources that a submission uses, and marking them.
//!
//! To *hold* a resource keeps it alive until the submission is settled. To *mark* it makes later
//! users wait for the submission. To *track* it does both, and also makes this submission wait for
//! earlier users.
//!
//! Borrowing usually keeps two threads from using a resource at the same moment. But a replay uses
//! its graph's buffers without borrowing them, and a kernel its module's variables. Events cannot
//! order commands that are not yet on a stream, so the later thread waits for the earlier one's
//! closure to end, as at a mutex. That takes microseconds. If the earlier closure is offloaded, the
//! later thread waits only for its current command. `timeline/open.rs` has that protocol.

use std::sync::Arc;

use smallvec::SmallVec;

use super::cost::Cost;
use super::encoder::Encoder;
use crate::Result;
use crate::driver::{Command, Extent};
use crate::timeline::{Access, Resource};
use crate::track::{Marked, Marks, Obstacle, Tracked, Use, User};

impl Encoder {
    /// Keeps `resource`, whose uses need no order, alive until the submission is done.
    pub(crate) fn hold(&self, resource: &Arc<impl Resource + 'static>) {
        if let Some(captured) = self.captured() {
            return captured.borrow_mut().hold(Arc::clone(resource) as _);
        }
        let mut held = self.held.borrow_mut();
        let is_it = |(last, access): &(Arc<_>, _)| {
            *access == Access::Read && std::ptr::addr_eq(Arc::as_ptr(last), &**resource)
        };
        if !held.last().is_some_and(is_it) {
            held.push((Arc::clone(resource) as _, Access::Read));
        }
    }

    /// Holds `resource` and marks it busy, without waiting for its other users.
    pub(crate) fn hold_and_mark(&self, resource: Arc<dyn Tracked>) {
        self.hold_unordered(resource, Use::Write);
    }

    /// Holds `resource` and marks it with this use, without waiting for its other users.
    pub(crate) fn hold_unordered(&self, resource: Arc<dyn Tracked>, how: Use) {
        if let Some(captured) = self.captured() {
            resource.held_by(self.engine());
            return captured.borrow_mut().track(resource, how);
        }
        let marked = resource.marks().lock().add(self.user(), how);
        self.hold_marked(resource, &marked);
    }

    /// Marks a resource as written by this submission, without holding it.
    pub(crate) fn mark(&self, marks: &Marks) {
        let _marked = marks.lock().add(self.user(), Use::Write);
    }

    /// Holds and marks `resource` for the next command, and orders that after the submissions on
    /// other timelines that it conflicts with.
    pub(crate) fn track(&self, resource: Arc<dyn Tracked>, how: Use) -> Result<()> {
        self.track_for(self.user(), resource, how)
    }

    /// Tracks the `module` of a kernel that is about to be launched.
    ///
    /// Many threads launch from one module, so its lock is avoided where possible: one mark serves
    /// all of a closure's launches. Each launch is marked only if the closure is offloaded, or if
    /// the module's variables `can_be_used` by other commands than its kernels.
    pub(crate) fn track_module(
        &self,
        module: &Arc<impl Tracked + 'static>,
        can_be_used: bool,
    ) -> Result<()> {
        let address = Arc::as_ptr(module).addr();
        if can_be_used || self.is_offloaded() || !self.modules.borrow().contains(&address) {
            self.track(Arc::clone(module) as _, Use::Read)?;
            let mut modules = self.modules.borrow_mut();
            modules.truncate(3);
            modules.insert(0, address);
        }
        if can_be_used {
            // If the closure has used a variable, it holds the module only as written. Hold it as
            // read too, which is how a kernel's use is told apart.
            self.hold(module);
        }
        Ok(())
    }

    /// Tracks `resource` for the command `user`. It may block while another thread's closure is
    /// using the resource.
    pub(super) fn track_for(
        &self,
        user: User<'_>,
        resource: Arc<dyn Tracked>,
        how: Use,
    ) -> Result<()> {
        if self.is_capturing() {
            self.hold_unordered(resource, how);
            return Ok(());
        }
        let marked = once_free(|| resource.marks().try_add(self.id, user, how))?;
        let blank = marked.zero.then(|| Arc::clone(&resource));
        self.hold_marked(resource, &marked);
        self.prepare(blank.as_deref(), marked)
    }

    /// Tracks several resources, which must come in the order of their addresses.
    ///
    /// It marks all of them at once, or none. So it never keeps another thread off one resource
    /// while it waits for the next.
    pub(super) fn track_all<'a>(
        &self,
        uses: impl Iterator<Item = (&'a Arc<dyn Tracked>, Use)> + Clone,
    ) -> Result<()> {
        let user = self.user();
        let all: SmallVec<[Marked; 8]> = once_free(|| {
            let mut locked = SmallVec::<[_; 8]>::new();
            for (resource, how) in uses.clone() {
                let marks = resource.marks().lock();
                marks.obstacle(user.progress, how).map_or(Ok(()), Err)?;
                locked.push((marks, how));
            }
            Ok(locked
                .iter_mut()
                .map(|(marks, how)| marks.add(user, *how))
                .collect())
        })?;
        for ((resource, _), marked) in uses.clone().zip(&all) {
            self.hold_marked(Arc::clone(resource), marked);
        }
        for ((resource, _), marked) in uses.zip(all) {
            self.prepare(marked.zero.then_some(&**resource), marked)?;
        }
        Ok(())
    }

    /// Holds a resource that has just been marked, unless the submission holds it already.
    fn hold_marked(&self, resource: Arc<dyn Tracked>, marked: &Marked) {
        resource.held_by(self.engine());
        if let Some(access) = marked.hold {
            self.held.borrow_mut().push((resource, access));
        }
    }

    /// Enqueues what must come before a use: the waits, and the zeroing of `blank` memory.
    fn prepare(&self, blank: Option<&dyn Tracked>, marked: Marked) -> Result<()> {
        for point in &marked.conflicts? {
            self.after(point)?;
        }
        let Some(region) = blank
            .and_then(Tracked::as_region)
            .filter(|it| it.bytes() > 0)
        else {
            return Ok(());
        };
        self.require_own(region.storage().engine(), "graph's unwritten buffer")?;
        let all = Extent::new(region.address(), region.bytes(), true);
        // SAFETY: the submission holds the region.
        self.enqueue_part(Cost::plain(0), |driver, on| unsafe {
            driver.issue(Command::fill(all, &[0]), on)
        })?;
        region.renew();
        Ok(())
    }
}

/// Calls `mark` until it succeeds, and waits out each obstacle that it returns.
fn once_free<T>(mut mark: impl FnMut() -> Result<T, Obstacle>) -> Result<T> {
    loop {
        match mark() {
            Ok(marked) => return Ok(marked),
            Err(obstacle) => obstacle.wait()?,
        }
    }
}
