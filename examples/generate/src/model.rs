//! One pass through the model. Prefill and decoding both use it: each row is one token, and attends
//! to its sequence through the cache.

use bytemuck::{Pod, Zeroable};
use cuda_await::{ByValue, DeviceBuffer, LaunchConfig, Result, Submission};
use half::f16;

use crate::cache::BLOCK_TOKENS;
use crate::config::Config;
use crate::kernels::{Blas, Kernels, THREADS, by_row};
use crate::weights::{Affine, Weights};

/// The most rows in a pass.
pub const MOST_ROWS: usize = 256;

/// As in kernels.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    pub width: u32,
    pub heads: u32,
    pub row_len: u32,
}

pub struct Model {
    pub config: Config,
    pub kernels: Kernels,
    pub weights: Weights,
    /// Keys and values: for each layer, all blocks.
    pub cache: DeviceBuffer<f16>,
}

/// What the passes of one queue share.
pub struct PassState {
    pub blas: Blas,
    /// The input, as kernels.cu describes it.
    pub rows: DeviceBuffer<u32>,
    /// The output: the next token for each row.
    pub chosen: DeviceBuffer<u32>,
}

impl Model {
    /// The numbers in a row: its token, its length, and a whole context's blocks.
    pub fn row_len(&self) -> usize {
        2 + self.config.context.div_ceil(BLOCK_TOKENS)
    }

    /// Enqueues a pass over `count` rows, and chooses a token for the first `outputs` of them.
    pub fn pass(
        &self,
        s: &Submission,
        state: &mut PassState,
        count: usize,
        outputs: usize,
    ) -> Result<()> {
        let Self {
            config,
            kernels,
            weights,
            ..
        } = self;
        let PassState { blas, rows, chosen } = state;
        let width = config.width;
        let inner = config.inner();
        let padded = config.padded_vocabulary();
        let shape = ByValue(Shape {
            width: width as u32,
            heads: config.heads as u32,
            row_len: self.row_len() as u32,
        });
        let grid = by_row(count);
        let rows = rows.slice(..count * self.row_len())?;
        let by_head = LaunchConfig::new((count as u32, config.heads as u32), THREADS);
        let by_head = by_head.with_shared_memory(4 * config.context as u32);

        let x = &mut s.alloc_zeroed::<f32>(count * width)?;
        let input = &mut s.alloc_zeroed::<f16>(count * width.max(inner))?;
        let product =
            &mut s.alloc_zeroed::<f32>((count * inner.max(3 * width)).max(outputs * padded))?;

        #[cfg(feature = "untracked")]
        let s = &crate::untracked::Untracked(s);

        // SAFETY: the weights were checked against the config, and the buffers above are sized by
        // it. The scheduler's rows have tokens of the vocabulary, and lengths that their blocks
        // cover. A block belongs to one sequence, whose passes are ordered, as are its owners'.
        unsafe {
            let mut cache = self.cache.unordered();
            let per_layer = cache.len() / config.layers;
            let add_norm = |product: &_,
                            bias: Option<&DeviceBuffer<f16>>,
                            x: &mut _,
                            norm: &Affine,
                            out: &mut _| {
                let args = (
                    shape,
                    config.epsilon,
                    product,
                    bias,
                    x,
                    &norm.weight,
                    &norm.bias,
                    out,
                );
                s.launch(&kernels.add_norm, grid, args)
            };

            s.launch(
                &kernels.embed,
                grid,
                (
                    shape,
                    rows,
                    &*chosen,
                    &weights.tokens,
                    &weights.positions,
                    &mut *x,
                ),
            )?;
            let mut bias = None;
            for (index, layer) in weights.layers.iter().enumerate() {
                let mut cache = cache.slice_mut(index * per_layer..(index + 1) * per_layer)?;
                add_norm(&*product, bias, &mut *x, &layer.attention_norm, &mut *input)?;
                blas.multiply(s, [count, width], input, &layer.qkv.weight, product)?;
                s.launch(
                    &kernels.store,
                    grid,
                    (shape, rows, &*product, &layer.qkv.bias, &mut cache),
                )?;
                s.launch(
                    &kernels.attend,
                    by_head,
                    (shape, rows, &*product, &layer.qkv.bias, &cache, &mut *input),
                )?;
                blas.multiply(
                    s,
                    [count, width],
                    input,
                    &layer.attention_out.weight,
                    product,
                )?;

                add_norm(
                    product,
                    Some(&layer.attention_out.bias),
                    x,
                    &layer.mlp_norm,
                    input,
                )?;
                blas.multiply(s, [count, width], input, &layer.up.weight, product)?;
                s.launch(
                    &kernels.gelu,
                    grid,
                    (inner as u32, &*product, &layer.up.bias, &mut *input),
                )?;
                blas.multiply(s, [count, inner], input, &layer.down.weight, product)?;
                bias = Some(&layer.down.bias);
            }
            add_norm(product, bias, x, &weights.final_norm, input)?;
            blas.multiply(s, [outputs, width], input, &weights.tokens, product)?;
            let args = (
                config.vocabulary as u32,
                padded as u32,
                &*product,
                chosen.slice_mut(..outputs)?,
            );
            s.launch(&kernels.choose, by_row(outputs), args)
        }
    }
}
