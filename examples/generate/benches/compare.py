#!/usr/bin/env python3
"""Holds the engine against transformers. Exits 1 if they disagree."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

# As in engine.rs.
PROMPT, NEW_TOKENS = 32, 128
TEXTS = ["The capital of France is", "In a shocking finding, scientists discovered", "def fibonacci(n):"]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def compare_texts(generate: Path, folder: Path) -> bool:
    """Completes three prompts with a published model, on whichever device the engine finds."""
    model, tokenizer = GPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    all_same = True
    for text in TEXTS:
        tokens = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=20, do_sample=False)
        theirs = tokenizer.decode(tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        ours = output_of(generate, "--model", folder, "--max-tokens", "20", text).removesuffix("\n")
        print(f"same: {ours!r}" if ours == theirs else f"DIFFERENT: {ours!r}, and theirs is {theirs!r}")
        all_same &= ours == theirs
    return all_same


def save_random_model(folder: str) -> None:
    """With the usual small weights and no biases, a random model only repeats its last token."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(initializer_range=0.06, bos_token_id=None, eos_token_id=None))
    for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        vector += 0.05 * torch.randn_like(vector)
    model.save_pretrained(folder)
    words = {str(token): token for token in range(model.config.vocab_size)}
    Tokenizer(models.WordLevel(words, unk_token="0")).save(f"{folder}/tokenizer.json")


def check_tokens(exact: GPT2LMHeadModel, half: GPT2LMHeadModel, requests: list[dict[str, list[int]]]) -> bool:
    """A token is close if it trails the first choice by at most twice f16's error in that row."""
    first = close = wrong = 0
    for request in (request for request in requests if request["tokens"]):
        ours = torch.tensor(request["tokens"], device="cuda")
        inputs = torch.tensor([request["prompt"] + request["tokens"][:-1]], device="cuda")
        logits, rounded = (model(inputs).logits[0, -len(ours) :].float() for model in (exact, half))
        behind = logits.amax(1) - logits.gather(1, ours[:, None])[:, 0]
        tolerated = 2 * (logits - rounded).abs().amax(1)
        first += int((behind == 0).sum())
        close += int(((behind > 0) & (behind <= tolerated)).sum())
        wrong += int((behind > tolerated).sum())
    distinct = len({token for request in requests for token in request["tokens"]})
    print(f"tokens: {first} first choices, {close} within f16's error, {wrong} wrong; {distinct} distinct")
    return wrong == 0


def their_rate(model: GPT2LMHeadModel, batch: int) -> float:
    prompts = torch.randint(50_000, (batch, PROMPT), device="cuda")
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0).cpu()
        seconds.append(time.perf_counter() - start)
    return batch * NEW_TOKENS / statistics.median(seconds[1:])


def compare_on_gpu(engine: Path, untracked: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder)
        ours: dict[str, Any] = json.loads(output_of(engine, "--model", folder))
        bare: dict[str, Any] = json.loads(output_of(untracked, "--model", folder))
        exact = GPT2LMHeadModel.from_pretrained(folder).cuda()
        half = GPT2LMHeadModel.from_pretrained(folder).cuda().half()
    for batch in (1, 32):
        print(f"batch of {batch}: {ours[f'batch_{batch}']:.0f} tokens/s, transformers {their_rate(half, batch):.0f}")
    print(f"beside prefills: {ours['beside_prefills']:.0f} tokens/s, untracked {bare['beside_prefills']:.0f}")
    print(f"longest poll: {ours['longest_poll_us']} us, and {ours['longest_first_poll_us']} us before it was warm")
    return check_tokens(exact, half, ours["mixed"])


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    text = commands.add_parser("text", help="compare the text of a published model")
    text.add_argument("generate", type=Path, help="the program")
    text.add_argument("model", type=Path, help="the model's folder")
    gpu = commands.add_parser("gpu", help="compare tokens and speed, with a random model of full size")
    gpu.add_argument("engine", type=Path, help="the program of benches/engine.rs")
    gpu.add_argument("untracked", type=Path, help="the same, built with the feature `untracked`")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.command == "text":
        return compare_texts(options.generate.resolve(), options.model)
    return compare_on_gpu(options.engine.resolve(), options.untracked.resolve())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
