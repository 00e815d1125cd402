"""A state that does not fit says what changed. It stays small, and holds no path."""

import json

import pytest

import shardstream as ss

ITEMS = ss.from_items(range(100))


def state_of(ds):
    loader = ss.Loader(ds, workers=0)
    next(iter(loader))
    return json.loads(json.dumps(loader.state_dict()))


def refusal(state, ds):
    with pytest.raises(ss.UsageError) as caught:
        ss.Loader(ds, workers=0).load_state_dict(state)
    return str(caught.value)


def mixed(web=0.8, seed=0, **options):
    return ss.mix({"web": ITEMS, "code": ITEMS.shuffle(seed=seed)}, [web, 0.2], **options)


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        (ITEMS.shuffle(seed=41).batch(2), ITEMS.shuffle(seed=42).batch(3), "seed 41, now 42"),
        (ITEMS.shuffle(seed=1).filter(bool), ITEMS.shuffle().filter(bool), "seed 1, now 0"),
        (ITEMS.shuffle(), ITEMS.shuffle(reshuffle=False), "the settings of shuffle"),
        (ITEMS, ITEMS.shuffle(), "the stages from_items, now from_items.shuffle"),
        (ITEMS.take(5), ITEMS.take(6), "take(5), now take(6)"),
        (ITEMS, ss.from_items(range(1200)), "100 elements, now 1,200"),
        (ITEMS, ss.from_items(range(1, 101)), "the contents of from_items"),
        (mixed(), mixed(web=0.7), "the weights of `web` (0.8, now 0.7)"),
        (mixed(), mixed(seed=1), "in `code`, seed 0, now 1"),
        (mixed(length=50), mixed(), "the mix's length 50, now none"),
        (mixed(), ss.mix([ITEMS] * 3, [1] * 3), "2 sources, now 3"),
        (ss.concat([ITEMS, ITEMS]), ss.concat([ITEMS, ITEMS.skip(1)]), None),
    ],
)
def test_the_change_is_named(before, after, change):
    change = change or "in source 1, the stages from_items, now from_items.skip"
    assert f"What changed: {change}. " in refusal(state_of(before), after)


def test_a_corpus_that_has_grown(tmp_path):
    (folder := tmp_path / "secret-folder").mkdir()
    (folder / "secret-0.txt").write_text("line\n" * 10)
    state = state_of(ss.open(folder).shuffle())
    assert "secret" not in json.dumps(state)
    for number in 1, 2, 3:
        (folder / f"secret-{number}.txt").write_text("line\n" * 400)
    assert ": 3 files and 1,200 records more." in refusal(state, ss.open(folder).shuffle())


def test_one_of_a_thousand_sources_is_named_by_a_small_state():
    def wide(heavier=(), reseeded=None):
        sources = {f"s{n}": ITEMS.shuffle(seed=n + (n == reseeded)) for n in range(1000)}
        weights = [1 + (n in heavier) for n in range(1000)]
        return ss.mix(sources, weights, phases={0: weights[::-1]})

    state = state_of(wide())
    assert len(json.dumps(state)) < 1024
    assert {type(value) for value in state.values()} == {int, str}
    assert ": the weights of `s777`." in refusal(state, wide(heavier=[777]))
    assert ": the weights of several sources." in refusal(state, wide(heavier=[5, 6]))
    assert ": in `s31`, the data or order." in refusal(state, wide(reseeded=31))


@pytest.mark.parametrize("edit", [{"mix_position": 0}, {"phases": "x"}, {"outline": "[]"}])
def test_edited_notes_are_refused(edit):
    assert "damaged or edited" in refusal(state_of(mixed()) | edit, mixed())
