"""What may change between a run and the next, for all three kinds of record."""

import errno
import shutil

import pytest
import torch
from safetensors.torch import save_file

from lown.demo import PROMPT
from lown.files import journal
from lown.files.records import read_records
from support.editing import edit_json, rewrite
from support.first_demo import FIRST_DEMO
from support.helpers import scene, write_jsonl
from support.stand_ins import ask_plugin


class Setup:
    """Two rows, a model and its options. A change edits these, or their files."""

    def __init__(self, folder, request):
        self.fixture = request.getfixturevalue
        self.folder = folder
        self.data = folder / "data"
        self.data.mkdir()
        for index in range(3):
            scene(index).save(self.data / f"{index}.png")
        self.rows = [{"id": index, "prompt": PROMPT, "image": f"{index}.png"} for index in (0, 1)]
        self.model = shutil.copytree(FIRST_DEMO, folder / "model")
        self.options = {"device": "cpu", "steps": 1, "gen_length": 4}
        self.limit = None
        self.output = folder / "records.jsonl"
        self.num_new = 0  # how many records the next run should add

    def run(self, kind):
        """Return the refusal, or None."""
        if kind == "lmms-eval":
            return self._run_plugin()
        data = write_jsonl(self.data / "rows.jsonl", self.rows)
        options = {"model": self.model, "output": self.output, "limit": self.limit, **self.options}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
        command = ["generate", "--input"] if kind == "answer" else ["evaluate", "--data"]
        status, _, err = self.fixture("cli")(*command, data, "--policy=baseline", *flags)
        assert status in (0, 2), err
        return err if status else None

    def _run_plugin(self):
        plugin = pytest.importorskip("lown.evaluation.harness.plugin", reason="needs lmms-eval")
        rows = self.rows[: self.limit]
        questions = {row["id"]: (row["prompt"], [str(self.data / row["image"])]) for row in rows}
        try:
            ask_plugin(
                plugin.LownModel(self.model, records=self.output, **self.options), questions, {}
            )
        except (ValueError, OSError) as error:
            return str(error)
        return None

    def use_adapter(self):
        adapter = self.folder / "adapter"
        adapter.mkdir()
        config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2}
        edit_json(
            adapter / "adapter_config.json", **config, base_model_name_or_path=str(self.model)
        )
        factors = {"A": torch.ones(1, 64), "B": torch.ones(128, 1)}
        name = "base_model.model.model.layers.1.mlp.up_proj.lora_{}.weight"
        tensors = {name.format(letter): factor for letter, factor in factors.items()}
        save_file(tensors, adapter / "adapter_model.safetensors")
        self.model = adapter


# Each change is a generator. What comes before its `yield` precedes the first run, and what it
# yields is a part of the refusal.


def cut_line(setup):
    yield
    setup.output.write_bytes(setup.output.read_bytes()[:-100] + bytes(50))
    setup.num_new = 1


def full_disk(setup):
    yield
    first, second = setup.output.read_bytes().splitlines(keepends=True)
    setup.output.write_bytes(first + bytes(50) + b"\n" + second[:-100])
    setup.num_new = 1

    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    setup.fixture("monkeypatch").setattr("lown.files.journal.write_atomically", no_room)


def speed(setup):
    yield
    setup.options |= {"batch_size": 3, "backend": "reference", "device": "cpu:0"}


def moved(setup):
    yield
    setup.data = setup.data.rename(setup.folder / "other data")
    setup.model = setup.model.rename(setup.folder / "other model")


def added(setup):
    yield
    setup.rows.insert(0, {"id": 2, "prompt": PROMPT, "image": "2.png"})
    setup.num_new = 1


def lower_limit(setup):
    yield
    setup.limit = 1


def higher_ceiling(setup):
    setup.options |= {"gen_length": 48, "max_tokens": 200}  # the answers end well before it
    yield
    setup.options["max_tokens"] = 300


def lower_ceiling(setup):
    yield "a higher max_tokens"
    setup.options["max_tokens"] = 2


def removed(setup):
    yield "has changed or lacks"
    del setup.rows[0]


def edited(setup):
    yield "has changed"
    setup.rows[1]["prompt"] = "Why?"


def other_picture(setup):
    yield "is about another image"
    scene(9).save(setup.data / "1.png")


def missing_picture(setup):
    yield "cannot be read now"
    (setup.data / "1.png").unlink()


def option(setup):
    yield "settings"
    setup.options["steps"] = 2


def dtype(setup):
    yield "dtype was"
    setup.options["dtype"] = "bfloat16"


def quantisation(setup):
    yield "quantize was"
    setup.options["quantize"] = "w8a8"


def weights(setup):
    yield "weights"
    rewrite(setup.model, tensors={"model.mm_projector.2.bias": torch.ones(64)})


def config(setup):
    yield "another model"
    edit_json(setup.model / "config.json", rope_theta=123.0)


def tokenizer(setup):
    yield "another model"
    edit_json(setup.model / "tokenizer_config.json", clean_up_tokenization_spaces=True)


def lora_alpha(setup):
    setup.use_adapter()
    yield "adapter was"
    edit_json(setup.model / "adapter_config.json", lora_alpha=4)


def base(setup):
    setup.use_adapter()
    yield "another model"
    rewrite(setup.folder / "model", tensors={"model.mm_projector.2.bias": torch.ones(64)})


def commit(setup):
    setup.fixture("hub").push("someone/toy", FIRST_DEMO)
    setup.model = "someone/toy"
    yield "earlier commit"
    setup.fixture("hub").push("someone/toy", FIRST_DEMO)


def locked(setup):
    yield "another run"
    setup.lock = journal.locked(setup.output)
    setup.lock.__enter__()


HARMLESS = [cut_line, full_disk, speed, moved, added, lower_limit, higher_ceiling]
REFUSED = [edited, other_picture, missing_picture, option, lower_ceiling, dtype, quantisation]
REFUSED += [weights, config, tokenizer, lora_alpha, base, commit, locked]


@pytest.mark.parametrize("kind", ["answer", "evaluation", "lmms-eval"])
@pytest.mark.parametrize("change", [*HARMLESS, removed, *REFUSED], ids=lambda each: each.__name__)
@pytest.mark.filterwarnings("ignore:the earlier errors")
def test_since_the_last_run(tmp_path, request, kind, change):
    setup = Setup(tmp_path, request)
    steps = change(setup)
    cause = next(steps)
    assert setup.run(kind) is None
    next(steps, None)
    stored, kept = setup.output.read_bytes(), list(read_records(setup.output))
    assert {record["kind"] for record in kept} == {kind}

    refusal = setup.run(kind)
    if change in REFUSED or (change is removed and kind == "answer"):
        assert cause in refusal and setup.output.read_bytes() == stored
    else:
        records = list(read_records(setup.output))
        assert refusal is None and records[: len(kept)] == kept
        assert (
            len({record["id"] for record in records}) == len(records) == len(kept) + setup.num_new
        )
