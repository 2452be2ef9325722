"""The ways in which a model's classes and those of ground truth may be numbered alike."""

from collections.abc import Iterator, Sequence

from xcheck.records.errors import InputError, counted, some
from xcheck.records.truth import UNLABELED, Truth

# COCO numbers 91 categories from 1, and annotates these 80.
_COCO_IDS = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))
Numbering = tuple[str | None, tuple[int, ...]]  # in words, and the model's class for each of the truth's ids


def numberings(truth: Truth, class_names: Sequence[str], class_count: int | None) -> list[Numbering]:
    """Those that give every class in these frames one of the model's, the plainest first."""
    shown = [truth.ids.index(index) for index in truth.shown]
    by_name = _by_name(truth, class_names)
    if all(by_name[place] != UNLABELED for place in shown):
        return [("by their names" if any(by_name[place] != truth.ids[place] for place in shown) else None, by_name)]
    limit = class_count or 2**31
    found = [
        (words, classes)
        for words, classes in _by_number(truth, class_count)
        if all(0 <= classes[place] < limit for place in shown)
    ]
    if not found:
        beyond = [index for index in truth.shown if index >= limit]
        raise InputError(
            f"The ground truth has the {'class' if len(beyond) == 1 else 'classes'} {some(map(str, beyond), 3)}, and "
            f"the model has {counted(limit, 'class')}, from 0. Give the ground truth of this model's classes, or name "
            "them with --classes as the ground truth does."
        )
    return found


def _by_name(truth: Truth, class_names: Sequence[str]) -> tuple[int, ...]:
    def folded(name: str) -> str:
        return name.casefold().replace("_", " ").strip()

    known = {folded(name): index for index, name in enumerate(class_names) if name}
    return tuple(known.get(folded(name), UNLABELED) for name in truth.names or [""] * len(truth.ids))


def _by_number(truth: Truth, class_count: int | None) -> Iterator[Numbering]:
    ids = truth.ids
    yield None, ids
    if set(ids) <= set(_COCO_IDS) and class_count in (None, len(_COCO_IDS)):
        yield "from COCO's 91 ids as the model's 80 classes", tuple(map(_COCO_IDS.index, ids))
    if ids[0] >= 1:
        yield "as counting from 1, where the model counts from 0", tuple(index - 1 for index in ids)
    if truth.names:
        yield "in the order of their ids", tuple(range(len(ids)))
    if ids[-1] < len(_COCO_IDS) and (class_count is None or class_count >= _COCO_IDS[-1]):
        for first in (0, 1):
            words = f"from COCO's 80 classes as the model's 91 ids, with person as {first}"
            yield words, tuple(_COCO_IDS[index] - 1 + first for index in ids)
    if ids[0] == 0 and (class_count is None or class_count == ids[-1] + 2):
        yield "as counting from 0, where the model counts from 1", tuple(index + 1 for index in ids)
