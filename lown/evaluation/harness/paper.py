"""Table 1 of the paper (arXiv:2610.36671): its figures, and the tasks that give ours."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Benchmark:
    name: str
    task: str
    metrics: tuple[str, ...] = ()  # the harness's metrics to add up; by default, its first
    scale: float = 1.0  # converts the harness's score to the paper's units
    needs_judge: bool = False
    published: tuple[float, float, float] | None = None  # baseline, LOWN, relative FLOPs


TABLE_1 = (
    Benchmark(
        "MathVista",
        "mathvista_testmini_cot",
        ("llm_as_judge_eval",),
        1,
        True,
        (59.10, 56.00, 0.325),
    ),
    Benchmark("ScienceQA", "scienceqa_img", ("exact_match",), 100, False, (76.50, 78.83, 0.243)),
    Benchmark("ChartQA", "chartqa", ("relaxed_overall",), 100, False, (78.16, 78.36, 0.576)),
    Benchmark(
        "MME",
        "mme",
        ("mme_perception_score", "mme_cognition_score"),
        1,
        False,
        (1719.49, 1655.08, 0.231),
    ),
    Benchmark("MMBench", "mmbench_en_dev", ("gpt_eval_score",), 1, True, (70.88, 69.93, 0.270)),
    Benchmark("DocVQA", "docvqa_val", ("anls",), 100, False, (83.91, 82.31, 0.452)),
    Benchmark("GQA", "gqa", ("exact_match",), 100, False, (53.31, 53.24, 0.205)),
    Benchmark(
        "LLaVA-Bench", "llava_in_the_wild", ("gpt_eval_llava_all",), 1, True, (58.20, 57.40, 0.454)
    ),
    Benchmark("CapArena", "caparena", published=(-88.67, -85.67, 0.388)),
    Benchmark("DeCapBench", "decapbench", published=(33.18, 34.43, 0.391)),
)
# The harness lacks these: their captions are exported for their own scorers.
CAPTION_TASKS = ("caparena", "decapbench")
CAPTION_PROMPT = "Describe this image in detail."


def share_of_baseline(benchmark: Benchmark, baseline: float, score: float) -> float:
    """Return the share in percent. CapArena's score is a margin around zero, so it subtracts."""
    return 100 + score - baseline if benchmark.task == "caparena" else 100 * score / baseline
