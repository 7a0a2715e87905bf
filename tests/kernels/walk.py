"""The rule as the paper states it: a sequential walk in plain Python."""

import math


def walk(
    text, anchor, confidence, response, candidates, k, fresh=False, whole_prefix=True,
    disagreement_first=True, also_top=0, repeatable_token=None,
):  # fmt: skip
    """One row's (unmasked positions, needs_full, certified, order)."""
    order = sorted(
        (i for i, is_candidate in enumerate(candidates) if is_candidate),
        key=lambda i: (1, 0, i) if math.isnan(confidence[i]) else (0, -confidence[i], i),
    )
    need = min(max(k, 1), len(order))
    state, certified = list(response), []
    for i in order:
        neighbours = [state[j] for j in (i - 1, i + 1) if 0 <= j < len(state)]
        if anchor[i] < 0 or text[i] != anchor[i]:
            break
        if anchor[i] in neighbours and anchor[i] != repeatable_token:
            break
        state[i] = anchor[i]
        certified.append(i)

    if fresh:
        chosen = sorted(order, key=lambda i: disagreement_first and text[i] == anchor[i])[:need]
        chosen += order[: max(also_top, 0)]
    elif len(certified) >= need:
        chosen = certified if whole_prefix else certified[:need]
    else:
        chosen = []
    return sorted(set(chosen)), not fresh and len(certified) < need, len(certified), order
