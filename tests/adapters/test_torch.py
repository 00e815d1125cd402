import pickle
import subprocess
import sys
from collections import OrderedDict, namedtuple
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import shardstream as ss
from tests.support.training import examples, planned, without_length

torch = pytest.importorskip("torch")
adapter = pytest.importorskip("shardstream.torch")
tensors = pytest.importorskip("shardstream.adapters.tensors")
Loader = adapter.Loader


def converted(value, **options):
    (batch,) = Loader(ss.from_items([0]).map(lambda _: value), workers=0, **options)
    return batch


def test_no_framework_is_imported_unless_asked_for():
    code = "import sys, shardstream; print({'torch', 'keras', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("workers", [0, 2])
def test_the_batches_are_the_plain_loaders(workers):
    ds = examples(22).shuffle().batch(4)
    with Loader(ds, workers=workers) as loader:
        batches = [batch for _ in range(2) for batch in loader]
    assert [batch["ids"].tolist() for batch in batches] == planned(ds, 2)
    assert [field.dtype for field in batches[0].values()] == [torch.int64, *[torch.float32] * 2]


def test_a_loop_written_for_a_distributed_sampler():
    ds = examples(6).shuffle().batch(3)
    loader = pickle.loads(pickle.dumps(Loader(ds)))
    loader.sampler.set_epoch(2)
    assert [batch["ids"].tolist() for batch in loader] == planned(ds, 3)[4:]


@pytest.mark.parametrize("dtype", list("?bBhHiIlLqQefdFD"))
def test_a_tensor_shares_its_arrays_memory(dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype)
    tensor = tensors.as_tensor(array[:, ::2])
    assert tensor.data_ptr() == array.ctypes.data
    np.testing.assert_array_equal(tensor.numpy(), array[:, ::2], strict=True)


def test_a_large_batch_stays_in_the_workers_shared_memory():
    ds = ss.from_items(range(2)).map(lambda n: np.full(1 << 20, n, np.float32)).batch(2)
    with Loader(ds, workers=1) as loader:
        (batch,) = loader
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:shardstream" in line]
    assert any(int(start, 16) <= batch.data_ptr() < int(stop, 16) for start, stop in spans)
    assert batch.sum(dim=1).tolist() == [0, 1 << 20]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.arange(3, dtype=">i4"),
        np.arange(3)[::-1],
        np.frombuffer(bytes([0, 1, 2]), np.uint8),
        np.array([(1, 5), (2, 6)], "i4,i1")["f0"],
        np.array(7),
        np.empty((0, 3)),
    ],
    ids=["big-endian", "reversed", "read-only", "unaligned", "0-d", "empty"],
)
def test_arrays_that_torch_cannot_share_are_converted_too(array):
    tensor = tensors.as_tensor(array)
    assert (tensor.shape, tensor.tolist()) == (array.shape, array.tolist())


@pytest.mark.parametrize("dtype", ["U3", "S3", "O", "M8[s]", "m8[s]", "i4,f4", "V4"])
def test_dtypes_that_torch_lacks_stay_arrays(dtype):
    array = np.zeros(2, dtype)
    np.testing.assert_array_equal(converted({"a": array}, device="cpu")["a"], array, strict=True)


def test_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    tensor = converted(np.array([1.5, -2], bfloat16))
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1.5, -2])


def test_the_structure_is_kept_and_the_source_is_not_changed():
    pair = namedtuple("Pair", "left right")
    value = OrderedDict(pair=pair(np.ones(2), "a"), rows=[np.ones(1), None], names=["a", "b"])
    batch = converted(value, device="meta")
    assert (type(batch), type(batch["pair"])) == (OrderedDict, pair)
    assert batch["pair"].left.is_meta
    assert batch["rows"][0].is_meta
    assert (batch["pair"].right, batch["rows"][1], batch["names"]) == ("a", None, ["a", "b"])
    assert isinstance(value["rows"][0], np.ndarray)


def test_ragged():
    lists = [[1], [], [2, 3], [4, 5, 6]]
    (rows,) = Loader(ss.from_items(lists).batch(4, ragged=True))
    assert isinstance(rows, ss.Ragged)
    assert all(map(torch.is_tensor, [rows.values, rows.offsets, rows[-1], *rows, rows[1:].values]))
    assert (rows.tolist(), rows.lengths.tolist()) == (lists, [1, 0, 2, 3])
    assert rows[::-2].tolist() == lists[::-2]
    assert rows[rows.lengths > 1].tolist() == rows[[2, 3]].tolist() == lists[2:]
    assert rows.to("meta").values.is_meta
    assert pickle.loads(pickle.dumps(rows)).tolist() == lists


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for CUDA on the CPU, and logs what each batch's `ids` go through, in order."""
    log, streams = [], ["compute"]

    @contextmanager
    def on(_):
        streams.append("copier")
        yield
        streams.pop()

    def logging(action):
        def method(tensor, *_, **options):
            log.append((action, int(tensor.flatten()[0]), streams[-1], *options.items()))
            return tensor

        return method

    copier = SimpleNamespace(record_event=lambda: log[-1][1])
    compute = SimpleNamespace(wait_event=lambda event: log.append(("wait", event)))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: copier)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: compute)
    for action in "pin_memory", "to", "record_stream":
        monkeypatch.setattr(torch.Tensor, action, logging(action))
    return log


def test_the_next_copy_begins_before_a_batch_is_handed_over(cuda):
    for batch in Loader(examples(2).select("ids").batch(1), device="cuda"):
        cuda.append(("step", int(batch["ids"])))

    def sent(n):
        return [("pin_memory", n, "copier"), ("to", n, "copier", ("non_blocking", True))]

    def used(n):
        return [("wait", n), ("record_stream", n, "compute"), ("step", n)]

    assert cuda == sent(0) + sent(1) + used(0) + used(1)


@pytest.mark.parametrize("form", [lambda ds: ds, without_length], ids=["known", "unknown"])
def test_a_staged_batch_is_not_in_the_state(cuda, form):
    ds = form(examples(14).shuffle()).batch(4)
    staged, plain = Loader(ds, workers=0, device="cuda"), ss.Loader(ds, workers=0)
    for _ in range(2):
        for batch, expected in zip(staged, plain, strict=True):
            assert batch["ids"].tolist() == expected["ids"].tolist()
            assert staged.state_dict() == plain.state_dict()


def test_an_error_in_the_staged_batch_comes_after_the_one_before(cuda):
    def batches():
        yield from ({"ids": np.array([n])} for n in range(2))
        raise OSError("no more")

    loader = Loader(ss.from_generator(batches), workers=0, device="cuda")
    steps = iter(loader)
    assert [int(next(steps)["ids"]) for _ in range(2)] == [0, 1]
    with pytest.raises(OSError, match="no more"):
        next(steps)
    assert loader.step == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_on_a_gpu():
    ds = examples(1000).shuffle().batch(8)
    batches = list(Loader(ds, device="cuda"))
    assert all(field.is_cuda for batch in batches for field in batch.values())
    assert [batch["ids"].tolist() for batch in batches] == planned(ds, 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_map_style_dataset_gives_what_a_dataloader_does(workers):
    data = torch.utils.data
    pairs = data.TensorDataset(torch.rand(10, 3), torch.arange(10))
    dataset = data.Subset(pairs, [9, 2, 4, 7, 0, 1, 3])
    with Loader(ss.from_items(dataset).batch(3), workers=workers) as loader:
        torch.testing.assert_close(list(loader), list(data.DataLoader(dataset, 3)), rtol=0, atol=0)


def test_the_trainer_forks_while_it_holds_batches():
    size = 1 << 18
    ds = ss.from_items(range(60)).map(lambda n: np.full(size, n, np.int32)).batch(1)

    def intact(batches):
        return all(bool((batch == n).all()) for n, batch in enumerate(batches))

    with Loader(ds, workers=2) as loader:
        ours = iter(loader)
        held = [next(ours) for _ in range(4)]

        class Checks(torch.utils.data.Dataset):
            """Run in the forks, which still hold all four when the trainer has let two go."""

            def __getitem__(self, index):
                return index, intact(held)

        theirs = torch.utils.data.DataLoader(
            Checks(), None, sampler=range(56), num_workers=2, multiprocessing_context="fork"
        )
        forked = iter(theirs)
        del held[2:]
        for n, (batch, check) in enumerate(zip(ours, forked, strict=True)):
            assert bool((batch == n + 4).all())
            assert check == [n, True]
        assert list(forked) == []
        assert intact(held)
        assert intact(loader)
        assert (loader.epoch, loader.stats().restarts) == (2, 0)
