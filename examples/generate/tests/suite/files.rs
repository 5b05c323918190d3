//! The folders that load, and what is said of those that do not.

use std::fs;

use cuda_await::Gpu;
use generate::{Engine, Settings, twins};
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::rig::{Rig, SETTINGS};
use crate::tiny::Tiny;

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";

async fn failure(folder: &TempDir, settings: Settings) -> String {
    let simulator = twins::simulator();
    let gpu = Gpu::simulated(&simulator).await.unwrap();
    let started = Engine::start(&gpu, folder.path(), settings).await;
    format!("{:#}", started.err().expect("it started"))
}

async fn assert_refused(folder: TempDir, file: &str, cause: &str) {
    let message = failure(&folder, SETTINGS).await;
    let start = format!("cannot use {:?}: ", folder.path().join(file));
    assert!(message.starts_with(&start), "{message}");
    assert!(message.contains(cause), "{message} lacks {cause}");
}

fn damaged(file: &str, damage: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let folder = Tiny::new().save();
    let mut bytes = fs::read(folder.path().join(file)).unwrap();
    damage(&mut bytes);
    fs::write(folder.path().join(file), bytes).unwrap();
    folder
}

fn changed(change: impl FnOnce(&mut Tiny)) -> TempDir {
    let mut model = Tiny::new();
    change(&mut model);
    model.save()
}

#[tokio::test]
async fn each_type_loads_with_and_without_the_prefix() {
    for dtype in [Dtype::F32, Dtype::F16, Dtype::BF16] {
        for prefix in ["", "transformer."] {
            let mut model = Tiny::new();
            (model.dtype, model.prefix) = (dtype, prefix);
            // Published files hold a mask too.
            let mask = (vec![1, 1, 2, 2], vec![1.0; 4]);
            model.tensors.insert("h.0.attn.bias".into(), mask);
            let rig = Rig::new(model, SETTINGS).await;
            rig.finish(rig.ask(0, 5, 8)).await;
        }
    }
}

#[tokio::test]
async fn a_missing_or_damaged_file_is_named() {
    for (file, cut, garbage) in [
        (CONFIG, "EOF while parsing", "expected value"),
        ("tokenizer.json", "EOF while parsing", "expected value"),
        (WEIGHTS, "cut short", "damaged"),
    ] {
        let folder = Tiny::new().save();
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_refused(folder, file, "(os error 2)").await;
        for len in [0, 5, 50] {
            assert_refused(damaged(file, |it| it.truncate(len)), file, cut).await;
        }
        assert_refused(damaged(file, |it| _ = it.pop()), file, cut).await;
        assert_refused(damaged(file, |it| it.fill(0xff)), file, garbage).await;
    }
}

#[tokio::test]
async fn a_wrong_tensor_is_named() {
    let name = "h.1.mlp.c_fc.weight";
    let folder = changed(|it| _ = it.tensors.remove(name));
    assert_refused(folder, WEIGHTS, &format!("no tensor {name}")).await;

    let folder = changed(|it| it.tensors.get_mut(name).unwrap().0.reverse());
    let cause = format!("{name} is [96, 24], and config.json says [24, 96]");
    assert_refused(folder, WEIGHTS, &cause).await;

    assert_refused(changed(|it| it.dtype = Dtype::I32), WEIGHTS, "is I32").await;
}

/// The kernel that converts a tensor would read past its bytes.
#[tokio::test]
async fn a_tensor_with_too_few_bytes_is_refused() {
    let folder = changed(|it| it.dtype = Dtype::F16);
    let mut bytes = fs::read(folder.path().join(WEIGHTS)).unwrap();
    let at = bytes.windows(3).position(|it| it == b"F16").unwrap();
    bytes[at..][..3].copy_from_slice(b"F32");
    fs::write(folder.path().join(WEIGHTS), bytes).unwrap();
    assert_refused(folder, WEIGHTS, "damaged").await;
}

#[tokio::test]
async fn another_architecture_or_a_wrong_setting_is_named() {
    for (name, value, file, cause) in [
        ("model_type", json!("llama"), CONFIG, "is \"llama\""),
        ("activation_function", json!("relu"), CONFIG, "is \"relu\""),
        ("tie_word_embeddings", json!(false), CONFIG, "tie_word"),
        ("n_head", json!(0), CONFIG, "n_head is 0"),
        ("n_head", json!(5), CONFIG, "n_embd / n_head"),
        ("eos_token_id", json!([1, 2]), CONFIG, "eos_token_id"),
        ("n_layer", json!(1), WEIGHTS, "more layers than the 1"),
        ("n_layer", json!(3), WEIGHTS, "no tensor h.2."),
    ] {
        assert_refused(changed(|it| it.config[name] = value), file, cause).await;
    }
}

#[tokio::test]
async fn a_cache_past_the_devices_memory_names_its_option() {
    let mut settings = SETTINGS;
    settings.cache_tokens = 1 << 28;
    let message = failure(&Tiny::new().save(), settings).await;
    assert!(message.contains("lower --cache-tokens"), "{message}");
}
