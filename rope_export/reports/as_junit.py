"""The JUnit report: a suite for each graph, with a test for each case and for each kind of finding."""

from collections import Counter
from xml.etree import ElementTree as xml

from rope_export.reports.cases import scientific
from rope_export.reports.escaping import printable
from rope_export.reports.findings import finding_line
from rope_export.reports.remarks import remarks
from rope_export.reports.summary import evidence_rows, last_line
from rope_export.verdict.results import Report

OUTCOMES = {"failed": "failure", "not_run": "skipped", "error": "failure", "ignored": "skipped"}


def to_junit(report: Report) -> str:
    root = xml.Element("testsuites", name="rope-export")
    suites = dict[str, xml.Element]()

    counts = Counter[tuple[str, str]]()

    def add(title: str, name: str, outcome: str, message: str) -> None:
        title, name, message = map(printable, (title, name, message))
        if title not in suites:
            suites[title] = xml.SubElement(root, "testsuite", name=title)
        # GitLab shows only the first test of a name, and a failure's body but not its message.
        counts[title, name] += 1
        name = name if counts[title, name] == 1 else f"{name} ({counts[title, name]})"
        test = xml.SubElement(suites[title], "testcase", classname=title, name=name)
        if outcome in OUTCOMES:
            xml.SubElement(test, OUTCOMES[outcome], message=message).text = message
        else:
            xml.SubElement(test, "system-out").text = message

    for case in report.cases:
        figures = f"error {scientific(case.error)}, budget {scientific(case.budget)}"
        name = case.size if case.subject.provider == "cpu" else f"{case.size} on {case.subject.provider}"
        add(case.subject.title, name, case.status, case.reason or figures)
    for found in report.findings:
        name = f"{found.code} at {found.node}" if found.node else found.code
        add(found.subject, name, found.severity, f"{finding_line(found)} {found.remedy}")
    evidence = [f"{row.what}: {row.result}, {row.detail}." for row in evidence_rows(report) if row.detail]
    summary = " ".join([last_line(report), *evidence, *remarks(report)])
    add("rope-export", "verdict", "passed" if report.passed else "failed", summary)

    for element in (root, *suites.values()):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(attribute, str(len(list(element.iter(tag)))))
    xml.indent(root)
    return xml.tostring(root, "unicode", xml_declaration=True) + "\n"
