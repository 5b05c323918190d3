//! Clients that each send a search, check its answer, and send the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use reqwest::Client;
use search_server::layout::Matches;
use search_server::vectors::Vectors;

const K: usize = 10;

/// A request's body, and the CPU's answer to it.
pub struct Case(String, Matches);

pub fn cases(vectors: &Vectors) -> Arc<[Case]> {
    let case = |query: &[f32]| {
        let dot = |row: &[f32]| row.iter().zip(query).map(|(a, b)| a * b).sum();
        let scores = vectors.values.chunks(vectors.dimensions).map(dot);
        let mut all: Vec<(u32, f32)> = (0..).zip(scores).collect();
        all.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
        let (ids, scores) = all.into_iter().take(K).unzip();
        let body = serde_json::json!({ "vector": query, "k": K });
        Case(body.to_string(), Matches { ids, scores })
    };
    let queries = Vectors::generate(11, vectors.dimensions, 1);
    queries
        .values
        .chunks(vectors.dimensions)
        .map(case)
        .collect()
}

#[derive(Default)]
pub struct Tally {
    pub answered: u32,
    /// With a 503 or a 504.
    pub refused: u32,
}

/// Keeps `connections` requests under way for `length`. Any other outcome is an error.
pub async fn apply(
    client: &Client,
    url: &str,
    cases: &Arc<[Case]>,
    connections: usize,
    length: Duration,
) -> Result<Tally> {
    let end = Instant::now() + length;
    let connection = |first: usize| {
        let client = client.clone();
        let url = format!("{url}/search");
        let cases = Arc::clone(cases);
        async move {
            let mut tally = Tally::default();
            for index in (first..).take_while(|_| Instant::now() < end) {
                let Case(body, expected) = &cases[index % cases.len()];
                let response = client.post(&url).body(body.clone()).send().await?;
                match response.status().as_u16() {
                    200 => {
                        check(&response.json().await?, expected).map(|()| tally.answered += 1)?
                    }
                    503 | 504 => tally.refused += 1,
                    status => bail!("status {status}: {}", response.text().await?),
                }
            }
            Ok(tally)
        }
    };
    let tasks: tokio::task::JoinSet<Result<Tally>> = (0..connections).map(connection).collect();
    let mut total = Tally::default();
    for tally in tasks.join_all().await {
        let tally = tally?;
        total.answered += tally.answered;
        total.refused += tally.refused;
    }
    Ok(total)
}

fn check(found: &Matches, expected: &Matches) -> Result<()> {
    let mut scores = found.scores.iter().zip(&expected.scores);
    let same = found.ids == expected.ids && scores.all(|(a, b)| (a - b).abs() < 1e-5);
    ensure!(same, "got {found:?}, and the CPU {expected:?}");
    Ok(())
}
