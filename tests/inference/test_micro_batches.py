from tests.inference.decoding_check import STOPS, build, check, options, run
from tests.ranks import on_ranks

PROMPTS = [list(range(60)) * 3, [1], list(range(50)) * 2, [], list(range(7))]
CASES = [
    options(decoder="mdlm", length=4, tokens_per_step=2),
    options(decoder="mdlm", length=3, order="random", stop=STOPS),
]


def split_and_check(world):
    pipeline, _ = build(world)
    shapes = []
    pipeline.chunks[0].register_forward_pre_hook(lambda _, arguments: shapes.append(arguments[0].tokens.shape))
    run(pipeline, PROMPTS, CASES[0])
    return shapes, check(world, CASES, prompts=PROMPTS)[0]


def test_a_pipeline_takes_an_uncached_step_in_parts_with_the_same_samples():
    shapes, error = on_ranks(split_and_check, pp=2)
    assert shapes == [(2, 184)] * 3 * 2
    assert error < 1e-4
