"""Records what a release offers and what it saves, for test_compatibility.py. Given a git checkout of the release:

    python tests/support/releases.py CHECKOUT

That runs the checkout's own code, and writes tests/test_package/released/<its commit>/. Never edit such a folder.
Nothing here imports the pack at the top, since the recorder must load the release under that name first.
"""

import argparse
import contextlib
import importlib.util
import inspect
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import yaml
from safetensors.torch import load_file

RELEASED = Path(__file__).resolve().parents[1] / "test_package" / "released"

_PACK = "comfyui_tacit"
_DOCUMENTED_MODULES = ("demo", "demo.train", "benchmarks.charts", "benchmarks.video_memory")
# Their constructors take an internal object.
_MADE_BY_LOAD_VAE = ("Decoder", "Autoencoder")
# A flag's type is a private function, so it is known by which of these it takes.
_SAMPLE_WORDS = ("0", "-1", "16", "1.5", "30000/1001", "2GiB", "832x480x81", "word")
_VALUE_COUNTS = {None: (1, 1), "?": (0, 1), "*": (0, None), "+": (1, None), argparse.PARSER: (1, None)}
# With the examples, it uses each stock node of the built-in runner.
_PICTURE_GRAPH = """
tacit_workflow: 1
nodes:
  latent: {class_type: LoadLatent, inputs: {latent: demo.latent}}
  vae: {class_type: VAELoader, inputs: {vae_name: demo_vae.safetensors}}
  tacit: {class_type: TacitVAEDecode, inputs: {samples: [latent, LATENT], vae: [vae, VAE]}}
  stock: {class_type: VAEDecode, inputs: {samples: [latent, 0], vae: [vae, 0]}}
  pictures: {class_type: SaveImage, inputs: {images: [tacit, IMAGE]}}
  animation: {class_type: SaveAnimatedWEBP, inputs: {images: [stock, 0], method: default}}
"""


def _parameters(function):
    described = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = {}
            continue
        traits = {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            traits["position"] = position
        described[f"argument {position}" if parameter.kind is parameter.POSITIONAL_ONLY else name] = traits
    return described


def _exports(pack):
    for name in pack.__all__:
        value = getattr(pack, name)
        if not inspect.isclass(value):
            yield name, _parameters(value) if callable(value) else {}
            continue
        yield name, {f"base {base.__name__}": {} for base in value.__mro__ if base.__module__ == "builtins"}
        own = {key for base in value.__mro__ if base.__module__.startswith(_PACK) for key in vars(base)}
        for key in sorted(own):
            if not key.startswith("_") or (key == "__init__" and name not in _MADE_BY_LOAD_VAE):
                member = getattr(value, key)
                yield f"{name}.{key}", _parameters(member) if callable(member) else {}


class _Parsing(BaseException):
    """Stops a command before it does anything. No `except Exception` catches it."""


def _parser_of(run, target, *words):
    """The parser that a command builds, and the words that it is about to parse."""

    def stop(parser, args=None, namespace=None):
        raise _Parsing(parser, sys.argv[1:] if args is None else args)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        mock.patch.object(sys, "argv", [target, *words]),
        mock.patch.dict(os.environ, COMFYUI_DIR=""),  # It is a flag's default.
        # `tacit` sets up its whole process.
        mock.patch("signal.signal"),
        mock.patch("logging.basicConfig"),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)
        try:
            run(target, run_name="__main__")
        except _Parsing as stopped:
            return stopped.args
    raise AssertionError(f"{target} ran without reading its arguments")


def _sub_commands(parser):
    return next((action.choices for action in parser._actions if action.nargs == argparse.PARSER), {})


def _takes(action, word):
    try:
        (action.type or str)(word)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    return True


def _argument(action):
    traits = {"required": True} if action.required else {"default": action.default}
    traits["fewest"], traits["most"] = _VALUE_COUNTS.get(action.nargs, (action.nargs, action.nargs))
    if isinstance(action, argparse._AppendAction):
        traits["repeats"] = True
    if action.choices is not None:
        traits["choices"] = list(action.choices)
    elif refused := [word for word in _SAMPLE_WORDS if not _takes(action, word)]:
        traits["refuses"] = refused
    return traits


def _arguments(parser, words):
    if words:
        parser = _sub_commands(parser)[words[0]]
    # Any further word was put there by the command itself, as the demo does with its workflow.
    positionals = [action for action in parser._actions if not action.option_strings][len(words[1:]) :]
    flags = {flag: _argument(action) for action in parser._actions for flag in action.option_strings}
    return {f"argument {position}": _argument(action) for position, action in enumerate(positionals)} | flags


def _commands(pack):
    parser, words = _parser_of(runpy.run_module, _PACK)
    yield "tacit", _arguments(parser, words)
    for name in _sub_commands(parser):
        yield f"tacit {name}", _arguments(*_parser_of(runpy.run_module, _PACK, name))
    for name in _DOCUMENTED_MODULES:
        yield f"python -m {_PACK}.{name}", _arguments(*_parser_of(runpy.run_module, f"{_PACK}.{name}"))
    yield "install.py", _arguments(*_parser_of(runpy.run_path, str(Path(pack.__file__).with_name("install.py"))))


def _node_inputs(declared):
    inputs = {}
    for group in ("required", "optional"):
        for name, (kind, *rest) in declared.get(group, {}).items():
            options = rest[0] if rest else {}
            traits = {"position": len(inputs), "type": kind} | ({"required": True} if group == "required" else {})
            if not isinstance(kind, str):
                traits |= {"type": "COMBO", "choices": kind} | ({"default": kind[0]} if kind else {})
            traits |= {key: options[key] for key in ("default", "min", "max") if key in options}
            # Each of these shifts the values that a saved graph holds by position.
            traits["layout"] = [key for key in ("control_after_generate", "forceInput") if options.get(key)]
            inputs[name] = traits
    return inputs


def _node_keywords(node, inputs, hidden):
    """The host passes every input by name, so their order is free."""
    parameters = _parameters(getattr(node(), node.FUNCTION))
    taken = (inputs if "**" in parameters else {}) | parameters
    return {
        name: {key: traits[key] for key in ("required", "default") if key in traits}
        for name, traits in taken.items()
        if name not in ("*", "**", *hidden)
    }


def _nodes(pack):
    nodes = pack.NODE_CLASS_MAPPINGS
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(sys.modules, folder_paths=mock.Mock(get_input_directory=lambda: empty)),
    ):
        declared = {name: node.INPUT_TYPES() for name, node in nodes.items()}
    for name, node in nodes.items():
        inputs = _node_inputs(declared[name])
        yield f"{name} inputs", inputs
        yield f"{name} function", _node_keywords(node, inputs, declared[name].get("hidden", {}))
        # A YAML link may give an output's name.
        outputs = zip(node.RETURN_TYPES, getattr(node, "RETURN_NAMES", node.RETURN_TYPES), strict=True)
        members = {f"output {index}": {"type": kind, "name": label} for index, (kind, label) in enumerate(outputs)}
        members["FUNCTION"] = {"name": node.FUNCTION}
        yield name, members | ({"OUTPUT_NODE": {}} if getattr(node, "OUTPUT_NODE", False) else {})


def interface():
    """Of the loaded pack: for each function, command and node, the traits of each argument, flag, input or output."""
    pack = sys.modules[_PACK]
    return json.loads(json.dumps(dict([*_exports(pack), *_commands(pack), *_nodes(pack)]), default=str))


def _tacit(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = importlib.import_module(f"{_PACK}.cli").main([str(word) for word in words])
    if status:
        raise RuntimeError(err.getvalue())
    return out.getvalue()


def _save_files(checkout, folder, output):
    examples, latent = checkout / "workflows", folder / "demo.latent"
    [module] = checkout.glob("*/latent_file.py")  # It is not exported, and its folder differs between releases.
    crop = load_file(examples / latent.name)["latent_tensor"][:, :, :2, 8:10, 3:6]
    importlib.import_module(f"{_PACK}.{module.parent.name}.{module.stem}").save_latent(crop, latent)
    vae = examples / "demo_vae.safetensors"
    _tacit("decode", latent, "--vae", vae, "--device", "cpu", "-o", folder / "frames.safetensors")

    options = ("--input-dir", folder, "--models-dir", examples, "--output-dir", output, "--device", "cpu")
    graphs = folder / "graphs"
    for example in (*examples.rglob("*.json"), *examples.rglob("*.yaml")):
        copy = graphs / example.relative_to(examples)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(example, copy)
    (graphs / "picture.yaml").write_text(_PICTURE_GRAPH.lstrip())
    _tacit("run", graphs / "picture.yaml", *options)
    shutil.copy(min(output.glob("*.png")), graphs / "picture.png")

    converted = {}
    for path in sorted(graphs.rglob("*.*")):
        try:
            converted[path.relative_to(graphs).as_posix()] = json.loads(_tacit("run", path, "--dry-run", *options))
        except RuntimeError as error:
            if "the built-in runner has no such node" not in str(error):
                raise
            print(f"Left out {path.name}, which needs ComfyUI and its models.")
            path.unlink()
    return converted


def record(checkout):
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=checkout, text=True).strip()
    sys.dont_write_bytecode = True
    spec = importlib.util.spec_from_file_location(_PACK, checkout / "__init__.py")
    sys.modules[_PACK] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACK])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, commit)
        folder.mkdir()
        snapshots = {"interface": interface(), "converted": _save_files(checkout, folder, Path(scratch, "output"))}
        for name, snapshot in snapshots.items():
            text = yaml.safe_dump(snapshot, default_flow_style=None, sort_keys=False, width=200)
            (folder / f"{name}.yaml").write_text(text)
        print(f"Wrote {shutil.copytree(folder, RELEASED / commit)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, metavar="CHECKOUT")
    record(parser.parse_args().checkout.resolve())
