"""Shows when `smollm_cuda`'s warm-up learns to write a file that agrees with its own first two lines.

`python -m tests.learner.warmup_length [KEY=VALUE...]` takes the real learner through the preset's pre-training and
warm-up, and needs its corpus. No kernel is compiled or run, so the verdicts in the prompts are invented.
"""

import math
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

import torch

from actors.learner import LearnerActor
from cluster.data.curriculum import read_curriculum
from cluster.quiet import silence_telemetry
from configs.loader import load_config
from hgemm.card import H100
from learner.samples import Sample
from reward.records import Resources, Verdict
from rollout.episodes import Exemplar
from rollout.starters import draw_composed
from rollout.warmup import composed_examples

PROBE_EVERY, PROBE_BATCHES, PROBE_SEED = 40, 3, 10**6


def invented_starters(tasks, count, rng):
    def verdict():
        device_us, speedup, roofline_share = rng.uniform(2, 20), rng.uniform(0.1, 1), rng.uniform(0, 0.3)
        resources = Resources(rng.randint(24, 128), 0, rng.choice([0, 2432, 5120]))
        return Verdict("ok", "", device_us, device_us * speedup, roofline_share=roofline_share, resources=resources)

    return {task: [Exemplar(each, verdict()) for each in draw_composed(task, H100, count)] for task in tasks}


def parts_of(answer_ids, tokenizer):
    """For each token, the part of the answer that holds it. Whatever comes after the choices follows from them."""
    text, parts = "", []
    for token in answer_ids:
        line, chosen = text.rpartition("\n")[2], re.search(r"constexpr int .*\n", text)
        parts.append("choices" if not chosen else "launch" if line.startswith("//") else "body")
        text += tokenizer.decode([token])
    return parts


def probe(learner, samples, parts):
    """The nats that each part of an answer costs, and the chance of writing all that follows the choices `exact`ly."""
    totals = Counter()
    with torch.no_grad():
        for share, batch in learner._micro_batches(samples):
            logprobs = iter(learner._engine.forward(batch)[0].tolist())
            for index in share:
                nats = Counter()
                for part in parts[index]:
                    nats[part] -= next(logprobs)
                totals.update(nats, exact=math.exp(-nats["launch"] - nats["body"]))
    return {name: round(total / len(samples), 4) for name, total in sorted(totals.items())}


def warm_up(config, folder):
    actor, curriculum, rng = LearnerActor(), read_curriculum(config), random.Random(0)
    actor.prepare()
    actor.start(0, None, config, actor.create_policy(config, folder / "base"), folder / "reference")
    actor.begin_pretraining({task.key for task in curriculum.held_out})
    for step in range(config.pretrain.steps):
        actor.pretraining_step(step)

    train, steps = config.train, config.warmup.steps
    actor.begin_warmup(H100, curriculum.training, None, invented_starters(curriculum.training, train.starters, rng))
    prompter, held_out = actor._prompter, invented_starters(curriculum.held_out, train.starters, rng)
    examples = composed_examples(prompter, held_out, PROBE_BATCHES * config.warmup.batch, PROBE_SEED, train.exemplars)
    samples = [Sample.from_answer(each.prompt_ids, each.answer_ids) for each in examples]
    parts = [parts_of(each.answer_ids, prompter.tokenizer) for each in examples]
    losses = []
    for step in range(steps):
        rate = config.learner.supervised_learning_rate * (1 - config.warmup.anneal * step / steps)
        losses.append(actor.warmup_step(train.seed * steps + step, rate).metrics["loss"])
        if (step + 1) % PROBE_EVERY == 0 or step + 1 == steps:
            loss = fmean(losses[-PROBE_EVERY:])
            print(step + 1, f"loss {loss:.4f}", probe(actor._learner, samples, parts), flush=True)
    actor.close()


if __name__ == "__main__":
    silence_telemetry()
    with tempfile.TemporaryDirectory() as scratch:
        warm_up(load_config("smollm_cuda", sys.argv[1:]), Path(scratch))
