//! A tiny GPT-2 with seeded weights. A token is a byte, or else `END`.

use std::collections::BTreeMap;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const WIDTH: usize = 24;
pub const HEADS: usize = 2;
pub const LAYERS: usize = 2;
/// Not a whole number of blocks.
pub const CONTEXT: usize = 72;
pub const END: u32 = 256;

#[derive(Clone)]
pub struct Tiny {
    /// It has no end token, so that answers have known lengths.
    pub config: Value,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub dtype: Dtype,
    pub prefix: &'static str,
}

impl Tiny {
    /// The matrices are large enough that each token depends on all those before it.
    pub fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tensors = BTreeMap::new();
        let mut add = |name: String, shape: &[usize], mean: f32, spread: f32| {
            // Rounded, so that every type of file holds the same numbers.
            let value = |_| bf16::from_f32(mean + spread * (2.0 * rng.f32() - 1.0)).to_f32();
            let values = (0..shape.iter().product::<usize>()).map(value).collect();
            tensors.insert(name, (shape.to_vec(), values));
        };
        add("wte.weight".into(), &[END as usize + 1, WIDTH], 0.0, 0.5);
        add("wpe.weight".into(), &[CONTEXT, WIDTH], 0.0, 0.5);
        let mut norms = vec!["ln_f".to_string()];
        for layer in 0..LAYERS {
            norms.extend([1, 2].map(|it| format!("h.{layer}.ln_{it}")));
            for (name, inputs, outputs) in [
                ("attn.c_attn", WIDTH, 3 * WIDTH),
                ("attn.c_proj", WIDTH, WIDTH),
                ("mlp.c_fc", WIDTH, 4 * WIDTH),
                ("mlp.c_proj", 4 * WIDTH, WIDTH),
            ] {
                let name = format!("h.{layer}.{name}");
                let spread = 3.0 / (inputs as f32).sqrt();
                add(format!("{name}.weight"), &[inputs, outputs], 0.0, spread);
                add(format!("{name}.bias"), &[outputs], 0.0, 0.3);
            }
        }
        for name in norms {
            add(format!("{name}.weight"), &[WIDTH], 1.0, 0.3);
            add(format!("{name}.bias"), &[WIDTH], 0.0, 0.2);
        }
        Self {
            config: json!({
                "model_type": "gpt2", "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS,
                "n_positions": CONTEXT, "vocab_size": END + 1, "layer_norm_epsilon": 1e-5,
            }),
            tensors,
            dtype: Dtype::F32,
            prefix: "transformer.",
        }
    }

    /// A model that follows any one token with `text`, and then ends the document.
    pub fn reciting(text: &str) -> Self {
        let mut model = Self::new();
        model.config["eos_token_id"] = json!(END);
        let embeddings = model.tensors["wte.weight"].1.clone();
        let positions = &mut model.tensors.get_mut("wpe.weight").unwrap().1;
        let script = tokens(text).into_iter().chain([END]);
        for (position, token) in positions.chunks_mut(WIDTH).zip(script) {
            let embedding = &embeddings[token as usize * WIDTH..];
            (0..WIDTH).for_each(|i| position[i] = 256.0 * embedding[i]);
        }
        model
    }

    pub fn save(&self) -> TempDir {
        let encode = |&value: &f32| match self.dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let bytes = |(_, values): &(_, Vec<f32>)| values.iter().flat_map(encode).collect();
        let bytes: Vec<Vec<u8>> = self.tensors.values().map(bytes).collect();
        let views = self.tensors.iter().zip(&bytes).map(|((name, it), bytes)| {
            let view = TensorView::new(self.dtype, it.0.clone(), bytes).unwrap();
            (format!("{}{name}", self.prefix), view)
        });
        let weights = safetensors::serialize(views, None).unwrap();
        let folder = TempDir::new().unwrap();
        for (name, bytes) in [
            ("config.json", self.config.to_string().into_bytes()),
            ("tokenizer.json", tokenizer().to_string().into_bytes()),
            ("model.safetensors", weights),
        ] {
            std::fs::write(folder.path().join(name), bytes).unwrap();
        }
        folder
    }
}

pub fn tokens(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

pub fn prompt(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..END)).collect()
}

/// GPT-2's, with no merges. It asks for truncation, which the engine must ignore.
fn tokenizer() -> Value {
    let mut stand_ins = '\u{100}'..;
    let entry = |byte: u8| {
        let letter = match byte {
            33..=126 | 161..=172 | 174.. => char::from(byte),
            _ => stand_ins.next().unwrap(),
        };
        (letter.to_string(), json!(byte))
    };
    let mut vocabulary: Map<_, _> = (0..=255).map(entry).collect();
    vocabulary.insert("<|endoftext|>".into(), json!(END));
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    json!({
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
}
