//! The way `cuda-async` of the speed benchmark, which starts this binary when given `--rival`.

mod requests;

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Result, bail};
use clap::Parser;
use cuda_async::device_future::DeviceFuture;
use cuda_async::device_operation::{ExecutionContext, value, with_context};
use cuda_core::{Context, DriverError, Function, Stream};
use workloads::bridge::{Bridge, PTX, STREAMS, Spin, Spinner};
use workloads::child::{Child, parse_scale};
use workloads::launches;
use workloads::requests::KERNELS;
use workloads::runtime::warm_up;
use workloads::way::Way;
use workloads::workload::{self, Job};

use self::requests::CudaAsyncClient;

/// Measures NVIDIA's cuda-async, printing a JSON line for each workload.
#[derive(Parser)]
struct Options {
    /// Workloads to run
    #[arg(required = true)]
    workloads: Vec<String>,

    /// Multiplies the length of each run
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    scale: f64,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let child = Child {
        way: Way::CudaAsync,
        simulated: false,
        workloads: workload::exactly(&options.workloads)?,
    };
    let scale = options.scale;
    child.serve(
        || CudaAsync::open().map(Arc::new),
        |rival, runtime, workload| {
            warm_up(runtime, rival)?;
            match workload.job {
                Job::Launches(job) => {
                    launches::measure(runtime, rival, job, workload.bystander, scale)
                }
                Job::Requests(job) => workloads::requests::measure(runtime, job, scale, |stream| {
                    CudaAsyncClient::new(rival, job, stream)
                }),
                _ => bail!("this way cannot run it"),
            }
        },
    )
}

struct CudaAsync {
    streams: Vec<Arc<Stream>>,
    spin: Function,
    other_spin: Function,
    adders: Vec<Function>,
}

impl CudaAsync {
    fn open() -> Result<Self> {
        let context = Context::new(0)?;
        let module = context.load_module_from_ptx_src(PTX)?;
        let streams = (0..STREAMS).map(|_| context.new_stream());
        Ok(Self {
            streams: streams.collect::<Result<_, _>>()?,
            spin: module.load_function("spin")?,
            other_spin: module.load_function("other_spin")?,
            adders: KERNELS
                .iter()
                .map(|name| module.load_function(name))
                .collect::<Result<_, _>>()?,
        })
    }

    /// Calls `enqueue` with one of the streams, and waits for what it enqueued.
    async fn run(
        &self,
        stream: usize,
        enqueue: impl FnOnce(&Stream) -> Result<(), DriverError> + Send,
    ) -> Result<()> {
        thread_local!(static BOUND: Cell<bool> = const { Cell::new(false) });
        let work = with_context(|context| {
            let stream = context.get_cuda_stream();
            let bound = if BOUND.replace(true) {
                Ok(())
            } else {
                stream.context().bind_to_thread()
            };
            value(bound.and_then(|()| enqueue(stream)))
        });
        // A bare `.await` would choose the stream itself, and make more driver calls.
        let context = ExecutionContext::new(Arc::clone(&self.streams[stream]));
        Ok(DeviceFuture::scheduled(work, context).await??)
    }

    /// A bare launch, as the hand-made ways do it.
    fn launch(&self, stream: &Stream, mut spin: Spin) -> Result<(), DriverError> {
        let function = match spin.kernel {
            Spinner::Main => &self.spin,
            Spinner::Other => &self.other_spin,
        };
        let mut arguments = [(&raw mut spin.nanos).cast()];
        // SAFETY: `self` keeps the module alive; both kernels take one `u64` and touch no memory.
        unsafe {
            let function = function.cu_function();
            let stream = stream.cu_stream();
            cuda_core::launch_kernel(function, (1, 1, 1), (1, 1, 1), 0, stream, &mut arguments)
        }
    }
}

impl Bridge for CudaAsync {
    async fn spin(&self, stream: usize, spin: Spin) -> Result<()> {
        self.run(stream, |stream| self.launch(stream, spin)).await
    }
}
