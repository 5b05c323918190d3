//! Transfers from and to files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::Result;
use cuda_await::ErrorKind::InvalidInput;
use cuda_await::Gpu;
use futures::future::try_join_all;
use tempfile::NamedTempFile;

use crate::rig::*;

const MIB: usize = 1 << 20;

fn file_of(bytes: &[u8]) -> Result<Arc<File>> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    Ok(Arc::new(file))
}

/// Asserts that the error names `offset`, and gives its cause.
#[track_caller]
fn cause_at(result: cuda_await::Result<()>, offset: usize) -> io::Error {
    let error = result.unwrap_err();
    assert!(
        error.to_string().contains(&format!("offset {offset}:")),
        "{error}"
    );
    let cause = error.downcast_ref::<io::Error>().unwrap();
    io::Error::new(cause.kind(), cause.to_string())
}

#[tokio::test]
async fn a_range_of_a_file_goes_to_a_view_and_back() -> Result<()> {
    let rig = Rig::with(Gpu::builder().copy_threads(3)).await;
    let sent = noise(10 * MIB);
    let from = file_of(&sent)?;
    for len in [0, 1, MIB, 9 * MIB + 77] {
        let mut buffer = rig.queue.alloc_zeroed::<u8>(len + 4).await?;
        let part = &sent[5..5 + len];
        rig.queue
            .read_file(&from, 5, &mut buffer.slice_mut(3..3 + len)?)
            .await?;
        assert!(
            rig.queue.download(&buffer).await? == [&[0; 3], part, &[0]].concat(),
            "{len}"
        );

        let (to, path) = NamedTempFile::new()?.into_parts();
        fs::write(&path, b"kept")?;
        rig.queue
            .write_file(&Arc::new(to), 4, &buffer.slice(3..3 + len)?)
            .await?;
        assert!(fs::read(&path)? == [b"kept", part].concat(), "{len}");
    }
    Ok(())
}

#[tokio::test]
async fn many_reads_at_once_each_get_their_own_bytes_in_bounded_memory() -> Result<()> {
    let rig = Rig::with(Gpu::builder().copy_threads(2)).await;
    let sent = noise(3 * MIB);
    let file = file_of(&sent)?;
    let read = async |start: usize| {
        let len = [4096, 100_001, MIB + 1][start % 3];
        let mut tensor = rig.queue.alloc_zeroed::<u8>(len).await?;
        rig.queue
            .read_file(&file, start as u64, &mut tensor)
            .await?;
        assert!(
            rig.queue.download(&tensor).await? == sent[start..start + len],
            "{start}"
        );
        anyhow::Ok(())
    };
    promptly(try_join_all((0..300).map(read))).await?;
    let pinned = rig.gpu.stats().pinned_reserved_bytes;
    assert!(pinned <= 48 * MIB, "{pinned}");
    Ok(())
}

#[tokio::test]
async fn a_short_file_gives_the_offset_of_its_end() -> Result<()> {
    let rig = Rig::new().await;
    let len = 2 * MIB + 5;
    let file = file_of(&noise(len))?;
    let mut buffer = rig.queue.alloc_zeroed::<u8>(8 * MIB).await?;
    for (offset, fails_at) in [(1, len), (len + 9, len + 9)] {
        let read = rig.queue.read_file(&file, offset as u64, &mut buffer).await;
        assert_eq!(
            cause_at(read, fails_at).kind(),
            io::ErrorKind::UnexpectedEof
        );
    }
    assert_error(
        rig.queue.read_file(&file, u64::MAX, &mut buffer).await,
        InvalidInput,
        "any file",
    );
    assert_error(
        rig.queue.write_file(&file, u64::MAX, &buffer).await,
        InvalidInput,
        "any file",
    );
    rig.queue
        .read_file(&file, 0, &mut buffer.slice_mut(..len)?)
        .await?;
    assert!(rig.queue.download(&buffer.slice(..len)?).await? == noise(len));
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn unreadable_and_unwritable_files_give_the_offset_and_the_cause() -> Result<()> {
    let rig = Rig::new().await;
    let named = NamedTempFile::new()?;
    let folder = tempfile::tempdir()?;
    let mut buffer = rig.queue.alloc_zeroed::<u8>(8 * MIB).await?;
    let assert_cause = |result, code| {
        let cause = cause_at(result, 7);
        let expected = io::Error::from_raw_os_error(code);
        assert_eq!(cause.kind(), expected.kind());
        assert!(cause.to_string().contains(&expected.to_string()), "{cause}");
    };
    let for_writing = |path| File::options().write(true).open(path);
    for (file, code) in [
        (for_writing(named.path())?, libc::EBADF),
        (File::open(&folder)?, libc::EISDIR),
    ] {
        assert_cause(
            rig.queue.read_file(&Arc::new(file), 7, &mut buffer).await,
            code,
        );
    }
    for (file, code) in [
        (File::open(&named)?, libc::EBADF),
        (for_writing("/dev/full".as_ref())?, libc::ENOSPC),
    ] {
        assert_cause(
            rig.queue.write_file(&Arc::new(file), 7, &buffer).await,
            code,
        );
    }
    assert!(rig.queue.download(&buffer).await? == vec![0; 8 * MIB]);
    Ok(())
}

#[tokio::test]
async fn cancelled_reads_and_writes_stop_and_let_the_file_go() -> Result<()> {
    const LEN: usize = 64 * MIB;
    let rig = Rig::with(Gpu::builder().copy_threads(2)).await;
    let from = file_of(&[])?;
    let to = file_of(&[])?;
    from.set_len(LEN as u64)?;
    let mut buffer = rig.queue.upload(&vec![7_u8; LEN]).await?;
    for reads in [true, false] {
        let hold = rig.hold(&rig.queue).await;
        let mut transfer = Box::pin(async {
            match reads {
                true => rig.queue.read_file(&from, 0, &mut buffer).await,
                false => rig.queue.write_file(&to, 0, &buffer).await,
            }
        });
        eventually(true, || {
            assert_pending(&mut transfer);
            rig.gpu.stats().in_flight >= 3
        })
        .await;
        drop((transfer, hold));
        eventually([1, 1], || [&from, &to].map(Arc::strong_count)).await;
        assert!(rig.queue.download(&buffer.slice(LEN / 2..)?).await? == vec![7; LEN / 2]);
    }
    assert_eq!(to.metadata()?.len(), 0);
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_file_that_was_opened_to_append_is_refused() -> Result<()> {
    let rig = Rig::new().await;
    let path = NamedTempFile::new()?;
    let file = Arc::new(File::options().append(true).open(&path)?);
    let buffer = rig.queue.upload(b"data").await?;
    let written = rig.queue.write_file(&file, 0, &buffer).await;
    assert_error(written, InvalidInput, "append");
    assert_eq!(fs::read(&path)?, b"");
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs a file system that enforces O_DIRECT"]
async fn any_range_of_a_file_opened_with_o_direct_is_read_and_written() -> Result<()> {
    const LEN: usize = 3 * MIB + 100;

    let (path, file) = direct::direct_file(&[]);
    let file = Arc::new(file);
    let rig = Rig::new().await;
    let sent = noise(LEN);
    rig.queue
        .write_file(&file, 0, &rig.queue.upload(&sent).await?)
        .await?;
    assert!(fs::read(&path)? == sent);
    for start in [0, 4096, 77] {
        let mut tensor = rig.queue.alloc_zeroed::<u8>(LEN - start).await?;
        rig.queue
            .read_file(&file, start as u64, &mut tensor)
            .await?;
        assert!(
            rig.queue.download(&tensor).await? == sent[start..],
            "{start}"
        );
    }
    Ok(())
}
