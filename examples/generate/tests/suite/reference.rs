//! GPT-2 in plain f32, with no cache and none of the engine's code.

use std::collections::BTreeSet;

use crate::tiny::{HEADS, LAYERS, Tiny, WIDTH, prompt};

/// How far below the best logit f16's rounding may put a choice.
const NEAR_TIE: f32 = 0.03;

type Rows = Vec<Vec<f32>>;

impl Tiny {
    /// Asserts that each token of `answer` is the best after those before it, or nearly.
    #[track_caller]
    pub fn check(&self, prompt: &[u32], answer: &[u32]) {
        let states = self.states(&[prompt, answer].concat());
        for (index, (state, &token)) in states[prompt.len() - 1..].iter().zip(answer).enumerate() {
            let logits = self.logits(state);
            let gap = logits[best(&logits)] - logits[token as usize];
            assert!(gap < NEAR_TIE, "token {index} of {answer:?} is {gap} short");
        }
    }

    fn greedy(&self, mut tokens: Vec<u32>, count: usize) -> Vec<u32> {
        for _ in 0..count {
            let state = self.states(&tokens).pop().unwrap();
            tokens.push(best(&self.logits(&state)) as u32);
        }
        tokens.split_off(tokens.len() - count)
    }

    fn get(&self, name: &str, part: &str) -> &[f32] {
        &self.tensors[&format!("{name}.{part}")].1
    }

    fn logits(&self, state: &[f32]) -> Vec<f32> {
        let embeddings = self.get("wte", "weight").chunks(WIDTH);
        embeddings.map(|it| dot(it, state)).collect()
    }

    fn states(&self, tokens: &[u32]) -> Rows {
        let row = |name, index: usize| self.get(name, "weight")[index * WIDTH..][..WIDTH].to_vec();
        let mut x: Rows = tokens.iter().map(|&it| row("wte", it as usize)).collect();
        add(&mut x, (0..tokens.len()).map(|it| row("wpe", it)).collect());
        for layer in 0..LAYERS {
            let name = |part| format!("h.{layer}.{part}");
            let qkv = self.linear(&name("attn.c_attn"), &self.norm(&name("ln_1"), &x));
            let mixed = (1..=x.len()).map(|len| attend(&qkv[..len])).collect();
            add(&mut x, self.linear(&name("attn.c_proj"), &mixed));
            let mut inner = self.linear(&name("mlp.c_fc"), &self.norm(&name("ln_2"), &x));
            for it in inner.iter_mut().flatten() {
                let scale = std::f32::consts::FRAC_2_PI.sqrt();
                *it *= 0.5 + 0.5 * (scale * (*it + 0.044715 * it.powi(3))).tanh();
            }
            add(&mut x, self.linear(&name("mlp.c_proj"), &inner));
        }
        self.norm("ln_f", &x)
    }

    fn linear(&self, name: &str, rows: &Rows) -> Rows {
        let weight = self.get(name, "weight");
        let bias = self.get(name, "bias");
        let apply = |row: &Vec<f32>| {
            let mut out = bias.to_vec();
            for (input, weights) in row.iter().zip(weight.chunks(bias.len())) {
                (0..bias.len()).for_each(|i| out[i] += input * weights[i]);
            }
            out
        };
        rows.iter().map(apply).collect()
    }

    fn norm(&self, name: &str, rows: &Rows) -> Rows {
        let gain = self.get(name, "weight");
        let shift = self.get(name, "bias");
        let apply = |row: &Vec<f32>| {
            let mean = row.iter().sum::<f32>() / WIDTH as f32;
            let deviation = (dot(row, row) / WIDTH as f32 - mean * mean + 1e-5).sqrt();
            let normed = |i: usize| (row[i] - mean) / deviation * gain[i] + shift[i];
            (0..WIDTH).map(normed).collect()
        };
        rows.iter().map(apply).collect()
    }
}

/// The attention of the last row.
fn attend(qkv: &[Vec<f32>]) -> Vec<f32> {
    let size = WIDTH / HEADS;
    let mut out = Vec::new();
    for head in (0..WIDTH).step_by(size) {
        let query = &qkv[qkv.len() - 1][head..][..size];
        let weight =
            |row: &Vec<f32>| (dot(query, &row[WIDTH + head..]) / (size as f32).sqrt()).exp();
        let weights: Vec<_> = qkv.iter().map(weight).collect();
        for i in head..head + size {
            let values: Vec<_> = qkv.iter().map(|row| row[2 * WIDTH + i]).collect();
            out.push(dot(&weights, &values) / weights.iter().sum::<f32>());
        }
    }
    out
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(to: &mut Rows, rows: Rows) {
    let pairs = to.iter_mut().flatten().zip(rows.iter().flatten());
    pairs.for_each(|(to, it)| *to += it);
}

fn best(logits: &[f32]) -> usize {
    let order = |&a: &usize, &b: &usize| logits[a].total_cmp(&logits[b]);
    (0..logits.len()).max_by(order).unwrap()
}

/// Otherwise an engine that mixed up its cache could pass the other tests.
#[test]
fn the_tiny_models_answer_varies_and_depends_on_the_whole_prompt() {
    let model = Tiny::new();
    let prompt = prompt(0, 18);
    let answer = model.greedy(prompt.clone(), 12);
    assert!(BTreeSet::from_iter(&answer).len() > 6, "{answer:?}");
    for position in [0, 8, 16] {
        let mut changed = prompt.clone();
        changed[position] ^= 1;
        assert_ne!(model.greedy(changed, 12), answer, "at {position}");
    }
}
