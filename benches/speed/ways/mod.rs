//! The ways that this binary measures, and which job each can do.

mod beside_scatter;
mod checkpoint;
mod driver;
mod memcpy;
pub mod ours;
mod ours_moves;
mod ours_transfers;
mod ours_when;
mod raw;
mod raw_moves;
mod raw_transfers;
mod requests;
mod running;
mod urgent;

use std::sync::Arc;

use anyhow::{Result, bail};
use cuda_await::{Gpu, GpuBuilder, WaitPolicy};
use futures::executor::block_on;
use workloads::child::Child;
use workloads::launches;
use workloads::requests::measure as measure_requests;
use workloads::runtime::warm_up;
use workloads::way::Way;
use workloads::workload::{Job, scaled};

use self::driver::Driver;
use self::memcpy::Memcpy;
use self::ours::Ours;
use self::ours_when::OursWhen;
use self::raw::{Blocking, HostFunc, SleepingThread, SpawnBlocking};
use self::requests::blocking::BlockingClient;
use self::requests::cudarc::{Cudarc, CudarcClient};
use self::requests::graph::GraphClient;
use self::requests::ours::OursClient;
use self::requests::{kinds, wide};
use crate::{idle, moves, transfers, waiters};

/// Measures the workloads of `child` in this process.
pub fn serve(child: Child, scale: f64) -> Result<()> {
    let under = |policy| Gpu::builder().wait_policy(policy);
    match child.way {
        Way::Ours => serve_ours(child, Gpu::builder(), scale),
        Way::OursWhen => child.serve_launches(OursWhen::open, scale),
        Way::OursPoller => serve_ours(child, under(WaitPolicy::Adaptive), scale),
        Way::OursSpin => serve_ours(child, under(WaitPolicy::Spin), scale),
        Way::OursSleep => serve_ours(child, under(WaitPolicy::Sleep), scale),
        Way::Blocking => serve_blocking(child, scale),
        Way::OursUnchained => serve_ours(child, Gpu::builder().chains(false), scale),
        Way::Cudarc => serve_cudarc(child, scale),
        Way::Graph => serve_graph(child, scale),
        Way::SpawnBlocking => child.serve_launches(|| Driver::open().map(SpawnBlocking), scale),
        Way::SleepingThread => child.serve_launches(|| Driver::open().map(SleepingThread), scale),
        Way::HostFunc => child.serve_launches(|| Driver::open().map(HostFunc), scale),
        Way::Memcpy => serve_memcpy(child, scale),
        Way::CudaAsync => bail!("cuda-async has a binary of its own"),
    }
}

fn serve_ours(child: Child, builder: GpuBuilder, scale: f64) -> Result<()> {
    let simulated = child.simulated;
    let open = || block_on(Ours::open(builder, simulated)).map(Arc::new);
    child.serve(open, |ours, runtime, workload| {
        warm_up(runtime, ours)?;
        match workload.job {
            Job::Launches(job) => launches::measure(runtime, ours, job, workload.bystander, scale),
            Job::Requests(job) => measure_requests(runtime, job, scale, |stream| {
                runtime.block_on(OursClient::new(ours, job, stream))
            }),
            Job::Kinds { rounds } => {
                let task = runtime.spawn(kinds::measure(Arc::clone(ours), scaled(rounds, scale)));
                runtime.block_on(task)?
            }
            Job::Wide { rounds } => wide::ours(runtime, ours, scaled(rounds, scale)),
            Job::Scalar { rounds } => {
                let scalar = ours_transfers::Scalar::new(ours);
                transfers::scalar(runtime, scalar, scaled(rounds, scale))
            }
            Job::Copies { route, rounds } => {
                let copier = runtime.block_on(ours_transfers::Copier::new(ours, route))?;
                transfers::bulk(runtime, copier, scaled(rounds, scale), workload.bystander)
            }
            Job::Moves { what, rounds } => {
                let mover = runtime.block_on(ours_moves::Mover::new(ours, what))?;
                moves::measure(runtime, mover, scaled(rounds, scale), workload.bystander)
            }
            Job::Checkpoint { rounds } => {
                let checkpoint = checkpoint::Checkpoint::new(ours)?;
                moves::measure(
                    runtime,
                    checkpoint,
                    scaled(rounds, scale),
                    workload.bystander,
                )
            }
            Job::BesideScatter { rounds } => {
                runtime.block_on(beside_scatter::measure(ours, scaled(rounds, scale)))
            }
            Job::Running { what, rounds } => {
                running::measure(runtime, ours, what, scaled(rounds, scale))
            }
            Job::Urgent { beside, requests } => {
                runtime.block_on(urgent::ours::measure(ours, beside, scaled(requests, scale)))
            }
            Job::Waiters { tasks } => waiters::measure(runtime, ours, tasks, scale),
            Job::Idle => Ok(idle::measure(&ours.gpu)),
        }
    })
}

fn serve_blocking(child: Child, scale: f64) -> Result<()> {
    let open = || Driver::open().map(Blocking).map(Arc::new);
    child.serve(open, |way, runtime, workload| {
        warm_up(runtime, way)?;
        match workload.job {
            Job::Launches(job) => launches::measure(runtime, way, job, workload.bystander, scale),
            Job::Requests(job) => measure_requests(runtime, job, scale, |stream| {
                BlockingClient::new(way.0, job, stream)
            }),
            Job::Wide { rounds } => wide::blocking(way.0, scaled(rounds, scale)),
            Job::Scalar { rounds } => {
                let scalar = raw_transfers::Scalar::new(way.0)?;
                transfers::scalar(runtime, scalar, scaled(rounds, scale))
            }
            Job::Copies { route, rounds } => {
                let copier = raw_transfers::Copier::new(way.0, route)?;
                transfers::bulk(runtime, copier, scaled(rounds, scale), workload.bystander)
            }
            Job::Moves { what, rounds } => {
                let mover = raw_moves::Mover::new(way.0, what)?;
                moves::measure(runtime, mover, scaled(rounds, scale), workload.bystander)
            }
            Job::Urgent { beside, requests } => {
                urgent::raw::measure(way.0, beside, scaled(requests, scale))
            }
            Job::Checkpoint { .. }
            | Job::Kinds { .. }
            | Job::BesideScatter { .. }
            | Job::Running { .. }
            | Job::Waiters { .. }
            | Job::Idle => bail!("this way cannot run it"),
        }
    })
}

fn serve_cudarc(child: Child, scale: f64) -> Result<()> {
    child.serve(Cudarc::open, |cudarc, runtime, workload| {
        match workload.job {
            Job::Requests(job) => measure_requests(runtime, job, scale, |stream| {
                CudarcClient::new(cudarc, job, stream)
            }),
            Job::Wide { rounds } => wide::cudarc(cudarc, scaled(rounds, scale)),
            _ => bail!("this way cannot run it"),
        }
    })
}

fn serve_graph(child: Child, scale: f64) -> Result<()> {
    child.serve(Driver::open, |driver, runtime, workload| {
        match workload.job {
            Job::Requests(job) => measure_requests(runtime, job, scale, |stream| {
                GraphClient::new(driver, job, stream)
            }),
            Job::Wide { rounds } => wide::graph(driver, scaled(rounds, scale)),
            _ => bail!("this way cannot run it"),
        }
    })
}

fn serve_memcpy(child: Child, scale: f64) -> Result<()> {
    let open = || Ok(());
    child.serve(open, |(), runtime, workload| {
        let Job::Copies { rounds, .. } = workload.job else {
            bail!("this way cannot run it");
        };
        let rounds = scaled(rounds, scale);
        transfers::bulk(runtime, Memcpy::new(), rounds, workload.bystander)
    })
}
