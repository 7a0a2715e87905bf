import itertools
import random

import pytest
import torch

from lown_kernels import KVViews

CAPACITY = 64


def make_views():
    return KVViews(2, 3, 4, CAPACITY, dtype=torch.float32, device="cpu")


@pytest.mark.parametrize("seed", range(8))
def test_against_a_simple_model(seed):
    """The model: who owns each arena row, and for each row of a view, its value and its age."""
    rng, views = random.Random(seed), make_views()
    owner, live, released = [None] * CAPACITY, {}, []
    for stamp in range(500):
        action = rng.choice(["allocate", "release", "write", "write", "write", "invalidate"])
        if rng.random() < 0.02:
            owner += [None] * rng.randint(1, 8)
            views.grow(len(owner))
        elif rng.random() < 0.04:
            owner.sort(key=lambda taken: taken is None)
            views.compact()
        elif action == "allocate":
            lengths = {"full": rng.randint(1, 20), "text": rng.randint(0, 6)}
            gaps = [len(list(run)) for taken, run in itertools.groupby(owner) if taken is None]
            fits = sum(lengths.values()) <= max(gaps, default=0)
            assert views.can_allocate(*lengths.values()) == fits
            if not fits:
                with pytest.raises(ValueError, match="no free range"):
                    views.allocate(*lengths.values())
                continue
            handle = views.allocate(*lengths.values())
            assert handle not in [*live, *released]
            live[handle] = {view: [None] * length for view, length in lengths.items()}
            for view, length in lengths.items():
                keys, _ = views.view(handle, view, 0)
                assert keys.shape == (length, 3, 4) and keys.is_contiguous()
                first = keys.storage_offset() // 12
                assert owner[first : first + length] == [None] * length
                owner[first : first + length] = [handle] * length
        elif live:
            handle, view = rng.choice(list(live)), rng.choice(["full", "text"])
            rows = live[handle][view]
            start, stop = rng.choice(
                [(0, len(rows)), sorted(rng.randint(0, len(rows)) for _ in "ab")]
            )
            if action == "release":
                views.release(handle)
                released.append(handle)
                del live[handle]
                owner = [None if taken == handle else taken for taken in owner]
            elif action == "invalidate":
                views.invalidate(handle, view, start, stop)
                rows[start:stop] = [None] * (stop - start)
            else:
                for layer in range(2):
                    for side, tensor in enumerate(views.view(handle, view, layer)):
                        tensor[start:stop] = 4 * stamp + 2 * layer + side
                views.mark_written(handle, view, start, stop)
                rows[:] = [row and (row[0], row[1] + 1) for row in rows]
                rows[start:stop] = [(stamp, 0)] * (stop - start)

        assert (views.capacity_tokens, views.free_tokens) == (len(owner), owner.count(None))
        assert [views.span(handle, "full")[0] for handle in live] == [*map(owner.index, live)]
        for handle, view in itertools.product(live, ["full", "text"]):
            rows = live[handle][view]
            stored = views.all_layers(handle, view)[..., 2, 3].flatten(0, 1).T.tolist()
            for row, values in zip(rows, stored, strict=True):
                assert row is None or values == [4 * row[0] + i for i in range(4)]
            start, interval = rng.randint(0, len(rows)), rng.randint(1, 4)
            age = None if None in rows[start:] else max((row[1] for row in rows[start:]), default=0)
            assert views.age(handle, view, start) == age
            assert views.needs_refresh(handle, view, interval, start) == (
                age is None or age + 1 >= interval
            )
        if released:
            with pytest.raises(ValueError, match="released"):
                views.view(rng.choice(released), "full", 0)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda views, handle: views.view(handle, "image", 0), "view must be"),
        (lambda views, handle: views.view(handle, "full", 2), "layer"),
        (lambda views, handle: views.view(handle, "full", -1), "layer"),
        (lambda views, handle: views.mark_written(handle, "text", 0, 5), "outside"),
        (lambda views, handle: views.mark_written(handle, "full", -1, 5), "outside"),
        (lambda views, handle: views.invalidate(handle, "full", 5, 4), "outside"),
        (lambda views, handle: views.needs_refresh(handle, "full", 0), "interval"),
        (lambda views, handle: views.release(handle + 1), "never allocated"),
        (lambda views, handle: views.grow(CAPACITY), "capacity_tokens"),
        (lambda views, handle: views.allocate(0, 0), "full_length"),
        (lambda views, handle: views.allocate(1, -1), "text_length"),
        (lambda views, handle: views.allocate(2**63 - 1, 2**63 - 1), "no free range"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(misuse, message):
    views = make_views()
    handle = views.allocate(10, 4)
    with pytest.raises(ValueError, match=message):
        misuse(views, handle)
    assert views.free_tokens == CAPACITY - 14


def test_a_growth_that_lacks_memory_changes_nothing():
    views = make_views()
    storage = views.storage
    with pytest.raises(RuntimeError, match="allocate memory"):
        views.grow(2**50)
    assert views.storage is storage and views.free_tokens == CAPACITY


def test_any_device():
    views = KVViews(32, 8, 128, 10**6, dtype=torch.bfloat16, device="meta")
    keys, _ = views.view(views.allocate(3576, 93), "text", 31)
    assert (keys.shape, keys.dtype, keys.is_meta) == ((93, 8, 128), torch.bfloat16, True)
