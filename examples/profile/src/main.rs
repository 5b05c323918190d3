//! Shows each submission's label to NVIDIA's profilers, as an NVTX range around its closure.
//!
//! `ncu --nvtx --nvtx-include "decode/" profile` then profiles only the kernel `decode_step`. The
//! layer in NVIDIA's crate cannot do this: it names a range after its span, which is `submission`.

use std::cell::RefCell;
use std::ffi::CString;

use cuda_await::{Gpu, LaunchConfig, Submission};
use nvtx::LocalRange;
use tracing::Subscriber;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

struct LabelRanges;

/// The profilers ignore a range whose name is a wide string.
#[derive(Default)]
struct Label(CString);

impl Visit for Label {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "label" {
            self.0 = CString::new(value).unwrap_or_default();
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

thread_local!(static RANGES: RefCell<Vec<Option<LocalRange>>> = RefCell::default());

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for LabelRanges {
    fn on_new_span(&self, fields: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut label = Label::default();
        fields.record(&mut label);
        context
            .span(id)
            .inspect(|span| span.extensions_mut().insert(label));
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let range = context.span(id).and_then(|span| {
            let name = span.extensions().get::<Label>()?.0.clone();
            Some(LocalRange::new(name))
        });
        RANGES.with_borrow_mut(|ranges| ranges.push(range));
    }

    fn on_exit(&self, _: &Id, _: Context<'_, S>) {
        RANGES.with_borrow_mut(Vec::pop);
    }
}

#[tokio::main]
async fn main() -> cuda_await::Result<()> {
    let submissions = filter_fn(|it| it.target() == "cuda_await" && it.name() == "submission");
    tracing_subscriber::registry()
        .with(LabelRanges.with_filter(submissions))
        .init();

    let gpu = Gpu::open(0).await?;
    let module = gpu.compile("__global__ void prefill_step() {} __global__ void decode_step() {}");
    let module = module.await?;
    let queue = gpu.queue().await?;
    // Steps that repeat go as chains, whose kernels are told apart all the same.
    for label in ["prefill", "decode"].repeat(10) {
        let kernel = module.kernel(&format!("{label}_step"))?;
        // SAFETY: the kernel takes nothing.
        let launch = |s: &Submission| unsafe { s.launch(&kernel, LaunchConfig::new(1, 1), ()) };
        queue.run(|s| launch(s).and(launch(s))).label(label).await?;
    }
    println!("{} launches went in chains.", queue.stats().chained);
    Ok(())
}
