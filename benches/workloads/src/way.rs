//! The ways of waiting that are compared.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    /// This crate, with no settings at all
    Ours,
    /// The same, but cudarc launches and `when` waits for its stream
    OursWhen,
    /// This crate, launching each command by itself
    OursUnchained,
    /// This crate, with the policy that leaves waiting to its poller thread
    OursPoller,
    /// This crate, with the policy of lowest latency
    OursSpin,
    /// This crate, with the policy that never spins
    OursSleep,
    /// cuStreamSynchronize on the worker: the floor for latency
    Blocking,
    /// cudarc's safe calls on plain slices, allocating for each request; it blocks the worker
    Cudarc,
    /// A graph made by hand for the workload, with its changed nodes patched: the floor for requests
    Graph,
    /// `blocking` inside tokio::task::spawn_blocking
    SpawnBlocking,
    /// The same, but on an event made with CU_EVENT_BLOCKING_SYNC, so that the thread sleeps
    SleepingThread,
    /// cuLaunchHostFunc sends on a oneshot channel
    HostFunc,
    /// NVIDIA's crate, with its defaults; needs --rival
    CudaAsync,
    /// One thread copies the same bytes between two host buffers
    Memcpy,
}

impl Way {
    pub fn runs_on_simulator(self) -> bool {
        matches!(
            self,
            Self::Ours | Self::OursUnchained | Self::OursPoller | Self::OursSpin | Self::OursSleep
        )
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("no way is skipped");
        f.write_str(value.get_name())
    }
}
