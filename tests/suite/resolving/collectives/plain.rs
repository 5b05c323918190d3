//! A communicator whose other rank is a PyTorch program. `CUDA_AWAIT_TEST_PYTHON` names its Python.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use cuda_await::nccl::{Communicator, Id, Reduce};

use super::job::share_the_card;
use crate::rig::*;

fn start_pytorch(role: &str, id: &Path) -> Result<Child> {
    let python = std::env::var_os("CUDA_AWAIT_TEST_PYTHON").unwrap_or("python3".into());
    let mut command = Command::new(python);
    command
        .args(["-c", include_str!("with_pytorch.py"), role])
        .arg(id);
    share_the_card(&mut command, "pytorch");
    Ok(command.stderr(Stdio::piped()).spawn()?)
}

async fn exchange(rig: &Rig, id: Id) -> Result<()> {
    let queue = &rig.queue;
    let world = Communicator::join(queue, id, 0, 2).await?;
    for step in [0.0_f32, 1.0, 2.0] {
        let mut values = queue.upload(&[1.0, step]).await?;
        world.all_reduce(&mut values, Reduce::Sum).await?;
        assert_eq!(queue.download(&values).await?, [11.0, 2.0 * step]);
    }
    let mut values = queue.upload(&[3.0_f32, 4.0]).await?;
    world.broadcast(&mut values, 0).await?;
    world.broadcast(&mut values, 1).await?;
    assert_eq!(queue.download(&values).await?, [5.0, 6.0]);
    Ok(world.close().await?)
}

#[tokio::test]
#[ignore = "needs a GPU and PyTorch"]
async fn pytorch_joins_a_plain_world_and_no_other() -> Result<()> {
    if child_role().is_none() {
        let _turn = TURN.lock().await;
        let mut command = child(|| (), "ours");
        share_the_card(&mut command, "ours");
        ensure!(command.status()?.success());
        return Ok(());
    }
    let rig = Rig::real().await;
    let folder = tempfile::tempdir()?;
    let [theirs, ours, marked] = ["theirs", "ours", "marked"].map(|name| folder.path().join(name));
    let plain = Id::plain(&rig.gpu).await?;
    std::fs::write(&ours, plain.as_bytes())?;
    std::fs::write(&marked, Id::new(&rig.gpu).await?.as_bytes())?;
    let peers = [
        start_pytorch("makes", &theirs)?,
        start_pytorch("takes", &ours)?,
    ];
    let refused = start_pytorch("takes", &marked)?;

    let their_id = promptly(async {
        loop {
            match Id::from_bytes(&std::fs::read(&theirs).unwrap_or_default()) {
                Ok(id) => return id,
                Err(_) => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    });
    promptly(exchange(&rig, their_id.await)).await?;
    promptly(exchange(&rig, plain)).await?;
    for peer in peers {
        let output = peer.wait_with_output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
    let refusal = refused.wait_with_output()?.stderr;
    ensure!(String::from_utf8_lossy(&refusal).contains("could not join"));
    Ok(())
}
