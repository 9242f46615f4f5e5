"""The JUnit report: a suite for each graph, with a test for each case and for each kind of finding."""

from xml.etree import ElementTree as xml

from rope_export.core.results import Report
from rope_export.reports.escaping import printable
from rope_export.reports.text import finding_line, number, remarks

OUTCOMES = {"failed": "failure", "not_run": "skipped", "error": "failure", "ignored": "skipped"}


def to_junit(report: Report) -> str:
    root, suites = xml.Element("testsuites", name="rope-export"), dict[str, xml.Element]()

    def add(title: str, name: str, outcome: str, message: str) -> None:
        if title not in suites:
            suites[title] = xml.SubElement(root, "testsuite", name=printable(title))
        test = xml.SubElement(suites[title], "testcase", classname=printable(title), name=printable(name))
        if outcome in OUTCOMES:
            xml.SubElement(test, OUTCOMES[outcome], message=printable(message))
        else:
            xml.SubElement(test, "system-out").text = printable(message)

    for case in report.cases:
        figures = f"error {number(case.error)}, budget {number(case.budget)}"
        add(case.subject.title, case.size, case.status, case.reason or figures)
    for found in report.findings:
        name = f"{found.code} at {found.node}" if found.node else found.code
        add(found.subject, name, found.severity, f"{finding_line(found)} {found.remedy}")
    add("rope-export", "verdict", "passed" if report.passed else "failed", " ".join(remarks(report)))
    for element in (root, *suites.values()):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(attribute, str(len(list(element.iter(tag)))))
    xml.indent(root)
    return xml.tostring(root, "unicode", xml_declaration=True) + "\n"
