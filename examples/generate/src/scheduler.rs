//! Continuous batching. Prompts are read one at a time on the prefill lane. Each then joins the
//! batch of the decode lane, which makes a token for every sequence in each step.

use std::sync::Arc;

use cuda_await::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::cache::{Blocks, Cache};
use crate::lane::{Input, Lane, Pass, Row};

pub struct Request {
    /// Not empty, and of the vocabulary.
    pub prompt: Vec<u32>,
    /// At least one. With the prompt, they fit in the context and in the cache.
    pub max_tokens: usize,
    /// The client leaves by dropping the other end.
    pub tokens: mpsc::UnboundedSender<u32>,
}

/// A request whose prompt is in the cache.
struct Sequence {
    tokens: mpsc::UnboundedSender<u32>,
    input: Input,
    position: usize,
    steps_left: usize,
    blocks: Blocks,
    /// Its place in the batch.
    _seat: OwnedSemaphorePermit,
}

pub struct Scheduler {
    pub prefill: Lane,
    pub decode: Lane,
    pub cache: Arc<Cache>,
    /// The most rows in a pass of each lane.
    pub chunk: usize,
    pub batch: usize,
}

impl Scheduler {
    /// Returns when `requests` is closed and all are answered, or the device fails.
    pub async fn run(self, requests: mpsc::Receiver<Request>) -> Result<()> {
        let seats = Arc::new(Semaphore::new(self.batch));
        let (ready, joining) = mpsc::unbounded_channel();
        tokio::try_join!(
            prefill(self.prefill, self.chunk, self.cache, seats, requests, ready),
            decode(self.decode, joining),
        )?;
        Ok(())
    }
}

async fn prefill(
    mut lane: Lane,
    chunk: usize,
    cache: Arc<Cache>,
    seats: Arc<Semaphore>,
    mut requests: mpsc::Receiver<Request>,
    ready: mpsc::UnboundedSender<Sequence>,
) -> Result<()> {
    'requests: while let Some(Request {
        prompt,
        max_tokens,
        tokens,
    }) = requests.recv().await
    {
        let admission = async {
            let seat = Arc::clone(&seats)
                .acquire_owned()
                .await
                .expect("it is never closed");
            (seat, cache.reserve(prompt.len() + max_tokens).await)
        };
        let (seat, blocks) = tokio::select! {
            biased;
            () = tokens.closed() => continue,
            admitted = admission => admitted,
        };
        let mut first = 0;
        for start in (0..prompt.len()).step_by(chunk) {
            if tokens.is_closed() {
                continue 'requests;
            }
            // Rows may be in any order. The last token goes first, as only that row gets an output.
            let positions = (start..prompt.len().min(start + chunk)).rev();
            let row = |position| Row {
                input: Input::Token(prompt[position]),
                position,
                blocks: &blocks.table,
            };
            let rows: Vec<_> = positions.map(row).collect();
            first = lane.submit(&rows, blocks.after.as_ref()).await?.await?[0];
        }
        if tokens.send(first).is_ok() && max_tokens > 1 {
            _ = ready.send(Sequence {
                tokens,
                input: Input::Token(first),
                position: prompt.len(),
                steps_left: max_tokens - 1,
                blocks,
                _seat: seat,
            });
        }
    }
    Ok(())
}

/// A step in flight, with the client of each row.
type Step = (Pass, Vec<mpsc::UnboundedSender<u32>>);

/// Each step is submitted before the one before it is awaited, so the device never waits for us.
async fn decode(mut lane: Lane, mut joining: mpsc::UnboundedReceiver<Sequence>) -> Result<()> {
    let mut batch: Vec<Sequence> = Vec::new();
    let mut running: Option<Step> = None;
    loop {
        if running.is_none() && joining.recv_many(&mut batch, usize::MAX).await == 0 {
            return Ok(());
        }
        batch.extend(std::iter::from_fn(|| joining.try_recv().ok()));
        if let Some((last_step, _)) = &running {
            let is_over = |it: &mut Sequence| it.steps_left == 0 || it.tokens.is_closed();
            batch
                .extract_if(.., is_over)
                .for_each(|it| it.blocks.free_after(last_step.fence()));
        }
        let next = match batch.is_empty() {
            true => None,
            false => Some(step(&mut lane, &mut batch).await?),
        };
        if let Some((pass, clients)) = std::mem::replace(&mut running, next) {
            for (client, token) in clients.iter().zip(pass.await?) {
                _ = client.send(token);
            }
        }
    }
}

async fn step(lane: &mut Lane, batch: &mut [Sequence]) -> Result<Step> {
    let rows = batch.iter().map(|it| Row {
        input: it.input,
        position: it.position,
        blocks: &it.blocks.table,
    });
    let pass = lane.submit(&rows.collect::<Vec<_>>(), None).await?;
    for (row, sequence) in batch.iter_mut().enumerate() {
        sequence.input = Input::Previous(row);
        sequence.position += 1;
        sequence.steps_left -= 1;
    }
    Ok((pass, batch.iter().map(|it| it.tokens.clone()).collect()))
}
