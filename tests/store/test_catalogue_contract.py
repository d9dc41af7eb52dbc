"""Reading, editing, filtering and grouping, against a plain dict."""

import dataclasses
import itertools
import operator

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from sdk import InputError, Retriever
from sdk.retrieval import catalogue, grouping, ranking
from sdk.store import reader
from sdk.store.store import Store
from tests.store.made_up import features, to_format_1, write

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("ignore::UserWarning")]

FOLDERS = ["/gone/a", "/gone/a/a", "/gone/ab"]
IDS = st.sampled_from([f"{folder}/{name}.jpg" for folder in FOLDERS for name in "xyé"] + ["sku"])
NUMBERS = st.sampled_from([-1.5, 0, 2, 2.5, 3, 2**60, 2**60 + 1])
TEXTS = st.sampled_from(["", "2026-01-05", "2026-1", "2027-01-01", "north", "é"])
SCALARS = NUMBERS | TEXTS | st.sampled_from([True, None])
METADATA = st.dictionaries(st.sampled_from("pq"), SCALARS | st.lists(SCALARS, max_size=2))
ORDER = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
RANGES = st.one_of(
    st.dictionaries(st.sampled_from([*ORDER, "ne"]), bounds, max_size=3).map(
        lambda drawn: drawn or {"ne": 0}
    )
    for bounds in (NUMBERS, TEXTS)
)
CHOICES = SCALARS | st.lists(SCALARS, max_size=3)
WHERE = st.dictionaries(
    st.sampled_from("pq"), CHOICES | RANGES | st.fixed_dictionaries({"ne": CHOICES})
)


def listed(value):
    return value if isinstance(value, list) else [value]


def values(metadata, key):
    """Each with whether it is a boolean, since True == 1 in Python."""
    return {(x, isinstance(x, bool)) for x in listed(metadata.get(key, []))}


def passes(metadata, where):
    def meets(key, condition):
        have = values(metadata, key)
        if not isinstance(condition, dict):
            return have & values({key: condition}, key)
        bounds = {name: bound for name, bound in condition.items() if name != "ne"}
        kind = str if isinstance(next(iter(bounds.values()), 0), str) else int | float
        comparable = [x for x, is_bool in have if isinstance(x, kind) and not is_bool]
        within = any(all(ORDER[name](x, b) for name, b in bounds.items()) for x in comparable)
        return (within or not bounds) and not have & values(condition, "ne")

    return all(meets(*pair) for pair in where.items())


def file_write(image_id, seed, metadata):
    made = write(image_id, seed, metadata)
    path = image_id if image_id.startswith("/") else None
    return dataclasses.replace(made, origin=dataclasses.replace(made.origin, path=path))


class CatalogueMachine(RuleBasedStateMachine):
    def __init__(self, new_location, model, migrated):
        super().__init__()
        self.new_location, self.seeds = new_location, itertools.count(1)
        Retriever(location := new_location(), model).close()
        self.store, self.expected = Store(location), {}
        self.add([(f"/gone/a/{n}.jpg", {"p": n % 3, "q": "north"}) for n in range(5)])
        if migrated:
            with Retriever(to_format_1(location), read_only=True) as old:
                assert old.count({"p": {"gte": 1}}) == 3 and old.check() == []
        self.retriever = Retriever(location)

    def matching(self, where):
        return sorted(
            (i for i, (_, metadata) in self.expected.items() if passes(metadata, where)),
            key=str.encode,
        )

    @rule(images=st.tuples(*[st.tuples(IDS, METADATA)] * 3))
    def add(self, images):
        for image_id, metadata in images:
            self.expected[image_id] = next(self.seeds), metadata or {"other": 1}
        self.store.write(file_write(i, *self.expected[i]) for i, _ in images)

    @rule(image_id=IDS, metadata=METADATA, remove=st.sampled_from(["", "p"]))
    def update(self, image_id, metadata, remove):
        if image_id not in self.expected:
            with pytest.raises(InputError, match="not in the store"):
                self.retriever.update(image_id, metadata)
            return
        self.retriever.update(image_id, metadata, remove=list(remove))
        seed, old = self.expected[image_id]
        self.expected[image_id] = seed, {k: v for k, v in old.items() if k != remove} | metadata

    @rule(image_id=IDS)
    def get(self, image_id):
        item, (seed, metadata) = self.retriever.get(image_id), self.expected.get(image_id, (0, 0))
        assert (item is None) == (not seed) == (image_id not in self.retriever)
        if item:
            assert (item.id, item.metadata, item.size) == (image_id, metadata, (640, 480))
            assert item.path == (None if image_id == "sku" else image_id)
            assert np.allclose(item.vector, features(seed).vector, atol=1e-3)

    @rule(where=WHERE)
    def list_and_count(self, where):
        assert [item.id for item in self.retriever.items(where)] == self.matching(where)
        assert self.retriever.count(where) == len(self.matching(where))

    @rule(where=WHERE)
    def remove_matching(self, where):
        gone = self.matching(where)
        try:
            assert self.retriever.remove(where=where) == len(gone)
        except InputError:
            assert not where or any(isinstance(c, dict) and "ne" in c for c in where.values())
            return
        self.expected = {i: entry for i, entry in self.expected.items() if i not in gone}

    @rule(old=st.sampled_from(FOLDERS), new=st.sampled_from(FOLDERS))
    def move(self, old, new):
        moved = {i: new + i[len(old) :] for i in self.expected if i.startswith(f"{old}/")}
        if set(moved.values()) & (set(self.expected) - set(moved)):
            with pytest.raises(InputError, match="nothing was moved"):
                self.retriever.move(old, new)
            return
        assert self.retriever.move(old, new) == len(moved)
        self.expected = {moved.get(i, i): entry for i, entry in self.expected.items()}

    @rule(where=WHERE, k=st.sampled_from([1, 3, 99]), key=st.sampled_from("pq"))
    def similar(self, where, k, key):
        for image_id in list(self.expected)[:1]:
            ranked = [hit.id for hit in self.retriever.similar(image_id, 99, where=where)]
            assert set(ranked) == set(self.matching(where)) - {image_id}
            best, seen = [], set()
            for other in ranked:
                if not (groups := values(self.expected[other][1], key)) & seen:
                    best, seen = [*best, other], seen | groups
            grouped = self.retriever.similar(image_id, k, where=where, group_by=key)
            assert [hit.id for hit in grouped] == best[:k]

    def teardown(self):
        self.retriever.backup(copy := self.new_location())
        with self.retriever, self.store, Retriever(copy, read_only=True) as restored:
            for each in (self.retriever, restored):
                found = {item.id: item.metadata for item in each.items()}
                assert found == {i: metadata for i, (_, metadata) in self.expected.items()}
                assert each.check() == []


@pytest.mark.parametrize("migrated", [False, True], ids=["new", "migrated"])
def test_any_sequence_of_calls_gives_what_a_dict_does(new_location, tiny, migrated, monkeypatch):
    monkeypatch.setattr(catalogue, "_PAGE", 3)
    monkeypatch.setattr(reader, "MAX_EXACT_ROWS", 2)
    limits = settings(max_examples=6, stateful_step_count=40)
    run_state_machine_as_test(
        lambda: CatalogueMachine(new_location, tiny, migrated), settings=limits
    )


def test_a_large_group_does_not_hide_the_others(new_location, tiny, monkeypatch):
    monkeypatch.setattr(ranking, "SHORTLIST_SIZE", 4)
    monkeypatch.setattr(grouping, "_HITS_PER_GROUP", 1)
    with Retriever(location := new_location(), tiny) as retriever, Store(location) as store:
        store.write(write(str(n), n, {"sku": n if n > 116 else 0}) for n in range(120))
        hits = retriever.similar("0", 5, group_by="sku")
    assert sorted(hit.metadata["sku"] for hit in hits) == [0, 117, 118, 119]
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_items_stream_once_each_while_others_write(new_location, tiny, monkeypatch):
    monkeypatch.setattr(catalogue, "_PAGE", 4)
    with Retriever(location := new_location(), tiny) as retriever, Store(location) as store:
        store.write(write(name, 1) for name in "abcdefghijkl")
        seen = []
        for item in retriever.items():
            seen.append(item.id)
            store.write([write(item.id, 2), write("k", 3)])
            store.remove(["j"])
    assert "".join(seen) == "abcdefghikl"


def test_two_stores_behind_one_pool_stay_apart(new_location, tiny):
    with Retriever(new_location(), tiny) as one, Retriever(new_location(), tiny) as other:
        for retriever, name in ((other, "secret"), (one, "item")):
            retriever.add({name: np.zeros((8, 8, 3), np.uint8)})
        for _ in range(3):
            assert [item.id for item in one.items()] == ["item"] and not one.remove("secret")
            assert [item.id for item in other.items()] == ["secret"]


def test_a_filter_may_have_many_keys(new_location, tiny):
    keys = {f"key {n}": n for n in range(200)}
    with Retriever(location := new_location(), tiny) as retriever, Store(location) as store:
        store.write([write("a", 1, keys), write("b", 2, keys), write("c", 3, keys | {"key 9": 0})])
        assert [hit.id for hit in retriever.similar("a", where=keys)] == ["b"]
