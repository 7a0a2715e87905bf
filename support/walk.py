"""The rule as the paper states it: a sequential walk in plain Python."""

import math


def accepted(rule, falling):
    """How many of these falling probabilities a rule takes."""
    if rule is None:
        return len(falling)
    kind, _, number = rule.partition(":")
    if kind == "threshold":
        return sum(c >= float(number) for c in falling)
    return max([0] + [n for n, c in enumerate(falling, 1) if (n + 1) * (1 - c) <= float(number)])


def walk(
    text, anchor, confidence, response, candidates, k, fresh=False, whole_prefix=True,
    disagreement_first=True, also_top=0, repeatable_token=None, accept=None,
    parallel=None, take_last=False,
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
        top = max(also_top, accepted(parallel, [confidence[i] for i in order]) if parallel else 0)
        chosen += order if take_last and top == len(order) - 1 else order[:top]
    elif len(certified) >= need:
        n = accepted(accept, [confidence[i] for i in certified]) if whole_prefix else need
        chosen = certified[: max(need, n)]
    else:
        chosen = []
    return sorted(set(chosen)), not fresh and len(certified) < need, len(certified), order
