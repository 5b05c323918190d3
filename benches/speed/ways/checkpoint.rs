//! Loading a cached file in the safetensors format. `benches/load_checkpoint.py` is the rival.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::sync::Arc;

use anyhow::Result;
use cuda_await::{DeviceBuffer, Queue};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::ours::Ours;
use super::ours_moves::holds;
use crate::moves::{Checked, DATA, LARGE};
use crate::transfers::Transfer;

const TENSORS: usize = 300;
/// If this names a path, the file is written there and kept.
const PATH_VARIABLE: &str = "CUDA_AWAIT_BENCH_CHECKPOINT";

/// One tensor in the file's header.
#[derive(Serialize, Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

pub struct Checkpoint {
    queue: Queue,
    file: Arc<File>,
    loaded: Vec<(Entry, DeviceBuffer<u8>)>,
}

impl Checkpoint {
    pub fn new(ours: &Ours) -> Result<Self> {
        let mut file = match std::env::var_os(PATH_VARIABLE) {
            Some(path) => File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(true)
                .open(path)?,
            None => tempfile::tempfile()?,
        };
        let mut header = serde_json::to_vec(&entries())?;
        header.resize(header.len().next_multiple_of(8), b' ');
        for part in [&(header.len() as u64).to_le_bytes()[..], &header, &DATA] {
            file.write_all(part)?;
        }
        Ok(Self {
            queue: ours.queues[0].clone(),
            file: Arc::new(file),
            loaded: Vec::new(),
        })
    }
}

/// Tensors of 8 KiB, 2 MiB and 8 MiB in turn. The last takes the 31 MiB that are left.
fn entries() -> BTreeMap<String, Entry> {
    let mut end = 0;
    let entry = |index| {
        let start = end;
        end = match index + 1 {
            TENSORS => LARGE,
            _ => start + [LARGE >> 17, LARGE >> 9, LARGE >> 7][index % 3],
        };
        let entry = Entry {
            dtype: "F16".into(),
            shape: vec![(end - start) / 2],
            data_offsets: [start, end],
        };
        (format!("tensor.{index:03}"), entry)
    };
    (0..TENSORS).map(entry).collect()
}

impl Transfer for Checkpoint {
    /// Like the rival, it parses the header and allocates each time.
    async fn run(&mut self) -> Result<()> {
        self.loaded.clear();
        let queue = &self.queue;
        let file = &self.file;
        let mut length = [0; 8];
        (&**file).rewind()?;
        (&**file).read_exact(&mut length)?;
        let mut header = vec![0; u64::from_le_bytes(length).try_into()?];
        (&**file).read_exact(&mut header)?;
        let entries: BTreeMap<String, Entry> = serde_json::from_slice(&header)?;
        let data_start = length.len() + header.len();
        let load = |entry: Entry| async move {
            let [start, end] = entry.data_offsets;
            let mut tensor = queue.alloc_zeroed::<u8>(end - start).await?;
            queue
                .read_file(file, (data_start + start) as u64, &mut tensor)
                .await?;
            anyhow::Ok((entry, tensor))
        };
        self.loaded = try_join_all(entries.into_values().map(load)).await?;
        Ok(())
    }
}

impl Checked for Checkpoint {
    fn bytes(&self) -> usize {
        LARGE
    }

    async fn is_intact(&mut self) -> Result<bool> {
        let mut intact = self.loaded.len() == TENSORS;
        for (entry, tensor) in &self.loaded {
            let [start, end] = entry.data_offsets;
            intact &= holds(&self.queue, tensor, &DATA[start..end]).await?;
        }
        Ok(intact)
    }
}
