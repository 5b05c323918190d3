//! The basic commands: copies, fills and launches.

use std::sync::Arc;

use super::cost::Cost;
use super::encoder::Encoder;
use super::operand::Operand;
use super::traffic::Traffic;
use crate::driver::{Command, Function, Params};
use crate::track::Use;
use crate::{Error, LaunchConfig, Result};

impl Encoder {
    /// Copies `from` to `to`. They must have the same length, and must not overlap.
    pub(crate) fn copy(
        &self,
        from: Operand<'_>,
        to: Operand<'_>,
        traffic: &Arc<Traffic>,
    ) -> Result<()> {
        require_same_len(from.len, to.len)?;
        assert_eq!(from.bytes, to.bytes, "the elements are of one type");
        let is_peers = |operand: &Operand<'_>| {
            operand
                .engine()
                .is_some_and(|owner| !Arc::ptr_eq(owner, self.engine()))
        };
        if [from, to].iter().any(is_peers) && !from.is_pinned() && !to.is_pinned() {
            return self.copy_between_gpus(from, to);
        }
        self.require_own_buffer(to)?;
        let source = self.claim(from, Use::Read)?;
        self.write(to, to.bytes, |target| {
            if source.start < target.end() && target.start < source.end() {
                return Err(Error::invalid(
                    "the source and the target of a copy overlap",
                ));
            }
            let cost = Cost::moving(to.bytes);

            // SAFETY: the submission holds both ranges, which have the same size.
            let copy = |route| unsafe {
                self.issue(
                    cost,
                    Command::copy(target, source, route),
                    "",
                    Some(target.start),
                )
            };
            self.route_copy(from, to, traffic, copy)?;
            if let Some(captured) = self.captured() {
                captured.borrow_mut().copies += usize::from(!from.is_pinned() && !to.is_pinned());
            }
            Ok(())
        })
    }

    /// Copies between two device buffers, of which at least one belongs to another `Gpu`. Marks and
    /// events work across `Gpu`s, so both are ordered and held as our own buffers are.
    fn copy_between_gpus(&self, from: Operand<'_>, to: Operand<'_>) -> Result<()> {
        self.refuse_in_graph("a buffer of another Gpu")?;
        let context_of = |operand: Operand<'_>| {
            let owner = operand.engine().unwrap_or(self.engine());
            self.engine().reach(owner)?;
            Ok::<_, Error>(owner.driver().context())
        };
        let from_context = context_of(from)?;
        let to_context = context_of(to)?;
        let source = self.claim_for(self.user(), from, Use::Read, None)?;
        self.write(to, to.bytes, |target| {
            // SAFETY: the submission holds both ranges, which have the same size.
            self.enqueue(Cost::moving(to.bytes), |driver, on| unsafe {
                driver.copy_peer((target, to_context), (source, from_context), on)
            })
        })
    }

    /// Sets every element of `to` to the bytes of `element`.
    pub(crate) fn fill(&self, to: Operand<'_>, element: &[u8]) -> Result<()> {
        self.require_own_buffer(to)?;
        self.write(to, to.bytes, |target| {
            assert!(to.bytes.is_multiple_of(element.len()));
            let uniform = element.iter().all(|&byte| byte == element[0]);
            let element = if uniform { &element[..1] } else { element };
            let cost = Cost::fill(element, to.bytes);
            // SAFETY: the submission holds the range, which is whole elements.
            unsafe { self.issue(cost, Command::fill(target, element), "", Some(target.start)) }
        })
    }

    /// Launches a kernel, whose arguments the caller has claimed. A kernel whose code sets a
    /// cluster size is never recorded, because a chain's node would not keep that size.
    ///
    /// # Safety
    ///
    /// The submission holds the function's module and all memory that the kernel uses.
    pub(crate) unsafe fn launch(
        &self,
        name: &str,
        function: &Function,
        config: &LaunchConfig,
        params: &Params,
    ) -> Result<()> {
        let cost = Cost::launch(function, config, params);
        let launch = Command::launch(function, config, params.arguments());
        // SAFETY: the caller's promise.
        unsafe {
            if function.has_cluster {
                self.enqueue(cost, |driver, on| driver.issue(launch, on))
            } else {
                self.issue(cost, launch, name, None)
            }
        }
    }
}

pub(crate) fn require_same_len(source: usize, target: usize) -> Result<()> {
    if source == target {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the source has {source} elements and the target {target}; \
         to copy a part, take a range of the longer one, as with `slice` or `slice_mut`"
    )))
}
