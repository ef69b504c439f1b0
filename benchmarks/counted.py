"""Which programs were last counted for the TPU, for machines that cannot install its compiler.

The compiler is pinned, so a program that has not changed moves the bytes that it did.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

RECORD = Path(__file__).with_name("counted_for_v5e.json")


def fingerprint(programs: Iterable[Any], limit: Any) -> str:
    """Of traced programs, as the TPU's compiler gets them, and of the limit that they must meet."""
    digest = hashlib.sha256(f"{jax.__version__} {limit}".encode())
    for program in programs:
        text = program.lower(lowering_platforms=("tpu",)).as_text()
        # Renaming a function is no change.
        for number, name in enumerate(re.findall(r"func\.func private (@[^(]+\()", text)):
            text = text.replace(name, f"@{number}(")
        digest.update(text.encode())
    return digest.hexdigest()[:16]


def write(fingerprints: dict[str, str], record: Path = RECORD) -> None:
    record.write_text(json.dumps(fingerprints, indent=2) + "\n")


def not_counted(fingerprints: dict[str, str], record: Path = RECORD) -> list[str]:
    """The cases that are new, or have changed."""
    counted = json.loads(record.read_text())
    return [name for name, value in fingerprints.items() if counted.get(name) != value]
