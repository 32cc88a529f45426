"""The result of one check, and how results are printed."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

Status = Literal["ok", "note", "fault"]
"""A note is worth knowing, but needs no action."""

_STATUS_WIDTH, _SUBJECT_WIDTH = 7, 18


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        status = self.status.upper() if self.status == "fault" else self.status
        lines = [*self.detail.splitlines(), *([f"Fix: {self.fix}"] if self.fix else [])]
        indent = "\n" + " " * (_STATUS_WIDTH + _SUBJECT_WIDTH + 1)
        return f"{status:{_STATUS_WIDTH}}{self.subject:{_SUBJECT_WIDTH}} {indent.join(lines)}"


def gist(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def faults_in(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "fault"]


def verdict(findings: Sequence[Finding]) -> str:
    subjects = list(dict.fromkeys(fault.subject for fault in faults_in(findings)))
    if len(subjects) > 1:
        return f"At fault: {', '.join(subjects)}. Mend the first, since it may cause the others."
    return f"At fault: {subjects[0]}." if subjects else "Nothing is at fault."


def as_text(findings: Sequence[Finding]) -> str:
    return "\n".join([*map(str, findings), "", verdict(findings)])


def as_json(findings: Sequence[Finding]) -> str:
    return json.dumps({"ok": not faults_in(findings), "findings": list(map(asdict, findings))}, indent=2)
