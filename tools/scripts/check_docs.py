#!/usr/bin/env python3
"""Compiles the ```cpp blocks of Markdown files as one translation unit, for syntax alone. lint.sh calls it.

Each block is the body of a function, less its #include lines. tests/docs/surroundings.hpp declares the names
that blocks take for granted. Errors carry the page's own line numbers.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from tidy import ROOT, preprocessor_and_warning_flags

BLOCK = re.compile(r"^```cpp\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^#include .*", re.MULTILINE)


def translation_unit(pages: list[Path]) -> str:
    includes = [f'#include "{ROOT}/tests/docs/surroundings.hpp"']
    functions: list[str] = []
    for page in pages:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start(1)) + 1
            includes += [f'#line {line} "{page}"\n{include}' for include in INCLUDE.findall(block[1])]
            body = INCLUDE.sub("", block[1])
            functions.append(f'void block_{len(functions)}() {{\n#line {line} "{page}"\n{body}}}')
    return "\n".join(includes + functions) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("pages", type=Path, nargs="+")
    arguments = parser.parse_args()

    # Of Weft's own headers, a user has the public ones alone.
    flags, _ = preprocessor_and_warning_flags(arguments.build_dir)
    flags = [flag for flag in flags if not flag.startswith("-I") or flag.endswith("/include")]
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-pedantic-errors", "-fsyntax-only", *flags]
    source = translation_unit(arguments.pages)
    return subprocess.run([*command, "-xc++", "-"], input=source, text=True, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
