//! Gathers the requests that arrive while the device is busy into its next batch.

use cuda_await::Result;
use tokio::sync::{mpsc, oneshot};

use crate::layout::{MOST_QUERIES, Matches, Query};

/// A query, and where its answer goes. Dropping the receiver withdraws it.
pub type Job = (Query, oneshot::Sender<Result<Matches>>);

/// Runs until every sender is gone and every job is answered.
pub async fn run(
    mut jobs: mpsc::Receiver<Job>,
    mut search: impl AsyncFnMut(&[Query]) -> Result<Vec<Matches>>,
) {
    let mut arrived = Vec::new();
    while jobs.recv_many(&mut arrived, MOST_QUERIES).await > 0 {
        let wanted = arrived.drain(..).filter(|(_, reply)| !reply.is_closed());
        let (queries, replies): (Vec<_>, Vec<_>) = wanted.unzip();
        if queries.is_empty() {
            continue;
        }
        let answers: Vec<_> = match search(&queries).await {
            Ok(answers) => answers.into_iter().map(Ok).collect(),
            Err(error) => replies.iter().map(|_| Err(error.clone())).collect(),
        };
        for (reply, answer) in replies.into_iter().zip(answers) {
            let _ = reply.send(answer);
        }
    }
}
