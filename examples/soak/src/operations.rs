//! The soak's operations on buffers. Each checks its own result.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cuda_await::{LaunchConfig, Owned, Queue, Rows, Submission, Target};
use fastrand::Rng;

use crate::Soak;

impl Soak {
    fn add(
        &self,
        s: &Submission,
        values: &mut impl Target<Element = u32>,
        len: usize,
        amount: u32,
    ) -> cuda_await::Result<()> {
        let config = LaunchConfig::for_elements(len);
        // SAFETY: every caller's buffer has `len` values.
        unsafe { s.launch(&self.add, config, (values, amount, len as u32)) }
    }

    /// One operation, of a random kind and size: mostly small, and now and then 2 MiB.
    pub async fn operate(&self, mut rng: Rng) -> Result<()> {
        let [first, second] = [(); 2].map(|()| &self.queues[rng.usize(..self.queues.len())]);
        if rng.u32(..10) == 0 {
            return self.running.operate(&self.gpu, first, rng).await;
        }
        let largest = if rng.u32(..200) == 0 {
            1 << 19
        } else {
            1 << rng.u32(..12)
        };
        let len = rng.usize(1..=largest);
        let value = rng.u32(..1 << 30);
        let amount = rng.u32(..1 << 30);
        let is_right =
            |values: &[u32]| values.len() == len && values.iter().all(|&sum| sum == value + amount);
        let right = match rng.u32(..27) {
            0..5 => {
                let work = self.gpu.run(|s| {
                    let mut slot = s.slot()?;
                    self.add(s, &mut slot, 1, amount)?;
                    Ok((slot, Owned::new(vec![value; 8])))
                });
                work.await? == (amount, vec![value; 8])
            }
            5..8 => {
                let mut host = self.gpu.host_buffer(len).await?;
                host.write().await?.fill(value);
                first.run(|s| self.add(s, &mut host, len, amount)).await?;
                is_right(host.read().await?)
            }
            8 => {
                let mut host = self.gpu.host_buffer(len).await?;
                let filled = first.submit(|s| {
                    let mut values = s.alloc_zeroed(len)?;
                    self.add(s, &mut values, len, value).map(|()| values)
                });
                let filled = filled.await?;
                let added = second.run(|s| {
                    let mut values = s.chain(filled)?;
                    self.add(s, &mut values, len, amount)?;
                    s.download(&values, &mut host)
                });
                is_right(added.await?)
            }
            9 => is_right(&self.parts([first, second], len, value, amount).await?),
            10 => is_right(&self.adopted([first, second], len, value, amount).await?),
            11 => is_right(&self.scratch(first, len, value, amount).await?),
            12 => is_right(&self.bytes(first, len, value, amount).await?),
            13 => is_right(&self.ranges([first, second], len, value, amount).await?),
            14 => is_right(&self.rows([first, second], len, value, amount).await?),
            15 => is_right(&self.owned([first, second], len, value, amount).await?),
            16 => is_right(&self.file([first, second], len, value, amount).await?),
            17 | 18 => is_right(&self.budgeted([first, second], len, value, amount).await?),
            21.. => {
                let kernels = rng.choice([1, 2, 3, 8, 40]).unwrap_or(1);
                len > 1 << 18 || is_right(&self.request(first, kernels, len, value, amount).await?)
            }
            19 => {
                let Some(world) = &self.world else {
                    return Ok(());
                };
                let sent = first.upload(&vec![value; len]).await?;
                let mut values = second.run(|s| s.alloc_zeroed(len)).await?;
                let to_self = world.group(|group| {
                    group.send(&sent, 0);
                    group.recv(&mut values, 0);
                });
                drop(to_self.submit().await?);
                second
                    .run(|s| self.add(s, &mut values, len, amount))
                    .await?;
                is_right(&first.download(&values).await?)
            }
            _ => {
                let mut values = first.upload(&vec![value; len]).await?;
                drop(
                    second
                        .submit(|s| self.add(s, &mut values, len, amount))
                        .await?,
                );
                is_right(&first.download(&values).await?)
            }
        };
        ensure!(right, "a wrong result of {len} values");
        Ok(())
    }

    /// A whole request in one closure. It has one of a few shapes, which therefore go as chains.
    async fn request(
        &self,
        queue: &Queue,
        kernels: u32,
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let work = queue.run(|s| {
            let mut values = s.upload(&vec![value; len])?;
            self.add(s, &mut values, len, amount % kernels)?;
            (0..kernels).try_for_each(|_| self.add(s, &mut values, len, amount / kernels))?;
            s.download_vec(&values)
        });
        Ok(work.await?)
    }

    /// A grant pays for two buffers, and is dropped before them. Half of the budget or more is
    /// reserved, so that most requests wait.
    async fn budgeted(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let bytes = (2 * len * size_of::<u32>()).max(crate::BUDGET / 2);
        let grant = self.budget.reserve(bytes).await?;
        let input = first.charged_to(&grant).upload(&vec![value; len]).await?;
        let output = second.charged_to(&grant).run(|s| {
            let mut output = s.upload(&input)?;
            self.add(s, &mut output, len, amount).map(|()| output)
        });
        drop(grant);
        Ok(first.download(&output.await?).await?)
    }

    /// Two queues each work on a part of one buffer.
    async fn parts(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let mut front = first.upload(&vec![value; 3 * len]).await?;
        let mut back = front.split_off(len)?;
        drop(first.submit(|s| s.fill(&mut front, 0)).await?);
        drop(front);
        let added = second.run(|s| {
            self.add(s, &mut back.split_at_mut(len)?.0, len, amount)?;
            s.copy_within(&mut back, ..len, len)
        });
        added.await?;
        Ok(first.download(&back.slice(len..)?).await?)
    }

    /// One buffer owns the memory of another, which is written through an unordered view.
    async fn adopted(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let owner = first.upload(&vec![value; len]).await?;
        // SAFETY: the owner has `len` values, and nothing else uses them.
        let values = unsafe { self.gpu.adopt_raw_memory(owner.address(), len, owner) }?;
        // SAFETY: each use is awaited before the next.
        let mut view = unsafe { values.unordered() };
        second.run(|s| self.add(s, &mut view, len, amount)).await?;
        Ok(first.download(&values).await?)
    }

    /// The values may get the memory of a temporary, of this task's or another's.
    async fn scratch(
        &self,
        queue: &Queue,
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let padded = len.max(16 << 10);
        let values = queue.run(|s| {
            s.fill(&mut s.alloc_zeroed(padded)?, u32::MAX)?;
            let mut values = s.alloc_zeroed(padded)?;
            self.add(s, &mut values.slice_mut(..len)?, len, value + amount)?;
            Ok(values)
        });
        Ok(queue.download(&values.await?.slice(..len)?).await?)
    }

    /// A part of a host buffer is cast, and read as `Bytes`.
    async fn bytes(&self, queue: &Queue, len: usize, value: u32, amount: u32) -> Result<Vec<u32>> {
        let mut host = self.gpu.host_buffer::<u8>(4 + 4 * len).await?;
        let mut values = host.split_off(4)?.cast()?;
        values.write().await?.fill(value);
        queue.run(|s| self.add(s, &mut values, len, amount)).await?;
        Ok(bytemuck::cast_slice(&values.into_bytes()?).to_vec())
    }

    /// Ranges of the values are gathered in a host buffer.
    async fn ranges(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let mut host = self.gpu.host_buffer(len).await?;
        let mut values = first.upload(&vec![value; len]).await?;
        drop(
            first
                .submit(|s| self.add(s, &mut values, len, amount))
                .await?,
        );
        let ranges = (0..len).step_by(100).map(|to| (0..(len - to).min(100), to));
        second
            .run(|s| s.copy_ranges(&values, &mut host, ranges))
            .await?;
        Ok(host.read().await?.to_vec())
    }

    /// The first column of a matrix is copied out of it.
    async fn rows(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let matrix = first.upload(&[value, 0].repeat(len)).await?;
        let column = second.run(|s| {
            let mut column = s.alloc_zeroed(len)?;
            s.copy_2d(&matrix, &mut column, Rows::new(len, 1).source_pitch(2))?;
            self.add(s, &mut column, len, amount).map(|()| column)
        });
        Ok(first.download(&column.await?).await?)
    }

    /// One `Vec` goes to the device and comes back, on the crate's threads.
    async fn owned(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let (mut values, vec) = first.upload_owned(vec![value; len]).await?;
        drop(
            second
                .submit(|s| self.add(s, &mut values, len, amount))
                .await?,
        );
        Ok(first.download_owned_into(&values, vec).await?)
    }

    /// The values pass through a file.
    async fn file(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let file = Arc::new(tempfile::tempfile()?);
        first
            .write_file(&file, 3, &first.upload(&vec![value; len]).await?)
            .await?;
        let mut values = second.alloc_zeroed(len).await?;
        second.read_file(&file, 3, &mut values).await?;
        drop(
            first
                .submit(|s| self.add(s, &mut values, len, amount))
                .await?,
        );
        Ok(second.download(&values).await?)
    }
}
