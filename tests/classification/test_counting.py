"""The accuracy metrics on so many samples without ids that they count them, and do not keep them."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

from aircraft_torch import Hierarchy, HierarchyAccuracy, InputError, MeanClassAccuracy
from aircraft_torch.classification import counting
from aircraft_torch.classification.counting import MAX_TABLE_CLASSES
from tests.cases import close
from tests.conftest import leave_group
from tests.released.write import FOLDER, HIERARCHY

MANY_CLASSES = MAX_TABLE_CLASSES + 1


def batch(seed, size, device="cpu"):
    """Predictions and targets among 7 classes. Every other seed has some unclassified samples."""
    rng = np.random.default_rng(seed)
    target = rng.integers(0, 7, size)
    preds = np.where(rng.random(size) < 0.6, target, rng.integers(-(seed % 2), 7, size))
    return torch.tensor(preds, device=device), torch.tensor(target, device=device)


def expected(batches, ignore_index=None):
    """The confusion matrix's cells and the score, in plain loops."""
    pairs = Counter(pair for preds, target in batches for pair in zip(target.tolist(), preds.tolist(), strict=True))
    sizes = Counter(true for _, target in batches for true in target.tolist() if true != ignore_index)
    cells = [[pairs[true, pred] if true in sizes else 0 for pred in range(7)] for true in range(7)]
    return cells, close(np.mean([pairs[true, true] / size for true, size in sizes.items()]))


def results(metric):
    return metric.confusion_matrix()[:7, :7].tolist(), metric.compute().item()


def state_bytes(metric):
    return sum(part.nbytes for parts in metric.metric_state.values() for part in parts)


@pytest.mark.parametrize("classes", [7, MANY_CLASSES])
@pytest.mark.parametrize("ignore_index", [None, 3, -100])
@pytest.mark.parametrize("seed", range(2))
def test_equals_plain_loops_through_a_metrics_whole_life(seed, ignore_index, classes, device):
    rng = np.random.default_rng(seed)
    sizes = rng.permutation([0, 1, 50, 3000, 5000, 5000, 9000, 9000, 40_000])
    batches = [batch(seed + number, size, device) for number, size in enumerate(sizes)]
    if ignore_index is not None:
        batches = [
            (preds.masked_fill(target == 3, 10**6), target.masked_fill(target == 3, ignore_index))
            for preds, target in batches
        ]
    metric, other = (MeanClassAccuracy(classes, ignore_index=ignore_index).to(device) for _ in range(2))
    for number, (preds, target) in enumerate(batches):
        if number % 3 == 0:
            with torch.inference_mode():
                metric.update(preds.int(), target.short())
                metric.compute()
        elif number % 3 == 1:
            other(preds, target)
        else:
            other.update(preds, target)
            metric.merge_state(other)
            other.reset()
            metric = pickle.loads(pickle.dumps(metric))
    assert results(metric) == expected(batches, ignore_index)
    metric.persistent(True)
    other.load_state_dict(metric.state_dict())
    assert results(other) == results(metric)
    assert other.report().mean_class_accuracy == close(metric.compute().item())


def test_a_batch_that_is_unclassified_only_at_its_end():
    preds, target = batch(0, 70_000)
    preds[-1] = -1
    metric = MeanClassAccuracy(7)
    metric.update(preds, target)
    assert results(metric) == expected([(preds, target)])
    assert metric.report().unclassified == 1


@pytest.mark.parametrize("classes", [7, MANY_CLASSES])
@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize("size", [1000, 20_000])
def test_memory_does_not_grow(classes, call, size):
    metric = MeanClassAccuracy(classes)
    sizes = []
    for _ in range(40):
        getattr(metric, call)(*batch(1, size))
        sizes.append(state_bytes(metric))
    assert max(sizes[20:]) <= max(sizes[:20]) < 150_000


@pytest.mark.parametrize("classes", [7, MANY_CLASSES])
@pytest.mark.parametrize("options", [{}, {"ignore_index": 3}, {"top_k": 5}])
def test_update_makes_no_host_sync(classes, options, pretend_cuda):
    metric = MeanClassAccuracy(classes, **options).to("cuda")
    batches = [batch(0, size, "cuda") for size in (5000, 5000, 9000)]
    if "top_k" in options:
        batches = [(torch.ones(1, classes, device="cuda").expand(len(target), -1), target) for _, target in batches[:2]]
    pretend_cuda.reset()
    for preds, target in batches:
        metric.update(preds, target)
    assert pretend_cuda.syncs == 0, pretend_cuda.sync_sites
    assert classes == MANY_CLASSES or state_bytes(metric) < 1000


@pytest.mark.parametrize("call", ["update", "forward"])
def test_many_classes_on_a_gpu_are_counted_in_rare_calls(call, pretend_cuda, monkeypatch):
    monkeypatch.setattr(counting, "_MIN_SAMPLES_PER_SYNC", 20_000)
    metric = MeanClassAccuracy(MANY_CLASSES).to("cuda")
    batches = [batch(seed, 5000, "cuda") for seed in range(9)]
    syncs = []
    for arguments in batches:
        pretend_cuda.reset()
        getattr(metric, call)(*arguments)
        syncs.append(pretend_cuda.syncs)
        assert state_bytes(metric) < 16 * 20_000
    usual = 0 if call == "update" else syncs[0]
    assert [number for number, count in enumerate(syncs) if count > usual] == [3, 7]
    assert results(metric) == expected(batches)


def hierarchy_of(variants):
    names = {"variant": [f"v{number}" for number in range(variants)], "family": list("abc"), "manufacturer": list("MN")}
    return Hierarchy(names, family_of=[number % 3 for number in range(variants)], manufacturer_of=[1, 0, 1])


@pytest.mark.parametrize("variants", [7, MANY_CLASSES])
def test_counted_hierarchy_levels_equal_plain_loops(variants, device, monkeypatch):
    monkeypatch.setattr(counting, "_MIN_SAMPLES_PER_SYNC", 9000)
    hierarchy = hierarchy_of(variants)
    metric, other = (HierarchyAccuracy(hierarchy).to(device) for _ in range(2))
    batches = [batch(seed, size, device) for seed, size in enumerate((5000, 5000, 9000, 9000, 30))]
    metric(*batches[0])
    metric(*batches[1])
    for arguments in batches[2:]:
        other.update(*arguments)
    metric.merge_state(other)
    assert state_bytes(metric) < 10_000
    for level, score in metric.compute().items():
        parents = torch.tensor([*hierarchy.parents("variant", level).tolist(), -1])  # -1 stays unclassified
        coarse = [(parents[preds.cpu()], parents[target.cpu()]) for preds, target in batches]
        assert score.item() == expected(coarse)[1]
        assert metric.report(level).unclassified == sum(int((preds < 0).sum()) for preds, _ in coarse)


def test_a_counted_hierarchy_breaks_ties_at_each_level_and_makes_no_host_sync(pretend_cuda):
    metric = HierarchyAccuracy(hierarchy_of(7)).to("cuda")
    scores = torch.tensor([0.0, 0, 1, 1, 1, 0, 0], device="cuda").expand(9000, -1)
    target = torch.full((9000,), 3, device="cuda")
    pretend_cuda.reset()
    metric.update(scores, target)
    assert pretend_cuda.syncs == 0, pretend_cuda.sync_sites
    assert not metric.target
    # The first of the equal variants is wrong, the first of their families is right, and the first maker is wrong.
    assert [score.item() for score in metric.compute().values()] == [0, 1, 0]
    metric.update(scores, target + 4)
    with pytest.raises(InputError, match="the target 7 is out of range"):
        metric.compute()


def test_a_released_hierarchy_state_without_ids_loads_whole_and_is_then_counted():
    states = torch.load(FOLDER / "metric_states.pt", weights_only=True)
    state = states["hierarchy_accuracy"] | {"ids": []}
    metric = HierarchyAccuracy(HIERARCHY)
    metric.load_state_dict(state)
    batches = [batch(0, 5000), batch(1, 5000)]
    for arguments in batches:
        metric.update(*arguments)
    stored = torch.cat(state["predicted"])[:, 0], torch.cat(state["target"])
    assert metric.compute()["variant"].item() == expected([stored, *batches])[1]
    assert not metric.target


@pytest.mark.parametrize("classes", [7, MANY_CLASSES])
def test_compute_on_cpu_counts_on_the_host(classes, cuda):
    metric = MeanClassAccuracy(classes, compute_on_cpu=True).to(cuda)
    batches = [batch(seed, size, cuda) for seed, size in enumerate((5000, 5000, 9000))]
    for preds, target in batches:
        metric.update(preds, target)
    assert results(metric) == expected(batches)
    assert all(part.is_cpu for part in metric.table + metric.pairs + metric.ranges)
    assert state_bytes(metric) < 2000


@pytest.mark.parametrize("classes", [7, MANY_CLASSES])
@pytest.mark.parametrize(("side", "value"), [(0, -2), (0, 5000), (1, -1), (1, 5000), (1, 2**62)])
def test_an_invalid_class_is_still_reported_after_it_was_counted(side, value, classes, device):
    columns = batch(0, 9000, device)
    columns[side][8500] = value
    metric = MeanClassAccuracy(classes).to(device)
    metric.update(*columns)
    metric.update(*batch(1, 9000, device))
    with pytest.raises(InputError, match=f"the {['predicted class', 'target'][side]} {value} is out of range"):
        metric.compute()


@pytest.mark.parametrize("ids_first", [False, True])
def test_ids_beside_counted_samples_are_refused(ids_first):
    metric = MeanClassAccuracy(7)
    calls = [batch(0, 9000), (*batch(0, 2), torch.arange(2))]
    for arguments in reversed(calls) if ids_first else calls:
        metric.update(*arguments)
    with pytest.raises(InputError, match="some batches"):
        metric.compute()


def test_samples_with_ids_still_count_once():
    metric = MeanClassAccuracy(7)
    for _ in range(2):
        metric.update(*batch(0, 9000), torch.arange(9000))
    assert results(metric) == expected([batch(0, 9000)])


def test_wrappers_and_a_state_that_was_taken():
    batches = [batch(seed, size) for seed, size in enumerate((9000, 5000, 5000, 9000, 5000, 5000))]
    ignored = {"all": None, "twin": None, "some": 3}
    collection = MetricCollection({name: MeanClassAccuracy(7, ignore_index=index) for name, index in ignored.items()})
    running = Running(MeanClassAccuracy(7), window=3)
    collection.update(*batch(0, 0))  # all states look alike now
    for number, arguments in enumerate(batches):
        (collection if number % 2 else collection.update)(*arguments)
        running.update(*arguments)
        if number == 0:
            table = collection["all"].metric_state["table"][0]
    assert {name: value.item() for name, value in collection.compute().items()} == {
        name: expected(batches, index)[1] for name, index in ignored.items()
    }
    assert running.compute().item() == expected(batches[3:])[1]
    assert table.sum() == 9000
    with pytest.raises(InputError, match="other settings"):
        collection["all"].merge_state(collection["some"])


def test_a_compiled_step_counts_too():
    metric = MeanClassAccuracy(7)
    torch.compiler.reset()
    step = torch.compile(lambda *arguments: metric.update(*arguments), backend="eager")
    batches = [batch(seed, size) for seed, size in enumerate((5000, 5000, 9000))]
    for arguments in batches:
        step(*arguments)
    assert results(metric) == expected(batches)


def test_a_released_state_without_ids_loads_whole_and_is_then_counted():
    state = torch.load(FOLDER / "metric_states.pt", weights_only=True)["mean_class_accuracy"] | {"ids": []}
    batches = [*zip(state["predicted"], state["target"], strict=True), batch(0, 5000), batch(1, 5000)]
    metric = MeanClassAccuracy(12, ignore_index=3)
    metric.load_state_dict(state)
    for arguments in batches[-2:]:
        metric.update(*arguments)
    assert results(metric) == expected(batches, 3)
    assert not metric.target
    with pytest.raises(InputError, match="other settings"):
        MeanClassAccuracy(12, top_k=2).load_state_dict(state)


SHARDS = [[], [9000, 30], [5]]  # no samples; counted and waiting ones; only waiting ones


def check_rank(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=len(SHARDS))
    for classes in (7, MANY_CLASSES):
        metric = MeanClassAccuracy(classes)
        for rounds in (1, 2):
            for size in SHARDS[rank]:
                metric.update(*batch(size + 1, size))
            everything = [batch(size + 1, size) for shard in SHARDS for size in shard] * rounds
            assert results(metric) == expected(everything)
            assert metric.report().to_dict()["images"] == 9035 * rounds
        if rank == 1:
            metric.update(torch.zeros(9000, dtype=torch.int64), torch.full((9000,), -5))
        with pytest.raises(InputError, match="the target -5"):
            metric.compute()
    leave_group()


def test_uneven_and_empty_ddp_ranks(tmp_path):
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), nprocs=len(SHARDS))
