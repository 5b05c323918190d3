//! Copies of many ranges, or of rows, each as one command.

use std::ops::Range;
use std::sync::Arc;

use super::cost::Cost;
use super::encoder::Encoder;
use super::operand::Operand;
use crate::driver::{Extent, Operation, Pitched, Span};
use crate::track::{Region, Use};
use crate::{Error, Result};

/// A large scattered copy is cut into about this many spans, for the device's warps to share.
const SPANS_PER_COPY: u64 = 4096;
/// Each span costs the device a read across the bus, so shorter ranges are not cut.
const SMALLEST_SPAN: u64 = 16 << 10;
/// The most ranges in one copy. Their table then takes 24 MiB.
const MOST_RANGES: usize = 1 << 20;

/// The shape of a two-dimensional copy, for [`Submission::copy_2d`](crate::Submission::copy_2d).
///
/// All sizes are in elements, and not in bytes. A *pitch* is the distance from the start of one row
/// to the start of the next. The source and the target each have their own. By default both equal
/// the width, so that the rows are packed.
///
/// Making a `Rows` checks nothing. The copy fails if a pitch is below the width, or if the rows do
/// not fit in the source or the target.
///
/// # Examples
///
/// ```
/// use cuda_await::Rows;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// // Copy the top left 2 × 2 corner of a 3 × 3 matrix.
/// let matrix = queue.upload(&[1, 2, 3, 4, 5, 6, 7, 8, 9]).await?;
/// let mut corner = gpu.host_buffer(4).await?;
/// let rows = Rows::new(2, 2).source_pitch(3);
/// queue.run(|s| s.copy_2d(&matrix, &mut corner, rows)).await?;
/// assert_eq!(corner.read().await?, [1, 2, 4, 5]);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Rows {
    count: usize,
    width: usize,
    source_pitch: usize,
    target_pitch: usize,
}

impl Rows {
    /// Describes `count` rows of `width` elements each, packed in both the source and the target.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Rows;
    ///
    /// let packed = Rows::new(4, 16);
    /// assert_eq!(packed, packed.source_pitch(16).target_pitch(16));
    /// ```
    pub fn new(count: usize, width: usize) -> Self {
        Self {
            count,
            width,
            source_pitch: width,
            target_pitch: width,
        }
    }

    /// Sets the distance between the starts of two rows in the source, in elements.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Rows;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// // Take the first column of a matrix whose rows have three elements.
    /// let matrix = queue.upload(&[1, 2, 3, 4, 5, 6]).await?;
    /// let mut column = gpu.host_buffer(2).await?;
    /// let rows = Rows::new(2, 1).source_pitch(3);
    /// queue.run(|s| s.copy_2d(&matrix, &mut column, rows)).await?;
    /// assert_eq!(column.read().await?, [1, 4]);
    /// # Ok(()) }
    /// ```
    pub fn source_pitch(mut self, elements: usize) -> Self {
        self.source_pitch = elements;
        self
    }

    /// Sets the distance between the starts of two rows in the target, in elements.
    ///
    /// The elements between the rows are left as they were.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Rows;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// // Pad rows of two elements to three.
    /// let packed = queue.upload(&[1, 2, 3, 4]).await?;
    /// let mut padded = gpu.host_buffer(6).await?;
    /// padded.write().await?.fill(0);
    /// let rows = Rows::new(2, 2).target_pitch(3);
    /// queue.run(|s| s.copy_2d(&packed, &mut padded, rows)).await?;
    /// assert_eq!(padded.read().await?, [1, 2, 0, 3, 4, 0]);
    /// # Ok(()) }
    /// ```
    pub fn target_pitch(mut self, elements: usize) -> Self {
        self.target_pitch = elements;
        self
    }

    /// Returns the part of `operand` that the rows lie in. `side` names the operand in errors.
    fn within<'a, T>(&self, operand: Operand<'a>, pitch: usize, side: &str) -> Result<Operand<'a>> {
        let Self { count, width, .. } = *self;
        if pitch < width {
            let message = format!("the {side}'s pitch of {pitch} is below the width of {width}");
            return Err(Error::invalid(message));
        }
        let end = count
            .checked_sub(1)
            .map_or(0, |last| last.saturating_mul(pitch).saturating_add(width));
        let outside = |error: Error| error.during(format_args!("{count} rows of the {side}"));
        operand.slice::<T>(..end).map_err(outside)
    }
}

impl Encoder {
    pub(crate) fn copy_rows<T>(
        &self,
        from: Operand<'_>,
        to: Operand<'_>,
        rows: Rows,
    ) -> Result<()> {
        let from = rows.within::<T>(from, rows.source_pitch, "source")?;
        let to = rows.within::<T>(to, rows.target_pitch, "target")?;
        self.require_own_buffer(to)?;
        let source = self.claim(from, Use::Read)?;
        let width = rows.width.wrapping_mul(size_of::<T>());
        // With one row, a pitch may be anything, and is not used.
        let pitched = |extent, pitch: usize| Pitched {
            extent,
            pitch: pitch.wrapping_mul(size_of::<T>()),
        };
        let source = pitched(source, rows.source_pitch);
        let total = width * rows.count;
        let on_host = from.is_pinned() || to.is_pinned();
        self.write(to, total, |target| {
            let target = pitched(target, rows.target_pitch);
            let copy = Operation::CopyRows {
                to: target,
                from: source,
                width,
                rows: rows.count,
                on_host,
            };
            // SAFETY: the submission holds both operands, and the rows lie within them.
            unsafe { self.issue(Cost::moving(total), copy.into(), "", None) }
        })
    }

    /// Copies each range of `from` to the index in `to` that comes with it. If `from` is `None`,
    /// the ranges are of `to` itself. `pin` allocates pinned memory for the table of ranges that
    /// the device reads.
    pub(crate) fn copy_ranges<T>(
        &self,
        from: Option<Operand<'_>>,
        to: Operand<'_>,
        ranges: impl Iterator<Item = (Range<usize>, usize)>,
        pin: impl FnOnce(usize) -> Result<Region>,
    ) -> Result<()> {
        let within = from.is_none();
        let from = from.unwrap_or(to);
        let spans = check::<T>(from, to, ranges)?;
        let order = order_by_target(&spans);
        require_disjoint(&spans, &order, within, size_of::<T>())?;
        let total = spans.iter().map(|span| span.bytes).sum::<u64>();
        self.require_own_buffer(to)?;
        let source = self.claim(from, Use::Read)?;
        let on_host = from.is_pinned() || to.is_pinned();
        self.write(to, total as usize, |target| {
            let table = self.table(&spans, &order, total, pin)?;
            let copy = Operation::CopySpans {
                to: target,
                from: source,
                table,
                on_host,
            };
            // SAFETY: the submission holds the table and both operands, and each span lies within
            // them.
            unsafe { self.issue(Cost::moving(total as usize), copy.into(), "", None) }
        })
    }

    /// Lists the `spans`, of `total` bytes, in pinned memory that the submission holds.
    fn table(
        &self,
        spans: &[Span],
        order: &[u32],
        total: u64,
        pin: impl FnOnce(usize) -> Result<Region>,
    ) -> Result<Extent> {
        // The device shares the work out by spans, so long ones are cut.
        let longest = (total / SPANS_PER_COPY)
            .next_power_of_two()
            .max(SMALLEST_SPAN);
        let count: u64 = spans.iter().map(|span| span.bytes.div_ceil(longest)).sum();
        let bytes = count as usize * size_of::<Span>();
        self.count_inline_memory(bytes)?;
        let mut table = pin(bytes)?;
        let cut = order.iter().flat_map(|&index| {
            let Span { to, from, bytes } = spans[index as usize];
            let piece = move |at| Span {
                to: to + at,
                from: from + at,
                bytes: longest.min(bytes - at),
            };
            (0..bytes).step_by(longest as usize).map(piece)
        });
        let entries = table.host_bytes()?.chunks_exact_mut(size_of::<Span>());
        for (entry, Span { to, from, bytes }) in entries.zip(cut) {
            entry.copy_from_slice(bytemuck::bytes_of(&[to, from, bytes]));
        }
        let extent = Extent::new(table.address(), bytes, false);
        self.hold(&Arc::new(table));
        Ok(extent)
    }
}

/// Checks that every range is in bounds, and converts those that are not empty to spans of bytes.
fn check<T>(
    from: Operand<'_>,
    to: Operand<'_>,
    ranges: impl Iterator<Item = (Range<usize>, usize)>,
) -> Result<Vec<Span>> {
    let mut spans = Vec::with_capacity(ranges.size_hint().0.min(MOST_RANGES));
    for (index, (range, start)) in ranges.enumerate() {
        if index == MOST_RANGES {
            return Err(Error::invalid(format!(
                "one copy takes at most {MOST_RANGES} ranges"
            )));
        }
        let outside =
            |side| move |error: Error| error.during(format_args!("the {side} of range {index}"));
        let source = from.slice::<T>(range.clone()).map_err(outside("source"))?;
        to.slice::<T>(start..start.saturating_add(source.len))
            .map_err(outside("target"))?;
        let [to, from, bytes] =
            [start, range.start, source.len].map(|n| (n * size_of::<T>()) as u64);
        spans.extend((bytes > 0).then_some(Span { to, from, bytes }));
    }
    Ok(spans)
}

/// Fails if two targets overlap. If the copy is `within` one buffer, it also fails if a source
/// overlaps a target. `order` has the spans' indices, sorted by target.
fn require_disjoint(spans: &[Span], order: &[u32], within: bool, element: usize) -> Result<()> {
    let span = |&index: &u32| spans[index as usize];
    let end = |index: &u32| span(index).to + span(index).bytes;
    let refuse = |what: &str, byte: u64| {
        let element = byte / element as u64;
        Err(Error::invalid(format!(
            "{what} overlap at element {element}"
        )))
    };
    let mut pairs = order.windows(2);
    if let Some(pair) = pairs.find(|pair| end(&pair[0]) > span(&pair[1]).to) {
        return refuse("two targets", span(&pair[1]).to);
    }
    for source in spans.iter().filter(|_| within) {
        let next = order.get(order.partition_point(|target| end(target) <= source.from));
        let overlaps = |target: &Span| target.to < source.from + source.bytes;
        if let Some(target) = next.map(span).filter(overlaps) {
            return refuse("a source and a target", target.to.max(source.from));
        }
    }
    Ok(())
}

/// The spans' indices, sorted by target.
///
/// The worker and the device both wait for this, so it is a bucket sort. It moves indices because
/// a second list of spans would cost more in page faults than it saves.
fn order_by_target(spans: &[Span]) -> Vec<u32> {
    let last = spans.iter().map(|span| span.to).max().unwrap_or(0);
    // There are at most as many buckets as spans.
    let width = (last / spans.len().max(1) as u64 + 1).next_power_of_two();
    let bucket = |to: u64| (to >> width.ilog2()) as usize;
    // Where each bucket's next index goes: at first its start, and at last its end.
    let mut next = vec![0_u32; bucket(last) + 2];
    for span in spans {
        next[bucket(span.to) + 1] += 1;
    }
    for index in 1..next.len() {
        next[index] += next[index - 1];
    }
    let mut order = vec![0; spans.len()];
    for (index, span) in (0..).zip(spans) {
        let next = &mut next[bucket(span.to)];
        order[*next as usize] = index;
        *next += 1;
    }
    let mut start = 0;
    for end in next.into_iter().map(|end| end as usize) {
        order[start..end].sort_unstable_by_key(|&index| spans[index as usize].to);
        start = end;
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_ordered_however_their_targets_are_spread() {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in 0..200 {
            let most_bits = rng.u32(..48);
            let span = |_| {
                let bits = rng.u32(..=most_bits);
                let to = rng.u64(..=1 << bits);
                let from = 0;
                let bytes = 1;
                Span { to, from, bytes }
            };
            let spans: Vec<_> = (0..count).map(span).collect();
            let mut order = order_by_target(&spans);
            assert!(order.is_sorted_by_key(|&index| spans[index as usize].to));
            order.sort_unstable();
            assert!(order.into_iter().eq(0..count));
        }
    }
}
