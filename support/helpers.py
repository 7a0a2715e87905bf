import itertools
import json
import subprocess
import sys

import numpy as np
import torch

import lown
from lown.demo import PROMPT
from lown.demo.scenes import make_scene
from lown.engine.planning import make_plan
from lown.engine.single_forward import SingleForwards, Snapshot
from lown.vision.pixels import stack_tiles


def scene(index):
    return make_scene("test", 123, index).draw()


def has_the_facts(text, index=0):
    """Whether a caption of `scene(index)` is right, in whichever words."""
    return make_scene("test", 123, index).fact_score(text) == 1


def bundled_scene():
    """The scene of `lown.demo.PICTURE`."""
    unseen = (make_scene("test", 0, index) for index in itertools.count())
    return next(each for each in unseen if len(each.figures) == 3)


def describes_the_picture(text):
    return bundled_scene().fact_score(text) == 1


def demo_request(index=0, **options):
    return lown.Request(PROMPT, [scene(index)], **options)


def answer(model, request):
    return model.generate(**vars(request))


def one_layer(model):
    """Drop all but a model's first layer. Interpreted kernels take their time for each layer."""
    del model.parts.transformer.blocks[1:]
    return model


def drain(engine):
    """Step until every request has ended. Returns each one's result or error, by its id."""
    outcomes = {}
    while len(engine):
        for event in engine.step():
            if event.result or event.error:
                outcomes[event.request_id] = event.result or event.error
    return outcomes


def encoded(parts, visual):
    return parts.vision.encode(visual, stack_tiles(visual.read_tiles())).embeddings


def forwards_of(parts, request):
    return SingleForwards(parts, make_plan(parts, request))


def sequence_of(parts, request):
    return forwards_of(parts, request).sequence


def predict_view(forwards, view):
    """The tokens and log-confidences of the candidates of the sequence's own state."""
    return forwards.predict(view, Snapshot.of(forwards.sequence.state))


def embedded_prompt(sequence):
    """The FULL view's prompt, as [tokens, hidden_size]."""
    prompt = sequence.prompt
    text = sequence._loaded.transformer.embed(torch.from_numpy(prompt.text_ids))
    order = np.concatenate([prompt.text_positions, prompt.visual_positions]).argsort()
    return torch.cat([text, prompt.visual_embeddings])[order]


def steps_of(result):
    return [(step.route, step.positions, step.tokens) for step in result.trace]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_requests(folder, count, **fields):
    rows = []
    for index in range(count):
        scene(index).save(folder / f"{index}.png")
        rows.append({"prompt": PROMPT, "image": f"{index}.png", **fields})
    return write_jsonl(folder / "requests.jsonl", rows)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def torchrun(*arguments):
    local = (
        "--nnodes=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    return python("-m", "torch.distributed.run", *local, "--nproc_per_node=2", "-m", *arguments)
