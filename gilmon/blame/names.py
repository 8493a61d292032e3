"""Turns the symbol that a compiler or a binding generator made into the author's own name."""

import re

# csrc/unwind/modules.h has the same text.
UNKNOWN_CALLERS = "(unknown callers)"

RUST_SYMBOL = re.compile(r"\b_R[A-Z]\w+[\w.]*|\b_ZN[\w$.]+17h[0-9a-f]{16}E[\w.]*")
_PYO3_WRAPPER = re.compile(r"__py(?:method_(\w+)__|function_(\w+))$")
_INNERMOST_GENERICS = re.compile(r"(?<=[\w:])<[^<>]*>")
_INNERMOST_TYPE = re.compile(r"(?<![\w:])<([^<>]*)>")


def readable(symbol: str) -> str:
    return _rust(symbol) if RUST_SYMBOL.fullmatch(symbol) else _cython(symbol)


def is_pyo3_method(symbol: str) -> bool:
    """Takes a mangled symbol, since both of Rust's schemes keep a function's name as it is."""
    return re.search(r"\d_?__py(method|function)_", symbol) is not None


def _rust(symbol: str) -> str:
    """Turns <tokenizers::PyTokenizer>::__pymethod_encode__ into tokenizers::PyTokenizer::encode."""
    import multi_demangle  # The import is deferred because most programs have no Rust.

    name = multi_demangle.demangle_symbol(symbol)
    before = ""
    name = re.sub(r"->|&(mut )?|\*(const|mut) |dyn ", "", name)
    while name != before:
        before = name
        name = _INNERMOST_GENERICS.sub("", _without_impl(name))
        name = _INNERMOST_TYPE.sub(lambda found: found[1].partition(" as ")[0], name)
    parts = [part for part in name.split("::") if part and part != "_" and part[0] != "{"]
    return _PYO3_WRAPPER.sub(lambda found: found[1] or found[2], "::".join(parts))


def _without_impl(name: str) -> str:
    """Turns the older scheme's module::<impl Trait for Type>::method into module::Type::method."""
    return re.sub(r"::<impl (?:[^<>]* for )?(?:[^<>]*::)?([^<>]*)>", r"::\1", name)


def _cython(function: str) -> str:
    """Turns __pyx_pw_4h5py_3h5d_9DatasetID_3write into h5py.h5d.DatasetID.write."""
    prefix = re.match(r"(__pyx_fuse_[\d_]+?)?__pyx_(pw|pf|f|gb)_(?=[1-9])", function)
    if prefix is None:
        return function
    parts = []
    rest = function[prefix.end() :]
    while digits := re.match("[0-9]{1,3}", rest):
        end = digits.end() + int(digits[0])
        if rest[end : end + 1] != "_" or end + 1 == len(rest):
            break
        parts.append(rest[digits.end() : end])
        rest = rest[end + 1 :]
    return ".".join([*parts, rest.lstrip("0123456789")])
