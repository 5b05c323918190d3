//! Copies between two `Gpu`s.

use std::sync::Arc;

use super::engine::Engine;
use super::health::Phase;
use super::jobs::Role;
use crate::Result;

impl Engine {
    /// Fails unless this `Gpu` can copy the memory of `owner`.
    ///
    /// The first call for each other context also has `owner`'s loader thread enable peer access.
    /// Until that is done, or if it is not possible, the driver copies through the host.
    pub(crate) fn reach(self: &Arc<Self>, owner: &Arc<Self>) -> Result<()> {
        let reachable = self.driver().require_family(owner.driver().family());
        reachable.map_err(|error| error.during("the buffer belongs to another Gpu"))?;
        owner.health.refuse_from(Phase::Failed)?;
        let context = owner.driver().context();
        let mut peers = self.peers.lock();
        if context != self.driver().context() && !peers.contains(&context) {
            peers.push(context);
            let peer = Arc::clone(self);
            owner.defer(Role::Loader, move |owner| {
                // A failure only makes copies slower.
                _ = owner.driver().admit_peer(&**peer.driver());
                Ok(())
            });
        }
        Ok(())
    }
}
