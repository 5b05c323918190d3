//! Copies and fills.

use super::Operand;
use crate::driver::{Address, Fill};
use crate::poller::{Access, Work};
use crate::{Error, Result};

pub(crate) fn copy(work: &Work, from: Operand<'_>, to: Operand<'_>) -> Result<()> {
    require_same_len(from.len, to.len)?;
    let (source, target) = (
        from.bind(work, Access::Read)?,
        to.bind(work, Access::Write)?,
    );
    if from.bytes == 0 {
        return Ok(());
    }
    // SAFETY: the work holds both ranges, which have the same size.
    work.enqueue(from.bytes as u64, |driver, stream| unsafe {
        driver.copy(target, source, from.bytes, stream)
    })
}

/// Sets every element of `target` to the bytes of `element`.
pub(crate) fn fill(work: &Work, target: Operand<'_>, element: &[u8]) -> Result<()> {
    let start = target.bind(work, Access::Write)?;
    if target.bytes == 0 {
        return Ok(());
    }
    // The driver repeats at most 4 bytes. A wider element takes one strided pass for each part.
    let width = 1 << element.len().trailing_zeros().min(2);
    let mut parts = element.chunks(width);
    let repeats = parts.all(|part| part == &element[..width]);
    let stride = if repeats { width } else { element.len() };
    for (index, pattern) in element[..stride].chunks(width).enumerate() {
        let fill = Fill {
            start: start + (index * width) as Address,
            pattern,
            stride,
            count: target.bytes / stride,
        };
        // SAFETY: the work holds the range, and each pass stays inside it.
        work.enqueue(!(target.bytes as u64), |driver, stream| unsafe {
            driver.fill(fill, stream)
        })?;
    }
    Ok(())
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
