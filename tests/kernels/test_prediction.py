import math

import pytest
import torch

from lown_kernels import extension, predict
from lown_kernels.reference.noise import gumbel, philox
from support.backends import TRITON, device_of, on

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
INF, NAN = math.inf, math.nan
# The interpreter computes with numpy, which warns of the NaNs that these tests want.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["reference", *extension.native.instruction_sets(), TRITON])
def backend(request, monkeypatch):
    if request.param in ("reference", "triton"):
        return request.param
    monkeypatch.setattr(extension, "instruction_set", request.param)
    return "cpp"


def run(backend, logits, **options):
    options = {name: on(backend, value) for name, value in options.items()}
    tokens, scores = predict(on(backend, logits), **options, backend=backend)
    return tokens.cpu(), None if scores is None else scores.cpu()


def log_probabilities(logits, banned=()):
    """In float64, and accurate near zero."""
    logits = logits.double().clone()
    logits[..., list(banned)] = -INF
    top, place = logits.max(-1, keepdim=True)
    return logits - top - (logits - top).exp().scatter(-1, place, 0).sum(-1, keepdim=True).log1p()


def check(backend, logits, banned=()):
    tokens, scores = run(backend, logits, banned=banned)
    expected = log_probabilities(logits, banned)
    assert (tokens.dtype, scores.dtype) == (torch.int64, torch.float32)
    assert torch.equal(tokens, expected.argmax(-1))
    torch.testing.assert_close(scores.double(), expected.amax(-1), rtol=1e-4, atol=0)
    alone, nothing = run(backend, logits, banned=banned, confidence=False)
    assert torch.equal(alone, tokens) and nothing is None
    for score, wanted in other_scores(expected).items():
        same, scores = run(backend, logits, banned=banned, score=score)
        assert torch.equal(same, tokens)
        torch.testing.assert_close(scores.double(), wanted, rtol=1e-4, atol=0, msg=score)


def other_scores(log_p):
    with_spare = torch.nn.functional.pad(log_p, (0, 1), value=-INF)
    first, second = with_spare.topk(2).values.unbind(-1)
    return {
        "margin": first.exp() - second.exp(),
        "log_margin": first + (-(second - first).exp()).log1p(),
        "entropy": torch.where(log_p > -INF, log_p.exp() * log_p, 0).sum(-1),
    }


def noise(*shape, seed=0):
    return 2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 2, 7, 64, 1023, 1025, 4096, 9001])
def test_matches_float64(backend, vocab, dtype):
    check(backend, noise(3, vocab, seed=vocab).to(dtype))


def test_real_vocabulary_with_threads(backend, two_threads):
    logits = noise(3, 126349).bfloat16()
    logits[1, 126081] = 50
    check(backend, logits, banned=[126347, 126080, 126081, 126081, 126336, 126346])


def test_confidences_near_one_keep_their_order(backend):
    logits = noise(5, 5000)
    logits[:, 4500] = torch.tensor([15.0, 22, 40, 70, 96])
    check(backend, logits)
    assert (run(backend, logits)[1].diff() > 0).all()


def test_ties_and_edges(backend):
    places = [(0, 9000), (3, 4), (15, 16), (1023, 1024), (2050, 4096), (4095, 8192), (9000,)]
    logits = noise(len(places) + 4, 9001)
    for row, tied in enumerate(places):
        logits[row, list(tied)] = 20.0
    logits[-4] = torch.arange(9001) / 100
    logits[-3, :8200] = -INF
    logits[-2] = torch.tensor([-0.0, 0.0]).repeat(4501)[:9001]
    logits[-1] -= 1e4
    check(backend, logits)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_rows_give_nan_and_a_real_token(backend, dtype, temperature):
    logits = noise(9, 5000)
    logits[0], logits[1], logits[2, 2500], logits[3, 2500] = -INF, NAN, NAN, INF
    logits[4, :4200] = -INF
    logits[4, 0], logits[5, 4999], logits[6, :2] = NAN, NAN, INF
    logits[7, 11] = NAN  # banned, so harmless
    options = {"banned": [11], "temperature": temperature, "seed": 0}
    tokens, scores = run(backend, logits.to(dtype), **options)
    assert scores.isnan().tolist() == [True] * 7 + [False] * 2
    assert ((tokens >= 0) & (tokens < 5000)).all()
    assert torch.equal(tokens, run("reference", logits.to(dtype), **options)[0])


@pytest.mark.parametrize("score", ["margin", "log_margin", "entropy"])
def test_other_scores_ignore_the_noise_and_show_broken_rows(backend, score):
    logits = noise(7, 5000)
    logits[0], logits[1, 2500], logits[2, 2500], logits[3, 4999] = -INF, NAN, INF, NAN
    options = {"temperature": 3.0, "seed": 0}
    tokens, scores = run(backend, logits, score=score, **options)
    assert torch.equal(tokens, run(backend, logits, **options)[0])
    assert not torch.equal(tokens[4:], logits[4:].argmax(-1))
    assert scores[:4].isnan().all()
    assert torch.equal(scores[4:], run(backend, logits[4:], score=score)[1])


def test_all_banned(backend):
    tokens, scores = run(backend, noise(1, 3), banned=[0, 1, 2])
    assert tokens.tolist() == [0] and scores.isnan().all()


def test_banned_tensor_may_be_padded_and_strided(backend):
    logits = torch.tensor([[5.0, 4.0, 3.0, 2.0]])
    banned = torch.tensor([0, 2, -1, 2, 1, 2, 77], dtype=torch.int32)[::2]
    assert run(backend, logits, banned=banned)[0].tolist() == [2]


@pytest.mark.parametrize(
    "logits",
    [
        noise(1500),
        noise(2, 6, 1500)[:, 2:4],
        noise(2, 2, 2, 50).transpose(0, 2),
        noise(1500, 3).T,
        noise(3, 1501).half()[:, 1:],
        noise(1, 50).expand(3, 50),
        noise(3, 1).expand(3, 50),
        noise(0, 50),
        noise(2, 0, 50),
        noise(2, 50).requires_grad_(),
    ],
    ids=lambda logits: f"{list(logits.shape)}-{logits.stride()}",
)
def test_layouts(backend, logits):
    check(backend, logits)


def test_row_offsets_past_32_bits(backend):
    storage = torch.empty(2**31 + 50, dtype=torch.float16, device=device_of(backend))
    logits = storage.as_strided((3, 50), (2**30, 1)).copy_(noise(3, 50))
    assert torch.equal(predict(logits, backend=backend)[0], logits.argmax(-1))


def test_philox_matches_its_published_test_vector():
    counter = [torch.tensor(word) for word in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)]
    words = philox(counter, [torch.tensor(0xA4093822), torch.tensor(0x299F31D0)])
    assert [word.item() for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_each_row_samples_its_own_stream(backend):
    logits = noise(8, 5003)
    temperature = torch.tensor([0.0, 0.3, 1, 1, 2, 9, 1, 1])
    seed = torch.tensor([1, 2, 3, 3, 2**40 + 5, -7, 0, 2**63 - 1])
    offset = torch.tensor([0, 1, 2, 3, 2**33, 5, -1, 7])
    tokens, scores = run(
        backend, logits, banned=[9], temperature=temperature, seed=seed, offset=offset
    )
    expected = log_probabilities(logits, [9])
    noisy = expected + temperature[:, None] * gumbel(seed[:, None], offset[:, None], 5003)
    assert torch.equal(tokens, noisy.argmax(-1))
    torch.testing.assert_close(
        scores.double(), expected.gather(1, tokens[:, None])[:, 0], rtol=1e-4, atol=0
    )
    for row in (2, 4, 5):
        options = {"temperature": temperature[row].item(), "seed": seed[row].item()}
        alone, _ = run(backend, logits[row], banned=[9], offset=offset[row].item(), **options)
        assert alone == tokens[row]


def test_offset_defaults_to_the_row(backend):
    logits = torch.zeros(2, 3, 300)
    tokens, _ = run(backend, logits, temperature=1.0, seed=1)
    explicit, _ = run(backend, logits, temperature=1.0, seed=1, offset=torch.arange(6).view(2, 3))
    assert torch.equal(tokens, explicit) and len(tokens.unique()) > 3


def test_without_a_seed_torch_decides(backend):
    def draw():
        return run(backend, torch.zeros(3, 300), temperature=1.0)[0].tolist()

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first != second


def test_samples_follow_the_tempered_softmax():
    logits = torch.tensor([0.0, 1.0, 2.0, -1.0, 0.5])
    tokens, _ = predict(logits.expand(100_000, 5), temperature=2.0, seed=0)
    torch.testing.assert_close(
        tokens.bincount() / 100_000, (logits / 2).softmax(0), atol=0.006, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", torch.zeros(2, 5, dtype=torch.float64)),
        ("logits", torch.zeros(2, 0)),
        ("logits", torch.zeros(())),
        ("banned", [5]),
        ("banned", [0.5]),
        ("banned", 3),
        ("banned", torch.zeros(1, 1, dtype=torch.int64)),
        ("banned", torch.zeros(1, dtype=torch.int64, device="meta")),
        ("temperature", -1.0),
        ("temperature", NAN),
        ("temperature", torch.ones(3)),
        ("seed", 1.5),
        ("seed", 2**64),
        ("offset", torch.ones(2)),
        ("backend", "cuda"),
        ("score", "gini"),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} (must|is on)"):
        predict(**{"logits": torch.zeros(2, 5), name: value})


@pytest.mark.parametrize("outer_padding", [0, 3])
def test_logits_cut_from_a_padded_head(backend, outer_padding):
    """Aligned rows take Triton's wide loads, and the padding must stay out of the softmax."""
    torch.manual_seed(0)
    memory = torch.full((2, 3 * 8320 + outer_padding), 50.0, dtype=torch.float16)
    logits = memory[:, : 3 * 8320].view(2, 3, 8320)[..., :8205].normal_()
    tokens, scores = predict(on(backend, logits), backend=backend)
    expected = logits.double().log_softmax(-1).max(-1)
    assert torch.equal(tokens.cpu(), expected.indices)
    torch.testing.assert_close(scores.cpu().double(), expected.values, rtol=1e-4, atol=0)
