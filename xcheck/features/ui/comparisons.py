"""The pages on two experiments: their frames, and their ops. No model or hook runs for them."""

import dataclasses

from xcheck.features.compare.compare import compare
from xcheck.features.illustrate.page import illustrate
from xcheck.features.profile.profile import profile
from xcheck.features.ui.visit import Visit
from xcheck.records.errors import InputError, quietly
from xcheck.records.experiment import Experiment
from xcheck.records.timing import DOCUMENT_KIND
from xcheck.reports import page_of
from xcheck.reports.document import Commands, Paragraph
from xcheck.reports.html.blocks import FormField, Links, Page, PageForm, PageLink, Part

_FRAMES, _STATIC_FRAMES = 120, 40


def compare_page(visit: Visit) -> Page:
    a, b = _sides(visit)
    shown = _STATIC_FRAMES if visit.is_static else _FRAMES
    with quietly():
        result = compare(a, b, delta=_delta(visit), show=shown, repo=visit.store.path)
        page = page_of(illustrate(result, rerun=False))
    headline, *others = page.parts
    parts: list[Part] = [headline]
    for saved in [saved for saved in b.verdicts if saved.reference_id == a.id][-1:]:
        if saved.verdict != result.verdict:
            said = f"Its saved verdict, from `xcheck {saved.command}`, is {saved.verdict}."
            parts.append(Paragraph(f"This page holds each frame to a plain tolerance. {said}"))
    parts += [Links(_links(visit, a, b)), *others]
    if not visit.is_static and "delta" in result.tolerances:
        fields = [FormField("a", a.id), FormField("b", b.id)]
        fields.append(FormField("delta", visit.optional("delta"), "Another --delta", "0.05"))
        place = next(place for place, part in reversed(list(enumerate(parts))) if isinstance(part, Commands))
        parts.insert(place, PageForm(visit.address("compare") or "", fields, "Compare again"))
    return dataclasses.replace(page, parts=parts)


def profile_page(visit: Visit) -> Page:
    a, b = _sides(visit)
    with quietly():
        page = page_of(profile(a, b, repo=visit.store.path))
    return dataclasses.replace(page, parts=[page.parts[0], Links(_links(visit, a, b)[:2]), *page.parts[1:]])


def have_profiles(visit: Visit, *identifiers: str) -> bool:
    return visit.store.attachments(DOCUMENT_KIND, identifiers).keys() == set(identifiers)


def _sides(visit: Visit) -> tuple[Experiment, Experiment]:
    return visit.store.find(visit.required("a")), visit.store.find(visit.required("b"))


def _delta(visit: Visit) -> float | None:
    try:
        return float(visit.optional("delta")) if visit.optional("delta") else None
    except ValueError:
        raise InputError(f"The delta must be a number, such as 0.05, not {visit.optional('delta')}.") from None


def _links(visit: Visit, a: Experiment, b: Experiment) -> list[PageLink]:
    links = [visit.link(f"{name}: {side.label}", "experiment", id=side.id) for name, side in zip("AB", (a, b))]
    return links + ([visit.link("Time per op", "profile", a=a.id, b=b.id)] if have_profiles(visit, a.id, b.id) else [])
