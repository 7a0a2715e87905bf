"""Both ops in a row, as a FULL step calls them. The mask id is 0."""

from lown_kernels import certify_and_select, predict


def full_step(logits, text, response, k, backend, **prediction):
    anchor, scores = predict(logits, backend=backend, **prediction)
    tensors = (text, anchor, scores, response, response == 0)
    return anchor, certify_and_select(*tensors, k, fresh=True, return_order=True, backend=backend)
