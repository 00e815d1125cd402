"""Pipelines that do what is documented and not what was meant get a warning; the rest get none."""

import io

import pytest

import shardstream as ss

pytestmark = pytest.mark.filterwarnings("error")

NUMBERS, OTHER = ss.from_items(range(100)), ss.from_items([-1])


def epochs(ds, count=3, **options):
    loader = ss.Loader(ds, workers=0, **options)
    return [element for _ in range(count) for element in loader]


def phase(source):
    return ss.mix([source, ss.from_items([-len(repr(source))])], [3, 1], length=40)


def test_two_mixes_of_one_source_warn_and_the_remedy_works():
    source = NUMBERS.shuffle(seed=0)
    with pytest.warns(ss.ShardstreamWarning, match=r"repeat\(\)\.skip\(30\)"):
        ss.concat([phase(source), phase(NUMBERS.shuffle(seed=0)).map(int)])
    drawn = [n for n in ss.concat([phase(source), phase(source.repeat().skip(30))]) if n >= 0]
    assert len(set(drawn)) == len(drawn) == 60


def test_parts_of_one_mix_do_not_warn():
    mixed = phase(NUMBERS)
    assert list(ss.concat([mixed.take(10), mixed.skip(10)])) == list(mixed)


@pytest.mark.parametrize("repeated", [False, True])
def test_a_mix_that_never_reaches_much_of_a_source_warns(repeated):
    mixed = ss.mix([NUMBERS, OTHER], [1, 1], length=20)
    with pytest.warns(ss.ShardstreamWarning, match="same 10 of the 100 .* shuffle"):
        epochs(mixed.repeat(2), 1) if repeated else epochs(mixed)


def test_a_mix_that_reaches_its_sources_does_not_warn():
    assert len(epochs(ss.mix([NUMBERS, OTHER], [1, 1], length=20), 1)) == 20
    assert len(set(epochs(ss.mix([NUMBERS.take(10), OTHER], [1, 1], length=20)))) == 11
    assert len(set(epochs(ss.mix([NUMBERS.shuffle(), OTHER], [1, 1], length=20)))) > 20


@pytest.mark.parametrize(
    ("ds", "world", "remedy"),
    [
        (NUMBERS.batch(40, drop_last=True), 3, "drop_last=False"),
        (NUMBERS.filter(bool).batch(100, drop_last=True), 1, "drop_last=False"),
        (NUMBERS.take(2).batch(40), 3, "remainder='pad'"),
    ],
)
def test_an_epoch_of_no_steps_warns(ds, world, remedy):
    with pytest.warns(ss.ShardstreamWarning, match=remedy):
        assert not epochs(ds, rank=0, world_size=world)


def test_an_empty_dataset_or_a_finished_epoch_does_not_warn():
    assert not epochs(NUMBERS.take(0).batch(4, drop_last=True))
    loader = ss.Loader(NUMBERS.batch(50, drop_last=True), workers=0)
    loader.seek(2)
    assert not list(loader)


@pytest.mark.parametrize("length", [None, 200])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_spent_iterator_raises(length, wrapped):
    once = iter(range(200))
    ds = ss.from_generator(lambda: (n for n in once) if wrapped else once, length)
    assert list(ds) == list(range(200))
    with pytest.raises(ss.UsageError, match="read before"):
        list(ds)


def test_an_iterator_that_was_peeked_at_raises():
    once = (n for n in range(5000))
    ds = ss.from_generator(lambda: once)
    assert next(iter(ds)) == 0
    with pytest.raises(ss.UsageError, match="read before"):
        list(ds)


def test_a_rewound_file_and_an_empty_generator_are_fine():
    file = io.StringIO("a\nb\n")
    assert epochs(ss.from_generator(lambda: (file.seek(0), file)[1]), 2) == ["a\n", "b\n"] * 2
    assert not epochs(ss.from_generator(list))
