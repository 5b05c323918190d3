//! How the kernels of kernels.cu lay out their data and their threads.

use cuda_await::LaunchConfig;
use serde::{Deserialize, Serialize};

use crate::vectors::Vectors;

pub const PTX: &str = include_str!("kernels.ptx");
pub const MOST_QUERIES: usize = 64;
pub const MOST_K: usize = 100;

pub const TILE: usize = 32;
pub const SEGMENT: usize = 4096;
const GROUP: usize = 8;
const THREADS: usize = 256;

/// A vector of unit length, and how many matches it wants.
pub struct Query {
    pub vector: Vec<f32>,
    pub k: usize,
}

/// The best matches, best first.
#[derive(Debug, Deserialize, Serialize)]
pub struct Matches {
    pub ids: Vec<u32>,
    pub scores: Vec<f32>,
}

/// Where one value of one row is in the tiles.
pub fn place(row: usize, dimension: usize, dimensions: usize) -> usize {
    (row / TILE * dimensions + dimension) * TILE + row % TILE
}

pub fn tiles(vectors: &Vectors) -> Vec<f32> {
    let dimensions = vectors.dimensions;
    let mut tiles = vec![0.0; vectors.rows().next_multiple_of(TILE) * dimensions];
    for (row, values) in vectors.values.chunks(dimensions).enumerate() {
        for (dimension, &value) in values.iter().enumerate() {
            tiles[place(row, dimension, dimensions)] = value;
        }
    }
    tiles
}

/// The lengths of the two buffers of keys that the passes of `pick` go back and forth between.
pub fn scratch_lens(rows: usize) -> [usize; 2] {
    [rows, rows.div_ceil(SEGMENT) * MOST_K].map(|len| len * MOST_QUERIES)
}

/// What the kernels need to know of one batch.
#[derive(Clone, Copy)]
pub struct Batch {
    pub rows: usize,
    pub count: usize,
    pub k: usize,
}

impl Batch {
    /// Writes the queries to `input`.
    pub fn pack(rows: usize, queries: &[Query], input: &mut [f32]) -> Self {
        let values = queries.iter().flat_map(|query| &query.vector);
        input
            .iter_mut()
            .zip(values)
            .for_each(|(to, from)| *to = *from);
        let k = queries.iter().map(|query| query.k).max().unwrap_or(1);
        let count = queries.len();
        Self { rows, count, k }
    }

    pub fn score_shape(self) -> LaunchConfig {
        shape(self.rows.div_ceil(THREADS), self.count.div_ceil(GROUP))
    }

    /// Each pass of `pick`: its shape, and how many keys it reads for each query.
    pub fn passes(self) -> impl Iterator<Item = (LaunchConfig, u32)> {
        let next = move |&len: &usize| (len > SEGMENT).then(|| len.div_ceil(SEGMENT) * self.k);
        let lens = std::iter::successors(Some(self.rows), next);
        lens.map(move |len| (shape(len.div_ceil(SEGMENT), self.count), len as u32))
    }

    pub fn unpack(self, queries: &[Query], keys: &[u64]) -> Vec<Matches> {
        let matches = |(query, keys): (&Query, &[u64])| {
            let found = keys[..query.k.min(self.rows)].iter();
            let (ids, scores) = found.map(|&key| (!(key as u32), score_of(key))).unzip();
            Matches { ids, scores }
        };
        queries
            .iter()
            .zip(keys.chunks(self.k))
            .map(matches)
            .collect()
    }
}

fn shape(x: usize, y: usize) -> LaunchConfig {
    LaunchConfig::new((x as u32, y as u32), THREADS as u32)
}

fn score_of(key: u64) -> f32 {
    let ordered = (key >> 32) as u32;
    f32::from_bits(if ordered >> 31 == 1 {
        ordered ^ 1 << 31
    } else {
        !ordered
    })
}
