//! What each kernel of kernels.cu, and the matrix product, does on the simulator.

use bytemuck::pod_read_unaligned;
use cuda_await::Result;
use cuda_await::sim::{Launch, Simulator};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::cache::BLOCK_TOKENS;
use crate::lane::PREVIOUS;
use crate::model::Shape;

pub fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator
        .kernel("convert", convert)
        .kernel("gemm", gemm)
        .kernel("embed", embed);
    simulator
        .kernel("add_norm", add_norm)
        .kernel("store", store)
        .kernel("attend", attend);
    simulator.kernel("gelu", gelu).kernel("choose", choose);
    simulator
}

fn number(launch: &Launch, index: usize) -> Result<usize> {
    Ok(launch.value::<u32>(index)? as usize)
}

fn floats(launch: &Launch, index: usize) -> Result<Vec<f32>> {
    Ok(launch.slice::<f16>(index)?.to_f32_vec())
}

fn blocks(launch: &Launch) -> usize {
    launch.config().grid.x as usize
}

/// The width, and the rows that are not padding with their indices.
fn rows<'a>(launch: &'a Launch) -> Result<(usize, impl Iterator<Item = (usize, &'a [u32])>)> {
    let shape: Shape = launch.value(0)?;
    let rows = launch
        .slice::<u32>(1)?
        .chunks(shape.row_len as usize)
        .enumerate();
    Ok((shape.width as usize, rows.filter(|(_, row)| row[1] > 0)))
}

fn key_at(row: &[u32], position: usize, width: usize) -> usize {
    let block = row[2 + position / BLOCK_TOKENS] as usize;
    (block * BLOCK_TOKENS + position % BLOCK_TOKENS) * 2 * width
}

/// Eight sums side by side, so that it is vectorized.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|i| sums[i] += a[i] * b[i]);
    }
    a_rest
        .iter()
        .zip(b_rest)
        .map(|(a, b)| a * b)
        .chain(sums)
        .sum()
}

fn convert(launch: &Launch) -> Result<()> {
    let from = launch.slice::<u8>(0)?;
    let kind = number(launch, 1)?;
    let len = number(launch, 4)?;
    let row_stride = number(launch, 2)?;
    let stride = number(launch, 3)?;
    for (index, to) in launch.slice_mut(5)?[..blocks(launch) * len]
        .iter_mut()
        .enumerate()
    {
        let at = index / len * row_stride + index % len * stride;
        *to = match kind {
            0 => f16::from_f32(pod_read_unaligned(&from[4 * at..][..4])),
            1 => pod_read_unaligned(&from[2 * at..][..2]),
            _ => f16::from_f32(pod_read_unaligned::<bf16>(&from[2 * at..][..2]).into()),
        };
    }
    Ok(())
}

fn gemm(launch: &Launch) -> Result<()> {
    let input = floats(launch, 0)?;
    let weights = launch.slice::<f16>(1)?;
    let output = launch.slice_mut(2)?;
    let len = launch.value::<i32>(4)? as usize;
    let outputs = weights.len() / len;
    let mut wide = vec![0.0; len];
    for (column, weights) in weights.chunks(len).enumerate() {
        weights.convert_to_f32_slice(&mut wide);
        for (row, input) in input.chunks(len).enumerate() {
            output[row * outputs + column] = dot(input, &wide);
        }
    }
    Ok(())
}

fn embed(launch: &Launch) -> Result<()> {
    let (width, rows) = rows(launch)?;
    let chosen = launch.slice::<u32>(2)?;
    let x = launch.slice_mut::<f32>(5)?;
    let tokens = launch.slice::<f16>(3)?;
    let positions = launch.slice::<f16>(4)?;
    for (index, row) in rows {
        let token = row[0]
            .checked_sub(PREVIOUS)
            .map_or(row[0], |earlier| chosen[earlier as usize]);
        let token = token as usize * width;
        let position = (row[1] as usize - 1) * width;
        for i in 0..width {
            x[index * width + i] = tokens[token + i].to_f32() + positions[position + i].to_f32();
        }
    }
    Ok(())
}

fn add_norm(launch: &Launch) -> Result<()> {
    let width = launch.value::<Shape>(0)?.width as usize;
    let epsilon = launch.value::<f32>(1)?;
    let product = launch.slice::<f32>(2)?;
    let bias = floats(launch, 3)?;
    let out = launch.slice_mut(7)?;
    let gain = floats(launch, 5)?;
    let shift = floats(launch, 6)?;
    for (row, x) in launch.slice_mut::<f32>(4)?.chunks_mut(width).enumerate() {
        bias.iter()
            .enumerate()
            .for_each(|(i, bias)| x[i] += product[row * width + i] + bias);
        let mean = x.iter().sum::<f32>() / width as f32;
        let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / width as f32;
        for i in 0..width {
            let normed = (x[i] - mean) / (variance + epsilon).sqrt();
            out[row * width + i] = f16::from_f32(normed * gain[i] + shift[i]);
        }
    }
    Ok(())
}

fn store(launch: &Launch) -> Result<()> {
    let (width, rows) = rows(launch)?;
    let qkv = launch.slice::<f32>(2)?;
    let bias = floats(launch, 3)?;
    let cache = launch.slice_mut(4)?;
    for (index, row) in rows {
        let from = (3 * index + 1) * width;
        let to = key_at(row, row[1] as usize - 1, width);
        (0..2 * width).for_each(|i| cache[to + i] = f16::from_f32(qkv[from + i] + bias[width + i]));
    }
    Ok(())
}

fn attend(launch: &Launch) -> Result<()> {
    let (width, rows) = rows(launch)?;
    let qkv = launch.slice::<f32>(2)?;
    let bias = floats(launch, 3)?;
    let cache = launch.slice::<f16>(4)?;
    let out = launch.slice_mut(5)?;
    let size = width / launch.value::<Shape>(0)?.heads as usize;
    for (index, row) in rows {
        for head in (0..width).step_by(size) {
            let query: Vec<_> = (head..head + size)
                .map(|i| qkv[3 * index * width + i] + bias[i])
                .collect();
            let keys = (0..row[1] as usize).map(|position| key_at(row, position, width) + head);
            let score = |key: usize| {
                dot(&query, &cache[key..key + size].to_f32_vec()) / (size as f32).sqrt()
            };
            let scores: Vec<_> = keys.clone().map(score).collect();
            let best = scores.iter().copied().fold(f32::MIN, f32::max);
            let weights: Vec<_> = scores.iter().map(|score| (score - best).exp()).collect();
            let total: f32 = weights.iter().sum();
            for i in 0..size {
                let terms = keys
                    .clone()
                    .zip(&weights)
                    .map(|(key, it)| cache[key + width + i].to_f32() * it);
                out[index * width + head + i] = f16::from_f32(terms.sum::<f32>() / total);
            }
        }
    }
    Ok(())
}

fn gelu(launch: &Launch) -> Result<()> {
    let len = number(launch, 0)?;
    let product = launch.slice::<f32>(1)?;
    let bias = floats(launch, 2)?;
    for (i, out) in launch.slice_mut(3)?[..blocks(launch) * len]
        .iter_mut()
        .enumerate()
    {
        let x = product[i] + bias[i % len];
        *out = f16::from_f32(0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x * x * x)).tanh()));
    }
    Ok(())
}

fn choose(launch: &Launch) -> Result<()> {
    let len = number(launch, 0)?;
    let logits = launch.slice::<f32>(2)?.chunks(number(launch, 1)?);
    for (chosen, logits) in launch.slice_mut::<u32>(3)?.iter_mut().zip(logits) {
        *chosen =
            (0..len).fold(0, |best, i| if logits[i] > logits[best] { i } else { best }) as u32;
    }
    Ok(())
}
