//! Loads model.safetensors onto the device, as f16.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cuda_await::{DeviceBuffer, Kernel, Queue, Submission};
use futures::future::try_join_all;
use futures::try_join;
use half::f16;
use indicatif::{ProgressBar, ProgressStyle};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::config::Config;
use crate::kernels::by_row;

/// The limit of the format.
const LARGEST_HEADER: u64 = 100_000_000;

type Tensor = DeviceBuffer<f16>;

/// A layer norm's gain and shift, or a matrix, with a row for each output, and its bias.
pub struct Affine {
    pub weight: Tensor,
    pub bias: Tensor,
}

pub struct Layer {
    pub attention_norm: Affine,
    pub qkv: Affine,
    pub attention_out: Affine,
    pub mlp_norm: Affine,
    pub up: Affine,
    pub down: Affine,
}

pub struct Weights {
    /// The embeddings, which also make the logits.
    pub tokens: Tensor,
    pub positions: Tensor,
    pub layers: Vec<Layer>,
    pub final_norm: Affine,
}

impl Weights {
    /// All tensors are read at once, so that small ones keep the bus busy too.
    pub async fn load(
        path: &Path,
        config: &Config,
        queue: &Queue,
        convert: &Kernel,
    ) -> Result<Self> {
        let file = &Checkpoint::open(path, queue, convert)?;
        let width = config.width;
        let inner = config.inner();
        let layers = config.layers;
        ensure!(
            file.find(&format!("h.{layers}.ln_1.weight")).is_none(),
            "it has more layers than the {layers} that config.json says"
        );
        let layer = async |index| {
            let name = |part| format!("h.{index}.{part}");
            let (attention_norm, qkv, attention_out, mlp_norm, up, down) = try_join!(
                file.norm(name("ln_1"), width),
                file.linear(name("attn.c_attn"), width, 3 * width),
                file.linear(name("attn.c_proj"), width, width),
                file.norm(name("ln_2"), width),
                file.linear(name("mlp.c_fc"), width, inner),
                file.linear(name("mlp.c_proj"), inner, width),
            )?;
            Ok(Layer {
                attention_norm,
                qkv,
                attention_out,
                mlp_norm,
                up,
                down,
            })
        };
        let (tokens, positions, layers, final_norm) = try_join!(
            file.table(
                "wte.weight",
                config.vocabulary,
                config.padded_vocabulary(),
                width
            ),
            file.table("wpe.weight", config.context, config.context, width),
            try_join_all((0..layers).map(layer)),
            file.norm("ln_f".into(), width),
        )?;
        file.progress.finish_and_clear();
        Ok(Self {
            tokens,
            positions,
            layers,
            final_norm,
        })
    }
}

struct Checkpoint<'a> {
    file: Arc<File>,
    header: Metadata,
    data_start: usize,
    queue: &'a Queue,
    convert: &'a Kernel,
    progress: ProgressBar,
}

impl<'a> Checkpoint<'a> {
    fn open(path: &Path, queue: &'a Queue, convert: &'a Kernel) -> Result<Self> {
        let file = Arc::new(File::open(path)?);
        let (header, data_start) = read_header(&file).context("it is damaged or cut short")?;
        let style = ProgressStyle::with_template("Loading {wide_bar} {bytes}/{total_bytes}")?;
        let progress = ProgressBar::new(0).with_style(style);
        Ok(Self {
            file,
            header,
            data_start,
            queue,
            convert,
            progress,
        })
    }

    /// Names have a prefix if the model was saved with its head.
    fn find(&self, name: &str) -> Option<&TensorInfo> {
        let prefixed = || self.header.info(&format!("transformer.{name}"));
        self.header.info(name).or_else(prefixed)
    }

    async fn norm(&self, name: String, width: usize) -> Result<Affine> {
        let vector = async |part| self.vector(&format!("{name}.{part}"), width).await;
        let (weight, bias) = try_join!(vector("weight"), vector("bias"))?;
        Ok(Affine { weight, bias })
    }

    /// The file has a row for each input, so the matrix is transposed.
    async fn linear(&self, name: String, inputs: usize, outputs: usize) -> Result<Affine> {
        let weight = name.clone() + ".weight";
        let bias = name + ".bias";
        let shape = [inputs, outputs];
        let weight = self.tensor(&weight, &shape, [outputs, outputs, inputs], [1, outputs]);
        let (weight, bias) = try_join!(weight, self.vector(&bias, outputs))?;
        Ok(Affine { weight, bias })
    }

    async fn vector(&self, name: &str, len: usize) -> Result<Tensor> {
        self.tensor(name, &[len], [1, 1, len], [len, 1]).await
    }

    async fn table(&self, name: &str, rows: usize, padded: usize, len: usize) -> Result<Tensor> {
        self.tensor(name, &[rows, len], [rows, padded, len], [len, 1])
            .await
    }

    /// Makes `rows` of `len` elements, and zeros up to `padded` rows. `strides` are the distances
    /// in the file between those rows, and between their elements.
    async fn tensor(
        &self,
        name: &str,
        shape: &[usize],
        [rows, padded, len]: [usize; 3],
        strides: [usize; 2],
    ) -> Result<Tensor> {
        let info = self.find(name);
        let info = info.with_context(|| format!("it has no tensor {name}"))?;
        ensure!(
            info.shape == shape,
            "{name} is {:?}, and config.json says {shape:?}",
            info.shape
        );
        let kind: u32 = match info.dtype {
            Dtype::F32 => 0,
            Dtype::F16 => 1,
            Dtype::BF16 => 2,
            other => bail!("{name} is {other}, and only F32, F16 and BF16 are supported"),
        };
        let (start, end) = info.data_offsets;
        self.progress.inc_length((end - start) as u64);
        let mut bytes = self.queue.alloc_zeroed::<u8>(end - start).await?;
        let offset = (self.data_start + start) as u64;
        self.queue.read_file(&self.file, offset, &mut bytes).await?;

        let mut tensor = self.queue.alloc_zeroed(padded * len).await?;
        let args = (
            &bytes,
            kind,
            strides[0] as u32,
            strides[1] as u32,
            len as u32,
            &mut tensor,
        );
        // SAFETY: the file's tensor has `rows * len` elements of this kind, and the result as many.
        let convert = |s: &Submission| unsafe { s.launch(self.convert, by_row(rows), args) };
        self.queue.run(convert).await?;
        self.progress.inc(bytes.len() as u64);
        Ok(tensor)
    }
}

/// Returns the header, and where the data starts. `SafeTensors` would want the whole file.
fn read_header(mut file: &File) -> Result<(Metadata, usize)> {
    let mut len = [0; 8];
    let mut json = Vec::new();
    file.read_exact(&mut len)?;
    file.take(u64::from_le_bytes(len).min(LARGEST_HEADER))
        .read_to_end(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json)?;
    let start = len.len() + json.len();
    let expected = (start as u64).saturating_add(header.data_len() as u64);
    let found = file.metadata()?.len();
    ensure!(
        expected == found,
        "its header describes {expected} bytes, and it has {found}"
    );
    Ok((header, start))
}
