"""Compilers' names for functions become their authors'."""

import re

import pytest

from gilmon.blame.instructions import instruction_of
from gilmon.blame.names import readable


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        (
            "_RNvMsE_NtCs84oBVal8Hga_10tokenizers9tokenizerNtB5_11PyTokenizer19___pymethod_encode__",
            "tokenizers::tokenizer::PyTokenizer::encode",
        ),
        (
            "_ZN4mill5grain1_35_$LT$impl$u20$mill..grain..Mill$GT$18__pymethod_grind__"
            "17h0123456789abcdefE.llvm.77",
            "mill::grain::Mill::grind",
        ),
        ("_ZN4mill17__pyfunction_sift17h0123456789abcdefE", "mill::sift"),
        (
            "_ZN61_$LT$mill..Sack$LT$T$GT$$u20$as$u20$core..ops..drop..Drop$GT$4drop"
            "17h0123456789abcdefE",
            "mill::Sack::drop",
        ),
        ("__pyx_pw_4h5py_3h5d_9DatasetID_3write", "h5py.h5d.DatasetID.write"),
        ("__pyx_fuse_0_1__pyx_pw_4mill_5grind", "mill.grind"),
        ("munmap", "munmap"),
    ],
)
def test_a_symbol(symbol, name):
    assert readable(symbol) == name


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("n = len(«tok.encode(text)».ids)", ("tok.encode", False)),
        ("«models[0].head.run(\n    x)»", ("head.run", False)),
        ("«a + f(x)»", ("", False)),
        ("«tree» = deepcopy(root)", ("", True)),
        ("del «tree»", ("", True)),
        ("for row in «cursor»:", ("", False)),
        ("«return f(x)»", (None, False)),
    ],
)
def test_an_instruction(line, meaning):
    assert instruction_of(*(part.encode() for part in re.split("[«»]", line))) == meaning
