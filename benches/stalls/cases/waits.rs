//! Waits for another library's event.

use anyhow::Result;
use futures::future::try_join_all;

use crate::rig::Rig;

/// More waits than there are helper streams. Making another stream could stall every thread.
pub async fn on_one_event(rig: &Rig) -> Result<()> {
    let _third_queue = rig.gpu.queue().await?;
    let event = rig.gpu.context()?.new_event(None)?;
    let waits = rig.while_spinning(async {
        let record = rig.queue.submit(|s| Ok(event.record(s.stream()?)?));
        let recorded = record.await?;
        try_join_all((0..64).map(|_| rig.gpu.when(&event, ()))).await?;
        recorded.await
    });
    Ok(waits.await??)
}
