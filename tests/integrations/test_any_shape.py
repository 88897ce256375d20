"""One compiled graph for all sizes, and graphs that write to their inputs."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import costmodel
from collectors.builder import Builder
from costmodel.graphs import graph_cache, preparation

pytestmark = pytest.mark.filterwarnings("error:costmodel leaves")
QUICK = {
    "passes": ["fold_constants", "merge_linears", "fuse_epilogues", "fuse_elementwise", "pack_weights"],
    "compare": False,
    "model": "analytic",
    "freezing": True,
}


@pytest.fixture(autouse=True)
def afresh():
    torch._dynamo.reset()
    torch.manual_seed(0)
    costmodel.compile_summary(clear=True)
    with torch.no_grad():
        yield


def compiled(function, dynamic=True, **options):
    return torch.compile(function, backend="costmodel", dynamic=dynamic, options=QUICK | options)


def assert_near(got, wanted):
    torch.testing.assert_close(got, wanted, atol=3e-5, rtol=1e-4)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 128)
        self.places = nn.Parameter(torch.randn(40, 128))
        self.projections = nn.Linear(128, 384)
        self.norm = nn.LayerNorm(128)

    def forward(self, ids):
        batch, tokens = ids.shape
        x = self.words(ids) + self.places[:tokens]
        q, k, v = self.projections(x).view(batch, tokens, 3, 4, 32).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, attn_mask=(ids > 0)[:, None, None])
        y = self.norm(attended.transpose(1, 2).reshape(batch, tokens, 128) + x)
        return y.mean(1), y[:, -1], y @ self.places[:tokens].T, tokens * 2


def test_new_shapes_build_nothing_and_share_their_packed_weights(monkeypatch):
    network = Encoder()
    run = compiled(network, dynamic=None)
    held_before = set(preparation._shared.values())
    run(torch.randint(50, (3, 9)))
    run(torch.randint(50, (2, 11)))
    monkeypatch.setattr(Builder, "build", None)
    monkeypatch.setattr(graph_cache, "MAX_KEYS", 4)
    # Some of these sizes equal each other, or one of the network's own.
    for shape in [(2, 2), (4, 4), (4, 32), (32, 3), (128, 40), *((3, tokens) for tokens in range(10, 30)), (2, 2)]:
        ids = torch.randint(50, shape)
        assert_near(run(ids), network(ids))
    summary = costmodel.compile_summary()
    assert summary["calls"].tolist() == [1, 27] and set(summary["pytorch"]) == {""}
    assert [tensor.nbytes for tensor in set(preparation._shared.values()) - held_before] == [4 * 128 * 384]
    with pytest.raises(IndexError, match="out of range"):
        run(torch.full((2, 5), 50))


def test_merged_weights_are_kept_only_as_one_set_of_panels():
    gate, up = nn.Linear(128, 192, bias=False), nn.Linear(128, 192, bias=False)

    def network(x):
        return gate(x).sigmoid() * up(x)

    run = compiled(
        network, dynamic=None, passes=["merge_linears", "fuse_epilogues", "fuse_elementwise", "pack_weights"]
    )
    held_before = set(preparation._shared.values())
    for tokens in (40, 1, 9):  # each has a graph of its own
        x = torch.randn(tokens, 128)
        run(x)
        assert_near(run(x), network(x))
    assert [tensor.nbytes for tensor in set(preparation._shared.values()) - held_before] == [4 * 128 * 384]


def test_images_of_any_size():
    network = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.AdaptiveAvgPool2d(1),
    ).eval()
    run = compiled(network, passes=["fold_batch_norms", "propagate_layouts", "fuse_epilogues", "pack_weights"])
    for batch, height, width in [(2, 19, 15), (5, 20, 16), (3, 33, 14), (2, 16, 16), (3, 8, 60)]:
        x = torch.randn(batch, 3, height, width)
        assert_near(run(x), network(x))
    assert costmodel.compile_summary()["calls"].tolist() == [5]


def test_a_sum_that_grows_long_gets_another_program():
    run = compiled(lambda x: (x * x).sum(1))
    for columns in (9, 40, 70_001, 5_000, 9):
        x = torch.rand(3, columns)
        torch.testing.assert_close(run(x), (x.double() ** 2).sum(1).float(), rtol=1e-5, atol=0)
    assert costmodel.compile_summary()["calls"].tolist() == [5]


def test_calls_into_pytorch_take_symbolic_sizes_and_offsets():
    def function(x, start):
        return torch.sort(x[:, start : start + 3] * 2, 0).values.repeat(1, x.shape[0]).relu()

    run = compiled(function)
    for rows, columns, start in [(4, 9, 2), (5, 12, 7), (2, 30, 3)]:
        x = torch.randn(rows, columns)
        assert_near(run(x, start), function(x, start))
    (row,) = costmodel.compile_summary().itertuples()
    assert row.calls == 3 and "sort" in row.pytorch


def test_a_shape_that_keeps_coming_is_never_locked_out(monkeypatch):
    def function(x):
        return (x * x.shape[0] ** -0.5).relu()  # a float that follows from a size is compiled in

    monkeypatch.setattr(graph_cache, "MAX_COMPILATIONS", 1)
    monkeypatch.setattr(graph_cache, "CALLS_TO_COMPILE", 3)
    run = compiled(function)
    with pytest.warns(UserWarning, match="new shapes wait for 3 calls"):
        for size in (4, 5, 6, 6, 6, 6):
            x = torch.randn(size)
            assert_near(run(x), function(x))
    summary = costmodel.compile_summary()
    assert list(zip(summary["calls"], summary["kernels"], strict=True)) == [(1, 1), (3, 0), (2, 1)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_output_may_be_the_start_of_a_larger_result(dynamic):
    run = compiled(lambda x: (x * 2).chunk(2), dynamic=dynamic)
    for x in torch.randn(2, 64, 300):
        assert_near(run(x), (x * 2).chunk(2))


def test_attention_reads_a_cache_that_grows():
    def step(q, keys, values):
        keys, values = (torch.cat([cache, q[:, :2]], 2) for cache in (keys, values))
        return functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True), keys, values

    run = compiled(step, dynamic=None)
    caches = [torch.randn(1, 2, 3, 16) for _ in range(2)]
    for q in torch.randn(20, 1, 4, 1, 16):
        results = run(q, *caches)
        assert_near(results, step(q, *caches))
        caches = results[1:]
    summary = costmodel.compile_summary()
    assert summary["calls"].tolist() == [1, 19] and set(summary["pytorch"]) == {""}


def decode(cache, length, key, position):
    cache.index_copy_(1, position, key * 2)
    length.add_(1)
    return cache.sum(1) * length


def test_a_cache_is_written_in_place():
    run = compiled(decode, dynamic=False)
    ours, theirs = ([torch.zeros(2, 6, 8), torch.zeros(())] for _ in range(2))
    for position in range(6):
        step = torch.randn(2, 1, 8), torch.tensor([position])
        version = ours[0]._version
        assert_near([run(*ours, *step), ours], [decode(*theirs, *step), theirs])
        assert ours[0]._version > version
    with pytest.raises(IndexError):
        run(*ours, torch.randn(2, 1, 8), torch.tensor([6]))
    assert_near(ours, theirs)
    (row,) = costmodel.compile_summary().itertuples()
    assert (row.calls, row.pytorch) == (7, "")


@pytest.mark.parametrize("first_overlaps", [False, True])
def test_a_changed_input_that_overlaps_another_is_seen_through_both(first_overlaps):
    def function(a, b):
        a.mul_(2)
        return b + 1

    run = compiled(function, dynamic=False)
    for overlaps in (first_overlaps, True, False):
        results = []
        for call in (run, function):
            memory = torch.arange(16.0)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "costmodel: most")
                results.append([call(memory[:8], memory[4:12] if overlaps else torch.ones(8)), memory])
        assert_near(*results)


def test_one_warning_says_what_stays_with_pytorch_and_strict_raises():
    def function(x):
        return torch.sort(x).values.cummax(0).values.relu()

    run = compiled(function, dynamic=False)
    with pytest.warns(UserWarning, match=r"most of a graph stays with PyTorch \(cummax, sort\)") as caught:
        for size in (4, 4, 5):
            run(torch.randn(size))
    assert len(caught) == 1
    strict = compiled(function, strict=True)
    for _ in range(2):
        with pytest.raises(costmodel.TuningError, match=r"cummax, sort.*strict"):
            strict(torch.randn(6))
    with torch.enable_grad(), pytest.raises(costmodel.TuningError, match="gradients are needed"):
        compiled(nn.Linear(4, 4), strict=True)(torch.randn(2, 4))
    compiled(torch.relu, strict=True)(torch.randn(4))


def test_the_profiler_names_each_kernel_and_its_module():
    network = nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.ReLU()), nn.LayerNorm(16))
    run = compiled(lambda x: network(x), dynamic=False)
    x = torch.randn(4, 8)
    run(x)
    with torch.profiler.profile() as profiler:
        assert_near(run(x), network(x))
    names = [event.name for event in profiler.events() if event.name.startswith("costmodel::")]
    assert names == ["costmodel::linear+elementwise 0.0", "costmodel::norm 1"]
