import doctest
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lown.demo import PICTURE
from lown_kernels import (
    BackendError,
    KVViews,
    backends,
    certify_and_select,
    extension,
    kv_views,
    linear,
    predict,
    rules,
    select_confident,
    select_top,
)
from lown_kernels.ops import (
    attention,
    normalisation,
    prediction,
    quantization,
    ranking,
    rotary,
    selection,
    swiglu,
    w8a8,
)
from lown_kernels.rules import GUESS, ConfidenceRule
from support.backends import BACKENDS, needs_triton, on
from support.batches import random_batch
from support.step import full_step


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "module",
    [
        prediction,
        selection,
        ranking,
        kv_views,
        attention,
        linear,
        normalisation,
        quantization,
        rotary,
        rules,
        swiglu,
        w8a8,
    ],
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > 0 and failed == 0


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(backend, everything):
    tensors, options = random_batch(0, 2, 6)
    tensors[2] = torch.rand(6, 2).T
    per_row = [on(backend, option) if everything else None for option in options.values()]
    arguments = (
        *(on(backend, t) for t in tensors),
        per_row,
        [2, 0, 1, 1, 0, -1, 0],
        everything,
        backend,
        *[None] * 5,
    )
    checks = torch.library.opcheck(torch.ops.lown.certify_and_select.default, arguments)
    assert set(checks.values()) == {"SUCCESS"}

    logits, banned = on(backend, torch.randn(2, 3, 40)), on(backend, torch.tensor([3]))
    per_row = [None, on(backend, torch.arange(6)), None]
    arguments = (
        logits,
        banned if everything else None,
        per_row,
        float(everything),
        None,
        None,
        everything,
        backend,
        "probability",
    )
    if everything:
        filters = (on(backend, torch.arange(6)), on(backend, torch.full((6,), 0.9)))
        arguments = (*arguments, *filters, True, True)
    checks = torch.library.opcheck(torch.ops.lown.predict.default, arguments)
    assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_opcheck_of_the_layer_ops(backend):
    rows, weight = on(backend, torch.randn(70, 3, 2).permute(2, 1, 0)), on(backend, torch.rand(70))
    rounded = quantization.quantize_rows(rows, backend="reference")
    operands = (*rounded, rounded.values[0], rounded.scales[0])
    angles, slots = on(backend, torch.rand(2, 2, 1, 70)), on(backend, torch.tensor([3, 0]))
    for name, *arguments in [
        ("quantize_rows", rows, "w8a8"),
        ("add_rms_norm", rows, rows.flip(0), weight, 1e-5, None),
        ("add_rms_norm", rows, None, weight, 1e-5, "w8a8"),
        ("rotate_and_store", rows, angles, 1, None, None),
        ("rotate_and_store", rows, angles, 1, rows.new_zeros(2, 4, 1, 70), slots),
        (
            "attend",
            rows,
            rows,
            rows,
            on(backend, torch.tensor([0, 2])),
            slots[1:],
            slots[:1] - 1,
            2,
        ),
        ("select_top", rows[0], rows[0] > 0, None, 2),
        ("select_confident", rows[0], rows[0] > 0, None, "factor:1", True),
        ("select_confident", -rows[0].abs(), rows[0] > 0, None, "entropy:0.1", None),
        ("swiglu", rows, None),
        ("swiglu", rows, "w8a8"),
        ("w8a8_matmul", *operands, weight[:3], torch.float16),
    ]:
        checks = torch.library.opcheck(getattr(torch.ops.lown, name).default, (*arguments, backend))
        assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_eight_bit_mlp_compiles_as_one_graph_for_every_length(backend):
    hidden = on(backend, torch.randn(9, 70))
    dense = (torch.nn.Linear(*sizes).to(hidden) for sizes in ((70, 80), (40, 70)))
    gate_up, down = (linear.W8A8Linear.from_linear(layer, backend) for layer in dense)

    def mlp(rows):
        total, normed = normalisation.add_rms_norm(rows, rows, hidden[0], 1e-5, "w8a8", backend)
        return total + down(swiglu.swiglu(gate_up(normed), backend=backend))

    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (3, 7):
            assert torch.equal(compiled(hidden[:length].clone()), mlp(hidden[:length]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("accept", ["threshold:0.5", torch.tensor([[1.0, 0], [0, 0.5]])])
def test_accept_and_select_top_compile(backend, accept):
    tokens = on(backend, torch.arange(12).view(2, 6))
    confidence = on(backend, torch.linspace(0.2, 1, 12).view(2, 6))
    accept = on(backend, accept)

    def step(confidence):
        arguments = (tokens, tokens, confidence, tokens * 0 - 1, tokens >= 0)
        decision = certify_and_select(*arguments, k=1, accept=accept, backend=backend)
        fresh = certify_and_select(*arguments, k=1, fresh=True, parallel=accept, backend=backend)
        sure = select_confident(confidence, tokens > 0, accept, log=False, backend=backend)
        top = select_top(confidence, tokens > 0, 2, backend=backend)
        return decision.unmask, fresh.unmask, sure, top

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(confidence), step(confidence))
    assert not step(confidence)[0].all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_serves_every_size(backend):
    def step(logits, text, response, k):
        anchor, decision = full_step(
            logits, text, response, k, backend, banned=[0, 3], temperature=0.5, seed=4
        )
        return torch.where(decision.unmask, anchor, response), decision.order

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length, k in [(2, 9, 3), (3, 12, 2), (5, 16, 7)]:
            shape = (batch, length)
            inputs = (torch.randn(*shape, 20), torch.randint(20, shape), torch.randint(2, shape))
            inputs = [on(backend, tensor) for tensor in inputs]
            torch.testing.assert_close(compiled(*inputs, k), step(*inputs, k))


def test_a_decode_on_a_cpu_skips_the_selections_python_checks(demo, monkeypatch):
    monkeypatch.delattr(selection, "_checked")
    assert demo.generate("Describe the image.", images=[PICTURE], parallel="factor:1").text


def test_the_registered_ops_check_their_arguments_too():
    tensors, _ = random_batch(0, 2, 6)
    with pytest.raises(ValueError, match="candidates must have shape"):
        torch.ops.lown.certify_and_select(
            *tensors[:4], tensors[4][:1], [None] * 7, [1] * 7, False, "cpp", *[None] * 5
        )


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=needs_triton)])
def test_launches_and_no_host_read(backend, monkeypatch):
    """Meta tensors hold no data, so any read of one raises."""
    launches = []
    for module in (selection, prediction):
        monkeypatch.setattr(module, "resolve_backend", lambda *_: backend)
        monkeypatch.setattr(module, "is_traced", lambda _: False)  # record what the op dispatches
        if backend == "triton":
            launcher = getattr(backends.triton_kernels(), module.__name__.rpartition(".")[2])
            monkeypatch.setattr(
                launcher, "launch", lambda kernel, *_, **__: launches.append(kernel)
            )
    tensors, options = random_batch(0, 4, 20)
    tensors, options = (
        [t.to("meta") for t in tensors],
        {n: t.to("meta") for n, t in options.items()},
    )
    logits, banned, temperature = tensors[2], options["k"], torch.ones(4, device="meta")
    with Recorder() as recorder:
        decision = certify_and_select(
            *tensors, **options, accept="factor:1", parallel="factor:1", return_order=True
        )
        assert decision.order.shape == (4, 20)
        selection_launches = len(launches)
        assert predict(logits, banned=banned, temperature=temperature, seed=1)[1].shape == (4,)
    if backend == "triton":
        assert (selection_launches, len(launches)) == (1, 3)
        assert all(op.is_view or "empty" in op.name() for op in recorder.ops), recorder.ops


@needs_triton
def test_a_missing_c_compiler_is_named():
    from lown_kernels.gpu.launching import launch

    def kernel(**_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    with pytest.raises(BackendError, match=r"C compiler and Python's headers.*reference"):
        launch({(1,): kernel}, (1,), torch.device("cpu"))


def test_a_named_backend_never_switches():
    for backend in ("cpp", "triton"):
        with pytest.raises(BackendError, match=f"backend '{backend}' cannot run"):
            predict(torch.zeros(1, 4, device="meta"), backend=backend)


def test_without_the_extension(without_extension):
    with pytest.warns(UserWarning, match="reference backend.*no compiler") as warned:
        for _ in range(2):
            assert predict(torch.tensor([0.0, 1.0]))[0] == 1
    assert len(warned) == 1
    with pytest.raises(BackendError, match="no compiler"):
        predict(torch.zeros(2), backend="cpp")
    with pytest.raises(BackendError, match="no compiler"):
        KVViews(1, 1, 1, 1, dtype=torch.float32, device="cpu")


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setattr(extension, "instruction_set", "mmx")
    with pytest.raises(ValueError, match="'mmx'"):
        predict(torch.zeros(2))


def test_imports_stay_light():
    program = (
        "import sys, torch; before = set(sys.modules); import lown_kernels\n"
        "new = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "assert new - sys.stdlib_module_names <= {'lown_kernels', 'torch'}, new\n"
        "import lown; lown.decode(lambda ids, _: torch.eye(4), mask_id=3, gen_length=4, "
        "device='cpu')\nassert 'transformers' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_jit_trace_gives_the_right_values_or_an_error(backend):
    first, second = on(backend, torch.randn(2, 3, 40))
    for op in (
        lambda rows: select_top(rows, rows > 0, 2, backend=backend),
        lambda rows: quantization.quantize_rows(rows, backend=backend).values,
    ):
        traced = torch.jit.trace(op, first, check_trace=False)
        assert torch.equal(traced(second), op(second))
    with pytest.raises(RuntimeError, match="unsupported input list type"):
        torch.jit.trace(lambda rows: predict(rows, backend=backend)[0], first)


def test_a_changing_temperature_compiles_once():
    def step(logits, temperature):
        return predict(logits, temperature=temperature, seed=1)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    logits = torch.randn(2, 3, 40)
    # torch 2.6 compiles again for each value of any float, even in `x * value`.
    with torch._dynamo.config.patch(error_on_recompile=torch.__version__ >= "2.7"):
        for temperature in (0.3, 0.7, 1.5, 9.0):
            torch.testing.assert_close(compiled(logits, temperature), step(logits, temperature))


def test_changing_filters_compile_once():
    def step(logits, top_k, top_p):
        options = {"temperature": 2.0, "seed": 1, "tempered": True, "return_argmax": True}
        return predict(logits, top_k=top_k, top_p=top_p, **options)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    logits = torch.randn(2, 3, 40)
    with torch._dynamo.config.patch(error_on_recompile=torch.__version__ >= "2.7"):
        for filters in ((5, 0.9), (9, 0.5), (30, 0.7)):
            torch.testing.assert_close(compiled(logits, *filters), step(logits, *filters))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_option_with_an_axis_of_1_is_broadcast(backend):
    logits = on(backend, torch.randn(3, 3, 40))
    options = {"temperature": torch.tensor([[0.0], [1.0], [5.0]]), "seed": torch.arange(3)[:, None]}
    options = {name: on(backend, option) for name, option in options.items()}
    whole = {name: option.repeat(1, 3) for name, option in options.items()}
    expected = predict(logits, **whole, backend=backend)
    torch.testing.assert_close(predict(logits, **options, backend=backend), expected)
    with pytest.raises(ValueError, match=r"temperature must have shape \[3, 3\], not \[3\]"):
        predict(logits, temperature=options["temperature"][:, 0], backend=backend)


def test_the_rules_need_no_float64_on_a_device_without_it():
    tensors, options = random_batch(0, 2, 6)
    dtypes = set()

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            dtypes.add(getattr(result, "dtype", None))
            return result

    on_meta = [tensor.to("meta") for tensor in tensors]
    rule = ConfidenceRule(1.0, 0.0)
    with Dtypes():
        selection.reference.certify_and_select(
            on_meta, [1] * len(options), rule, rule, GUESS, False
        )
    assert torch.float32 in dtypes and torch.float64 not in dtypes
