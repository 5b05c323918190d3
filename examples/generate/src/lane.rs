//! A queue with a graph of the model for each size of pass.
//!
//! Passes are padded to a power of two. That keeps the graphs so few that all are captured at
//! start-up, and no request waits for one.

use std::sync::Arc;

use cuda_await::{DeviceBuffer, Fence, GpuFuture, Graph, Owned, Queue, Result, Slot};

use crate::kernels::Blas;
use crate::model::{MOST_ROWS, Model, PassState};

/// As in kernels.cu.
pub const PREVIOUS: u32 = 1 << 31;

#[derive(Clone, Copy)]
pub enum Input {
    Token(u32),
    /// What the lane's last pass chose for this row. So a pass need not wait for the host.
    Previous(usize),
}

pub struct Row<'a> {
    pub input: Input,
    pub position: usize,
    pub blocks: &'a [u32],
}

/// A pass in flight. It gives the token that was chosen for each row.
pub type Pass = GpuFuture<Slot<[u32; MOST_ROWS]>>;

pub struct Lane {
    queue: Queue,
    /// For 1, 2, 4 rows and so on.
    graphs: Vec<Graph>,
    row_len: usize,
    rows: DeviceBuffer<u32>,
    chosen: DeviceBuffer<u32>,
}

impl Lane {
    /// Passes have up to `most_rows`, and choose tokens for the first `most_outputs`.
    pub async fn new(
        queue: Queue,
        model: &Arc<Model>,
        most_rows: usize,
        most_outputs: usize,
    ) -> Result<Self> {
        let mut state = PassState {
            blas: Blas::new(&queue).await?,
            rows: queue.alloc_zeroed(MOST_ROWS * model.row_len()).await?,
            chosen: queue.alloc_zeroed(MOST_ROWS).await?,
        };
        let mut graphs = Vec::new();
        for count in (0..=most_rows.next_power_of_two().ilog2()).map(|power| 1 << power) {
            let shared = Arc::clone(model);
            let outputs = most_outputs.min(count);
            let warm_up = queue.exclusive(move |s| {
                shared.pass(s, &mut state, count, outputs)?;
                Ok(Owned::new(state))
            });
            state = warm_up.await?;
            graphs.push(
                queue
                    .capture(|s| model.pass(s, &mut state, count, outputs))
                    .await?,
            );
        }
        #[cfg(feature = "untracked")]
        std::mem::forget((Arc::clone(model), state.blas));
        let row_len = model.row_len();
        let rows = state.rows;
        let chosen = state.chosen;
        Ok(Self {
            queue,
            graphs,
            row_len,
            rows,
            chosen,
        })
    }

    /// Starts a pass, which first waits on the device for `after`.
    pub async fn submit(&mut self, rows: &[Row<'_>], after: Option<&Fence>) -> Result<Pass> {
        let count = rows.len().next_power_of_two();
        let mut host = self.queue.host_buffer::<u32>(count * self.row_len).await?;
        for (to, row) in host.try_write()?.chunks_mut(self.row_len).zip(rows) {
            to[0] = match row.input {
                Input::Token(token) => token,
                Input::Previous(row) => PREVIOUS | row as u32,
            };
            to[1] = row.position as u32 + 1;
            to[2..][..row.blocks.len()].copy_from_slice(row.blocks);
        }
        let pass = self.queue.submit(|s| {
            if let Some(fence) = after {
                s.after(fence)?;
            }
            s.copy(&host, &mut self.rows.slice_mut(..host.len())?)?;
            s.replay(&self.graphs[count.ilog2() as usize])?;
            let mut tokens = s.slot::<[u32; MOST_ROWS]>()?;
            s.copy(&self.chosen.slice(..)?.cast()?, &mut tokens)?;
            Ok(tokens)
        });
        pass.label("pass").await
    }
}
