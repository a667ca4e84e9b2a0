"""Fine-tunes a language model on Shakespeare with LoRA (Hu et al., 2021). Each speaker is a client.

Only the adapters are trained, so only they travel. It needs `pip install transformers peft`, and a text in which
speeches are separated by blank lines and open with a line `Speaker:`, such as Karpathy's Tiny Shakespeare.
"""

import argparse
import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import hansa

HELD_OUT = 0.1  # the end of each speaker's part
SCORED_WINDOWS = 2  # of those, since a language model is slow on a CPU
LEAST_WINDOWS = 20


def speeches_by_speaker(text):
    speeches = defaultdict(list)
    for speech in text.split("\n\n"):
        speaker, colon, words = speech.strip().partition(":\n")
        if colon:
            speeches[speaker].append(words)
    return speeches


def clients_of(text, tokenizer, length):
    """Gives each speaker's windows of tokens to train on, and later ones to score, as two dicts by name."""
    training, held_out = {}, {}
    for speaker, speeches in speeches_by_speaker(text).items():
        tokens = torch.tensor(tokenizer("\n\n".join(speeches), verbose=False)["input_ids"])
        if (count := len(tokens) // length) >= LEAST_WINDOWS:
            windows, cut = tokens[: count * length].view(count, length), count - round(HELD_OUT * count)
            training[speaker], held_out[speaker] = as_batch(windows[:cut]), as_batch(windows[cut:][:SCORED_WINDOWS])
    return training, held_out


def as_batch(windows):
    return {"input_ids": windows, "labels": windows}  # the model shifts the labels itself


def adapted(name, rank):
    """peft freezes the pretrained weights. Every party loads those for itself."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank))


def lora_job(name, rank=8, rate=2e-3, steps=3):
    # With no loss function, the model gets the whole dict and returns its own loss.
    training = hansa.LocalTraining(None, partial(torch.optim.AdamW, lr=rate), batch_size=4, steps=steps)
    return hansa.Job(partial(adapted, name, rank), training)


def main(options):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    training, held_out = clients_of(options.text.read_text(encoding="utf-8"), tokenizer, options.length)
    if len(training) < options.cohort:
        raise SystemExit(f"{len(training)} speakers have {LEAST_WINDOWS} windows or more, and a round needs --cohort")
    job = lora_job(options.model, options.rank, options.rate, options.steps)
    sites, test = (
        hansa.Simulator(training, options.cohort, device=options.device),
        hansa.Simulator(held_out, device=options.device),
    )

    before = job.evaluate(job.run(sites, rounds=0), test)["loss"]
    run = job.run(sites, options.rounds, on_round=print)
    after = job.evaluate(run, test)["loss"]

    whole = sum(parameter.nbytes for parameter in run.model.parameters())
    print(f"{len(training)} speakers; each sends {run.history[-1].bytes_sent:,} bytes of a model of {whole:,}")
    print(f"held-out perplexity {math.exp(before):.1f} before, {math.exp(after):.1f} after")
    if options.out:
        run.model.save_pretrained(options.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--cohort", type=int, default=4, help="speakers a round")
    parser.add_argument("--steps", type=int, default=3, help="batches of four windows, for a speaker in a round")
    parser.add_argument("--length", type=int, default=64, help="tokens in a window")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--rate", type=float, default=2e-3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, help="a new folder for the adapters, in peft's format")
    options = parser.parse_args()
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists; name a new folder")
    if not options.text.is_file() or options.rounds < 1:
        parser.error("give a text file, and one round or more")
    main(options)
