//! Transfers from and to files.

use std::fs::File;
use std::io::{self, ErrorKind};
#[cfg(unix)]
use std::os::unix::fs::FileExt;
#[cfg(windows)]
use std::os::windows::fs::FileExt;
use std::sync::Arc;

use super::pieces::Transfer;
use crate::{Error, Queue, Result, Source, Target};

#[cfg(unix)]
const READ_AT: fn(&File, &mut [u8], u64) -> io::Result<usize> = File::read_at;
#[cfg(unix)]
const WRITE_AT: fn(&File, &[u8], u64) -> io::Result<usize> = File::write_at;
#[cfg(windows)]
const READ_AT: fn(&File, &mut [u8], u64) -> io::Result<usize> = File::seek_read;
#[cfg(windows)]
const WRITE_AT: fn(&File, &[u8], u64) -> io::Result<usize> = File::seek_write;

impl Queue {
    /// Fills a buffer or view with the bytes of `file` that start at `offset`.
    ///
    /// [Several background threads](crate::GpuBuilder::copy_threads) read the file, so no executor
    /// thread blocks, and memory use does not grow with the file's size. Many small reads, such as
    /// those of a checkpoint's tensors, are as fast as one large read if they are awaited together.
    ///
    /// # Errors
    ///
    /// Fails with [`Other`](crate::ErrorKind::Other) if the file is too short or cannot be read.
    /// The error names the offset, and [downcasts](Error::downcast_ref) to an [`io::Error`]. The
    /// first part of `to` may have been written by then.
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range ends past
    /// `i64::MAX`, or if `to` belongs to another `Gpu`. The [errors of any
    /// transfer](Self#transfers) also apply.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the transfer stops within a few MiB, and the first part of `to`
    /// may be overwritten.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let file = std::sync::Arc::new(tempfile::tempfile()?);
    /// queue.write_file(&file, 0, &queue.upload(b"header, tensor").await?).await?;
    ///
    /// let mut tensor = queue.alloc_zeroed::<u8>(6).await?;
    /// queue.read_file(&file, 8, &mut tensor).await?;
    /// assert_eq!(queue.download(&tensor).await?, b"tensor");
    /// # Ok(()) }
    /// ```
    pub async fn read_file(
        &self,
        file: &Arc<File>,
        offset: u64,
        to: &mut impl Target,
    ) -> Result<()> {
        let file = Arc::clone(file);
        let to = to.operand();
        require_in_range(offset, to.bytes)?;
        let read = move |start: usize, piece: &mut [u8]| {
            let offset = offset + start as u64;
            let len = piece.len();
            let cached = reopen_if_unaligned(&file, offset, len);
            let file = cached.as_ref().unwrap_or(&file);
            let step = |done: usize, at| READ_AT(file, &mut piece[done..], at);
            move_all("reading", offset, len, ErrorKind::UnexpectedEof, step)
        };
        Transfer::begin_bulk(self, "read_file")?
            .upload_bulk(to, read)
            .await
    }

    /// Writes the bytes of a buffer or view to `file`, starting at `offset`.
    ///
    /// [Several background threads](crate::GpuBuilder::copy_threads) write pieces in any order, so
    /// the file must not have been opened to append. As with any write, the data is sure to be on
    /// the disk only after [`File::sync_all`].
    ///
    /// # Errors
    ///
    /// Fails with [`Other`](crate::ErrorKind::Other) if the file cannot be written, as on a full
    /// disk. The error names the offset, and [downcasts](Error::downcast_ref) to an [`io::Error`].
    /// Other parts of the range may have been written.
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range ends past
    /// `i64::MAX`, if `from` belongs to another `Gpu`, or, on Linux, if the file was opened to
    /// append. The [errors of any transfer](Self#transfers) also apply.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the threads still finish the pieces that they have begun to write.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::{fs, fs::File, sync::Arc};
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let queue = cuda_await::Gpu::simulated(&Default::default()).await?.queue().await?;
    /// # let directory = tempfile::tempdir()?;
    /// # let path = directory.path().join("checkpoint");
    /// let weights = queue.upload(&[1_u8, 2, 3]).await?;
    /// let file = Arc::new(File::create(&path)?);
    /// queue.write_file(&file, 0, &weights).await?;
    /// assert_eq!(fs::read(&path)?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub async fn write_file(
        &self,
        file: &Arc<File>,
        offset: u64,
        from: &impl Source,
    ) -> Result<()> {
        let file = Arc::clone(file);
        let from = from.operand();
        require_in_range(offset, from.bytes)?;
        #[cfg(target_os = "linux")]
        refuse_appending(&file)?;
        let write = move |start: usize, piece: &[u8]| {
            let offset = offset + start as u64;
            let len = piece.len();
            let cached = reopen_if_unaligned(&file, offset, len);
            let file = cached.as_ref().unwrap_or(&file);
            let step = |done: usize, at| WRITE_AT(file, &piece[done..], at);
            move_all("writing", offset, len, ErrorKind::WriteZero, step)
        };
        Transfer::begin_bulk(self, "write_file")?
            .download_bulk(from, write)
            .await
    }
}

/// Fails if the range ends past the largest file offset. Pieces can then add to `offset` without
/// overflow.
fn require_in_range(offset: u64, bytes: usize) -> Result<()> {
    if offset.saturating_add(bytes as u64) <= i64::MAX as u64 {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{bytes} bytes at offset {offset} are past the end of any file"
    )))
}

/// Fails if `file` was opened to append. Linux would put each piece at the end of such a file,
/// whatever its offset.
#[cfg(target_os = "linux")]
fn refuse_appending(file: &File) -> Result<()> {
    use rustix::fs::{OFlags, fcntl_getfl};
    if fcntl_getfl(file).is_ok_and(|flags| flags.contains(OFlags::APPEND)) {
        return Err(Error::invalid("the file was opened to append"));
    }
    Ok(())
}

/// Opens `file` again without `O_DIRECT`, if it has that flag and the piece is not whole pages.
///
/// Direct I/O takes only whole pages, so such a piece must go through the page cache. Returns
/// `None` if the piece can use `file` as it is, or if reopening fails.
#[cfg(target_os = "linux")]
fn reopen_if_unaligned(file: &File, offset: u64, len: usize) -> Option<File> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{OFlags, fcntl_getfl};

    if (offset | len as u64).is_multiple_of(crate::track::PAGE as u64) {
        return None;
    }
    let flags = fcntl_getfl(file)
        .ok()
        .filter(|flags| flags.contains(OFlags::DIRECT))?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let flags = flags & (OFlags::ACCMODE | OFlags::SYNC) | OFlags::CLOEXEC;
    let reopened = rustix::fs::open(path, flags, rustix::fs::Mode::empty());
    reopened.ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn reopen_if_unaligned(_: &File, _offset: u64, _len: usize) -> Option<File> {
    None
}

/// Calls `step` with the bytes done so far and the file offset, until it has moved `len` bytes.
///
/// Unlike `read_exact_at`, this can name the offset at which it failed. A step that moves nothing
/// is an error of the kind `if_none_move`.
fn move_all(
    doing: &str,
    offset: u64,
    len: usize,
    if_none_move: ErrorKind,
    mut step: impl FnMut(usize, u64) -> io::Result<usize>,
) -> Result<()> {
    let mut done = 0;
    while done < len {
        let at = offset + done as u64;
        let cause = match step(done, at) {
            Ok(0) => if_none_move.into(),
            Ok(moved) => {
                done += moved;
                continue;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => error,
        };
        let message = format!("{doing} the file at offset {at}: {cause}");
        return Err(Error::other(io::Error::new(cause.kind(), message)));
    }
    Ok(())
}
