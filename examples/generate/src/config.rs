//! A model's config.json.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::kernels::THREADS;

#[derive(Clone, Copy, Deserialize)]
pub struct Config {
    #[serde(rename = "n_embd")]
    pub width: usize,
    #[serde(rename = "n_head")]
    pub heads: usize,
    #[serde(rename = "n_layer")]
    pub layers: usize,
    #[serde(rename = "n_positions")]
    pub context: usize,
    #[serde(rename = "vocab_size")]
    pub vocabulary: usize,
    #[serde(rename = "layer_norm_epsilon")]
    pub epsilon: f32,
    #[serde(rename = "eos_token_id")]
    pub end_token: Option<u32>,
    n_inner: Option<usize>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let json: Value = serde_json::from_slice(&std::fs::read(path)?)?;
        let kind = json.get("model_type").context("it has no model_type")?;
        ensure!(
            kind == "gpt2",
            "its model_type is {kind}, and only \"gpt2\" is supported"
        );
        for (name, supported) in [
            ("activation_function", json!("gelu_new")),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("add_cross_attention", json!(false)),
            ("tie_word_embeddings", json!(true)),
        ] {
            if let Some(other) = json.get(name).filter(|&it| *it != supported) {
                bail!("its {name} is {other}, and only {supported} is supported");
            }
        }
        let config: Self = serde_path_to_error::deserialize(json)?;
        // Scores for the whole context must fit in shared memory, and indices in 32 bits.
        for (name, value, most) in [
            ("n_embd", config.width, 1 << 16),
            ("n_head", config.heads, config.width),
            ("n_layer", config.layers, 1 << 10),
            ("n_positions", config.context, 1 << 13),
            ("vocab_size", config.vocabulary, 1 << 24),
            ("n_inner", config.inner(), 1 << 18),
        ] {
            ensure!(
                (1..=most).contains(&value),
                "its {name} is {value}, not from 1 to {most}"
            );
        }
        ensure!(
            config.width.is_multiple_of(2 * config.heads)
                && config.width / config.heads <= THREADS as usize,
            "n_embd / n_head must be an even whole number, of at most {THREADS}"
        );
        Ok(config)
    }

    /// The width inside a layer's feed-forward part.
    pub fn inner(&self) -> usize {
        self.n_inner.unwrap_or(self.width.saturating_mul(4))
    }

    /// cuBLAS's fast kernels need aligned rows, so the vocabulary is padded with zeros.
    pub fn padded_vocabulary(&self) -> usize {
        self.vocabulary.next_multiple_of(64)
    }
}
