"""`tacit doctor`."""

import argparse

from ..doctor.examination import examine
from ..doctor.finding import as_json, faults_in, verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    findings = []
    for finding in examine():
        findings.append(finding)
        if not args.json:
            # If a library crashes Python, the last line shows how far the checks got.
            print(finding, flush=True)
    print(as_json(findings) if args.json else f"\n{verdict(findings)}")
    return 1 if faults_in(findings) else 0
