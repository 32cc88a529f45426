"""Compiling with an NVRTC other than the one that CuPy has loaded."""

import ctypes
import functools


@functools.cache
def _library(path):
    # NVRTC looks for its builtins by name, and finds them only if they are loaded already.
    for builtins in path.parent.glob("*nvrtc-builtins*"):
        if ".alt" not in builtins.name:
            ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def _strings(texts):
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_with(library, variant):
    """The cubin and the PTX."""
    nvrtc, program, headers = _library(library), ctypes.c_void_p(), variant.headers

    def result(kind):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    source = variant.source.encode()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, None, len(headers), _strings(headers.values()), _strings(headers)
    )
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(variant.options), _strings(variant.options))
        assert status == 0, result("ProgramLog").decode()
        return result("CUBIN"), result("PTX").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
