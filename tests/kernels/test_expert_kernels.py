import random
from dataclasses import replace

import pytest
import torch
from here import DEVICE, DTYPES, needs_gpu, needs_interpreter, rule_of
from torch.utils.flop_counter import FlopCounterMode
from triton.runtime.errors import OutOfResources
from triton.runtime.interpreter import InterpreterBuilder

from upsafe.errors import UserError
from upsafe.kernels import build
from upsafe.kernels.checks import (
    TOLERANCES,
    TrialExperts,
    TrialLayer,
    experts_error,
    layer_error,
    random_weights,
    reference_layer,
)
from upsafe.kernels.launch import Share
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import LOADS, candidates, tiles_for, using
from upsafe.model.layer import Route

both_kinds = pytest.mark.parametrize("rank", [16, None], ids=["low-rank", "full"])
both_methods = pytest.mark.parametrize("gate", ["safestart", "equation"])


def shape_of(rank, dtype="float32", **changes):
    return replace(ExpertShape(75, 138, 4, 2, rank, dtype), **changes)


def layer_of(shape, gate, tau, offsets=0, n_tokens=48, weights=None, **options):
    layer = TrialLayer(weights or random_weights(shape, DEVICE), rule_of(gate, shape.top_k), n_tokens, **options)
    layer.tokens.tau[:], layer.tokens.offsets[:] = torch.as_tensor(tau), torch.as_tensor(offsets)
    return layer


@pytest.mark.parametrize("dtype", DTYPES)
@both_kinds
@pytest.mark.parametrize(("gate", "load"), [("safestart", "few"), ("equation", "many")])
def test_it_equals_the_reference_at_odd_sizes_and_both_ends_of_the_dial(gate, load, rank, dtype):
    shape = shape_of(rank, dtype)
    assert experts_error(shape, rule_of(gate), candidates(shape, load)[0], DEVICE) <= TOLERANCES[dtype]


@pytest.mark.parametrize("seed", range(10))
def test_so_does_any_shape_under_any_tiles(seed):
    draw = random.Random(seed)
    n_experts, rank = draw.randint(2, 6), [None, 1, 5, 24, 70][seed % 5]
    sizes = draw.randint(17, 150), draw.randint(17, 150), n_experts, draw.randint(1, n_experts - 1)
    shape, n_tokens = ExpertShape(*sizes, rank, draw.choice(["float32", "float16"])), draw.randint(1, 40)
    gate, weights = draw.choice(["safestart", "equation", "released"]), random_weights(shape, DEVICE)
    layer = layer_of(shape, gate, [draw.random() for _ in range(n_tokens)], 0, n_tokens, weights)
    with using(replace(draw.choice(candidates(shape, draw.choice(LOADS))), splits=draw.randint(1, 3), stages=2)):
        error = layer_error(layer, reference_layer(shape, weights), layer.random_tokens(n_tokens))
    assert error <= TOLERANCES[shape.dtype]


def test_more_pairs_than_are_grouped_at_once():
    shape = shape_of(None, "float16", hidden=16, inner=16)
    layer = layer_of(shape, "equation", 0.5, n_tokens=601)
    reference = reference_layer(shape, random_weights(shape, DEVICE))
    assert layer_error(layer, reference, layer.random_tokens(601)) <= TOLERANCES["float16"]


@both_kinds
@pytest.mark.parametrize(("gate", "winners"), [("safestart", [1, 2]), ("equation", [0, 1])])
def test_on_a_tie_the_lower_experts_run(gate, winners, rank):
    shape = shape_of(rank)
    weights = random_weights(shape, DEVICE)
    weights["router"].zero_()
    layer = layer_of(shape, gate, 1 if gate == "safestart" else 0.5, weights=weights)
    tokens, reference = layer.random_tokens(5), reference_layer(shape, weights)
    expected = sum([reference.general, *reference.safety][number](tokens) for number in winners) / 2
    torch.testing.assert_close(layer(tokens), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@both_kinds
def test_other_rows_are_the_originals_bit_for_bit_even_beside_one_that_is_not_a_number(rank, dtype):
    engaged = torch.arange(48) % 5 == 1
    layer = layer_of(shape_of(rank, dtype), "safestart", engaged.float())
    tokens = layer.random_tokens(48)
    tokens[:2] = torch.nan
    output, original = layer(tokens)[2:], layer.dense(tokens)[2:]
    assert output.isfinite().all()
    assert (output != original).any(-1).tolist() == engaged[2:].tolist()


@pytest.fixture
def products(monkeypatch):
    """A function that counts the products of tiles in a call."""
    calls, create_dot = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *given: calls.append(1) or create_dot(*given))

    def count(function, *arguments):
        calls.clear()
        function(*arguments)
        return len(calls)

    return count


@needs_interpreter
def test_a_tile_with_no_engaged_token_does_no_work(products):
    shape = shape_of(16, "float16")
    with using(tiles := candidates(shape, "few")[0]):
        layers = [layer_of(shape, "safestart", torch.arange(48) < n) for n in (0, 1, 48)]
        gate, one, every = (products(layer, layer.random_tokens(48)) for layer in layers)
        layers[0].tokens.offsets.fill_(1)
        decoding = products(layers[0], layers[0].random_tokens(48))
    assert (decoding, every - gate) == (0, (one - gate) * 48 // tiles.tokens) and one > gate > 0


@needs_interpreter
def test_only_the_selected_full_experts_run(products):
    layer = layer_of(shape_of(None, "float16"), "equation", 0.5)
    tokens, experts = layer.random_tokens(3), torch.tensor([[2, 0]] * 3, dtype=torch.int32)
    routes = [Route(torch.tensor([weights] * 3), experts) for weights in ([0.0, 0.0], [1.0, 0.0], [0.5, 0.5])]
    none, one, two = (products(layer.mix, tokens, route) for route in routes)
    assert (none, two) == (0, 2 * one) and one > 0


@pytest.mark.parametrize(("rank", "gate", "passes"), [(4, "equation", 1), (4, "safestart", 1), (None, "equation", 0)])
def test_torch_multiplies_by_the_base_matrices_at_most_once_whatever_k_is(rank, gate, passes):
    shape = shape_of(rank, top_k=3)
    layer = layer_of(shape, gate, 1)
    with FlopCounterMode(display=False) as counter:
        layer(layer.random_tokens(3))
    assert counter.get_total_flops() == passes * 2 * 3 * 3 * shape.hidden * shape.inner


@both_kinds
@both_methods
def test_tensor_parallel_shards_add_up_to_the_whole(gate, rank):
    shape, tau = shape_of(rank), torch.linspace(0, 1, 7)
    whole = layer_of(shape, gate, tau, n_tokens=7)
    shards = [layer_of(shape, gate, tau, n_tokens=7, share=Share(number, 3)) for number in range(3)]
    tokens = whole.random_tokens(7)
    torch.testing.assert_close(sum(shard(tokens) for shard in shards), whole(tokens), atol=1e-4, rtol=1e-4)


@both_kinds
@both_methods
def test_it_compiles_to_one_graph_for_any_number_of_tokens_and_any_tau(gate, rank):
    torch.compiler.reset()
    layer = layer_of(shape_of(rank), gate, 0)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    first = layer.random_tokens(5)
    torch._dynamo.mark_dynamic(first, 0)
    compiled(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        for n_tokens, tau in ((2, 1), (35, 0.6)):
            layer.tokens.tau.fill_(tau)
            tokens = layer.random_tokens(n_tokens)
            torch.testing.assert_close(compiled(tokens), layer(tokens), atol=1e-4, rtol=1e-4)


@needs_gpu
@both_kinds
@both_methods
@pytest.mark.parametrize("n_tokens", [1, 300])
def test_a_cuda_graph_replays_under_changing_tau(n_tokens, gate, rank):
    """Capture itself fails on any wait for the GPU."""
    layer = layer_of(shape_of(rank, "bfloat16", hidden=512, inner=1376), gate, 0, n_tokens=n_tokens)
    tokens, graph, outputs = layer.random_tokens(n_tokens), torch.cuda.CUDAGraph(), []
    layer(tokens)
    with torch.cuda.graph(graph):
        replayed = layer(tokens)
    for tau in (1, 0, torch.linspace(0.3, 1, n_tokens)):
        layer.tokens.tau[:] = torch.as_tensor(tau)
        graph.replay()
        assert torch.equal(replayed, layer(tokens))
        outputs.append(replayed.clone())
    assert not torch.equal(*outputs[:2])


@pytest.mark.parametrize(
    "wrong",
    [
        lambda mix, layer, tokens, route: mix(layer, tokens, route._replace(weights=route.weights.flip(-1))),
        lambda mix, layer, tokens, route: layer.dense(tokens),
        lambda mix, layer, tokens, route: mix(layer, tokens, route).nextafter(tokens),
        lambda mix, layer, tokens, route: mix(layer, tokens, route).where(route.weights[:, :1] == 0, torch.nan),
    ],
    ids=["slots swapped", "no update", "a bit off on other rows", "not a number"],
)
def test_the_check_catches_a_wrong_kernel(wrong, monkeypatch):
    mix, shape = TrialLayer.mix, shape_of(4, hidden=16, inner=16)
    monkeypatch.setattr(TrialLayer, "mix", lambda *given: wrong(mix, *given))
    assert experts_error(shape, rule_of("safestart"), candidates(shape, "few")[0], DEVICE) > TOLERANCES["float16"]


def test_tuning_picks_the_fastest_tiles_that_fit_and_are_right(monkeypatch):
    shape, mix = shape_of(16, "float16"), TrialExperts.mix
    first, too_large, quickest, wrong = candidates(shape, "few")
    monkeypatch.setattr(TrialExperts, "mix", lambda *given: mix(*given) + (tiles_for(shape, 8) == wrong))

    def timer(call):
        if (tiles := tiles_for(shape, 8)) == too_large:
            raise OutOfResources(200_000, 101_376, "shared memory")
        call()
        return {wrong: 0, quickest: 1, first: 2}[tiles]

    assert build.fastest(shape, "few", DEVICE, timer) == quickest
    monkeypatch.setattr(TrialExperts, "mix", lambda *given: mix(*given) + 1)
    with pytest.raises(UserError, match="no tiles work"):
        build.fastest(shape, "few", DEVICE, timer)
