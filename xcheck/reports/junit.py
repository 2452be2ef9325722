"""Verdicts as JUnit XML, for a CI system's test tab. A view offers them through `cases(result)`."""

from collections.abc import Sequence
from xml.etree import ElementTree

from xcheck.reports.document import TestCase
from xcheck.reports.words import printable, printable_lines

# An inconclusive verdict is an error rather than a skip, which CI systems would show as green.
_ELEMENTS = {"fail": "failure", "inconclusive": "error", "error": "error", "waived": "skipped"}


def render(cases: Sequence[TestCase]) -> str:
    counts = {"tests": str(len(cases))}
    for attribute, element in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        counts[attribute] = str(sum(_ELEMENTS.get(case.status) == element for case in cases))
    # junit-10.xsd counts skipped cases in a suite alone.
    root = ElementTree.Element("testsuites", {key: counts[key] for key in ("tests", "failures", "errors")})
    suite = ElementTree.SubElement(root, "testsuite", {"name": "xcheck", **counts})
    for case in cases:
        node = ElementTree.SubElement(suite, "testcase", classname=printable(case.group), name=printable(case.name))
        if case.status in _ELEMENTS:
            problem = ElementTree.SubElement(node, _ELEMENTS[case.status], type=case.status)
            problem.set("message", printable(case.message))
            problem.text = printable_lines(case.details or case.message)
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True), "ascii")
