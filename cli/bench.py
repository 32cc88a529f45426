"""`tacit bench`."""

import argparse
import os
import re
from pathlib import Path

from ..errors import InputError


def _clip_size(text: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    width, height, frames = map(int, match.groups()) if match else (0, 0, 0)
    if width % 8 or height % 8 or frames % 4 != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHTxFRAMES with sides of 8n and 4n+1 frames")
    return width, height, frames


def add_arguments(parser: argparse.ArgumentParser) -> None:
    if not (Path(__file__).parents[1] / "benchmarks").is_dir():
        raise InputError(
            "This copy of Tacit has no benchmarks, since the ComfyUI Registry's archive leaves them out. "
            "Run `tacit bench` from a git clone."
        )
    from ..benchmarks.seeded.host_families import FAMILIES

    parser.add_argument(
        "suite", nargs="?",
        choices=["conv3d", "gemm", "decode", "encode", "budget", "winograd", "families", "popular", "geforce", "quick",
                 "writing", "diffusers"],
        help="default: all before quick, a short table for a bug report; encode, winograd, families and popular need "
        "ComfyUI",
    )  # fmt: skip
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument(
        "--size", type=_clip_size, action="append", metavar="WxHxF",
        help="a clip to decode; may be repeated; default: 832x480x81, 1280x720x81 and 1328x1328x1",
    )  # fmt: skip
    parser.add_argument(
        "--family", choices=list(FAMILIES), action="append", metavar="NAME",
        help="a VAE for the families suite; may be repeated; default: all of %(choices)s",
    )  # fmt: skip
    parser.add_argument(
        "--comfyui", type=Path, default=os.environ.get("COMFYUI_DIR") or None, metavar="DIR",
        help="the ComfyUI checkout to compare with; default: $COMFYUI_DIR",
    )  # fmt: skip


def run(args: argparse.Namespace) -> int:
    from ..benchmarks import budget, conv3d, decode, encode, families, geforce, gemm, popular, quick, winograd
    from ..benchmarks.harness.report import Report

    if args.suite not in (None, "decode") and args.size:
        raise InputError(f"--size is for the decode suite. The {args.suite} suite has its own shapes, so leave it out.")
    if args.suite not in (None, "families") and args.family:
        raise InputError(f"--family is for the families suite. Leave it out of the {args.suite} suite.")
    if (args.suite == "families" or args.family) and not args.comfyui:
        raise InputError("The families suite runs ComfyUI's own VAEs. Name a checkout with --comfyui DIR.")
    if args.suite in ("encode", "winograd", "popular") and not args.comfyui:
        raise InputError(f"The {args.suite} suite compares with ComfyUI's VAE. Name a checkout with --comfyui DIR.")
    report = Report(args.json)
    if args.suite in (None, "conv3d"):
        conv3d.run(report)
    if args.suite in (None, "gemm"):
        gemm.run(report, args.comfyui)
    if args.suite in (None, "decode"):
        decode.run(report, args.size, args.comfyui)
    if args.suite in (None, "encode") and args.comfyui:
        encode.run(report, args.comfyui)
    if args.suite in (None, "budget"):
        budget.run(report, args.comfyui)
    if args.suite in (None, "winograd") and args.comfyui:
        winograd.run(report, args.comfyui)
    if args.suite in (None, "families") and args.comfyui:
        families.run(report, args.comfyui, args.family)
    if args.suite in (None, "popular") and args.comfyui:
        popular.run(report, args.comfyui)
    if args.suite == "geforce" or (args.suite is None and geforce.can_run(report.device)):
        geforce.run(report)
    if args.suite == "quick":
        quick.run(report)
    if args.suite == "writing":
        from ..benchmarks import writing
        from . import main

        writing.run(report, main)
    if args.suite == "diffusers":
        from ..benchmarks import diffusers_vae

        diffusers_vae.run(report)
    return 0
