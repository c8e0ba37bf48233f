"""Check operator schemas against a baseline, by torch's own compatibility rules.

An operator of torch's may not gain an argument at all: the extension reads arguments by position, and would ignore it.

Exits with 0 when they are compatible, 1 on a break and 2 on unreadable input.
"""

import argparse
import importlib
import re
import sys
import tomllib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias

import torch

_HERE = Path(__file__).resolve().parent
_NAMESPACE = "mkldnn_ext::"
_ENTRY_TYPES = {"operator": str, "old": str, "new": str, "reason": str, "expires": date}

# torch's type stubs leave out most of FunctionSchema and Argument.
_C: Any = torch._C
_Schema: TypeAlias = Any
_Argument: TypeAlias = Any


class _InputError(Exception):
    """Input that cannot be read. The message starts with its place."""


@dataclass(frozen=True)
class _Entry:
    """An allowlist entry. The schemas are as torch prints them; `new` is empty for a removal."""

    where: str
    operator: str
    old: str
    new: str
    reason: str
    expires: date


def _operator(schema: _Schema) -> str:
    return f"{schema.name}.{schema.overload_name}" if schema.overload_name else str(schema.name)


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise _InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _InputError(f"{path}:{line}: not UTF-8 text") from error


def _parse(text: str, where: str) -> _Schema:
    try:
        return _C.parse_schema(text.strip())
    except (RuntimeError, ValueError, IndexError) as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(" here:").rstrip(":")
        raise _InputError(f"{where}: cannot parse the schema {text.strip()!r}: {cause}") from error


def _read_schemas(path: Path) -> dict[str, _Schema]:
    schemas = {}
    for number, line in enumerate(_read(path).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            schema = _parse(line, f"{path}:{number}")
            if _operator(schema) in schemas:
                raise _InputError(f"{path}:{number}: a second schema for {_operator(schema)}")
            schemas[_operator(schema)] = schema
    return schemas


def _live_schemas(baseline: Collection[str]) -> dict[str, _Schema]:
    """Return the package's public operators and those of torch that it depends on."""
    try:
        watched = set(importlib.import_module("torch_mkldnn_ext._native").watched_operators())
    except ImportError as error:
        raise _InputError(f"live registry: {error}; build the package, or pass --new-schemas") from error
    # Printed and parsed again, so that the live registry and its dump always get the same verdict.
    schemas = {
        _operator(schema): _parse(str(schema), "live registry")
        for schema in _C._jit_get_all_schemas()
        if _is_ours(schema) or _operator(schema) in watched
    }
    # One that the baseline has is reported as removed; any other would go unwatched in silence.
    unknown = watched.difference(schemas, baseline)
    if unknown:
        raise _InputError(f"live registry: torch has no operator {', '.join(sorted(unknown))}, which is watched")
    return schemas


def _read_entry(table: dict[str, Any], where: str) -> _Entry:
    unknown = table.keys() - _ENTRY_TYPES.keys()
    if unknown:
        raise _InputError(f"{where}: unknown key {min(unknown)!r}; an entry has {', '.join(_ENTRY_TYPES)}")
    for key, kind in _ENTRY_TYPES.items():
        if key not in table:
            raise _InputError(f"{where}: the entry has no {key!r}")
        if type(table[key]) is not kind:
            expected = "an unquoted date, YYYY-MM-DD" if kind is date else "a string"
            raise _InputError(f"{where}: {key!r} must be {expected}, got {table[key]!r}")
        if kind is str and key != "new" and not table[key].strip():
            raise _InputError(f"{where}: {key!r} is empty")
    schemas = {key: _parse(table[key], where) for key in ("old", "new") if table[key]}
    for key, schema in schemas.items():
        if _operator(schema) != table["operator"]:
            raise _InputError(f"{where}: {key!r} is a schema of {_operator(schema)}, not of {table['operator']}")
        table[key] = str(schema)
    return _Entry(where, **table)


def _read_allowlist(path: Path) -> list[_Entry]:
    text = _read(path)
    lines = text.split("\n")

    def places(pattern: str) -> Iterator[str]:
        """tomllib keeps no positions, so look for them in the text."""
        return (f"{path}:{number}" for number, line in enumerate(lines, 1) if re.match(pattern, line))

    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        position = re.search(r"at line (\d+)", str(error))
        raise _InputError(f"{path}:{position[1] if position else len(lines)}: {error}") from error
    for key, value in document.items():
        if key != "allow" or not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            where = next(places(rf"[\s\[]*{re.escape(key)}"), path)
            raise _InputError(f"{where}: unexpected {key!r}; the file holds only [[allow]] tables")
    headers = places(r"\s*\[\[")
    return [_read_entry(table, next(headers, f"{path}:1")) for table in document.get("allow", [])]


def _only(arguments: Sequence[_Argument] = (), returns: Sequence[_Argument] = ()) -> _Schema:
    """Return a schema of these parts alone, so that torch can judge and print one part at a time."""
    return _C.FunctionSchema("f", "", list(arguments), list(returns), False, False)


def _declaration(argument: _Argument) -> tuple[str, str]:
    """Return an argument's type and default as a schema spells them."""
    text = str(_only([argument])).removeprefix("f(").removeprefix("*, ").removesuffix(") -> ()")
    declared, _, default = text.partition("=")
    return declared.removesuffix(argument.name).strip(), default


def _differences(old: _Argument, new: _Argument) -> str:
    (old_type, old_default), (new_type, new_default) = _declaration(old), _declaration(new)
    changes = []
    if old.name != new.name:
        changes.append(f"was renamed to '{new.name}'" if new.name else "lost its name")
    if old_type != new_type:
        changes.append(f"changed type from {old_type} to {new_type}")
    if old_default and old_default != new_default:
        changes.append(
            f"changed its default from {old_default} to {new_default}"
            if new_default
            else f"lost its default of {old_default}"
        )
    if new.kwarg_only and not old.kwarg_only:
        changes.append("became keyword-only")
    return " and ".join(changes) or "changed"


def _argument_breaks(old: list[_Argument], new: list[_Argument], noun: str, may_grow: bool) -> Iterator[str]:
    old_names, new_names = [a.name for a in old], [a.name for a in new]
    renamed = set()
    for i, argument in enumerate(old):
        label = f"{noun} {i + 1} '{argument.name}'"
        if argument.name in new_names:
            j = new_names.index(argument.name)
        elif i < len(new) and new_names[i] not in old_names:
            j = i
            renamed.add(new_names[i])
        else:
            yield f"{label} was removed"
            continue
        if i != j:
            yield f"{label} moved to position {j + 1}"
        if not _only([new[j]]).is_backward_compatible_with(_only([argument])):
            yield f"{label} {_differences(argument, new[j])}"
    for j, argument in enumerate(new):
        if argument.name in (*old_names, *renamed):
            continue
        if not argument.has_default_value():
            yield f"{noun} {j + 1} '{argument.name}' was added without a default"
        elif not may_grow:
            yield f"{noun} {j + 1} '{argument.name}' was added, and the extension would ignore it"


def _is_ours(schema: _Schema) -> bool:
    return bool(schema.name.startswith(_NAMESPACE))


def _is_compatible(old: _Schema, new: _Schema) -> bool:
    return bool(new.is_backward_compatible_with(old)) and (_is_ours(old) or len(new.arguments) == len(old.arguments))


def _explain(old: _Schema, new: _Schema | None) -> list[str]:
    """Say in words why `new` is incompatible with `old`."""
    if new is None:
        return ["the operator was removed"]
    reasons: list[str] = []
    for noun, is_out in (("argument", False), ("out argument", True)):  # torch lines up the two kinds separately.
        before, after = ([a for a in schema.arguments if a.is_out == is_out] for schema in (old, new))
        reasons += _argument_breaks(before, after, noun, may_grow=_is_ours(old))
    for i, (was, now) in enumerate(zip_longest(old.returns, new.returns), 1):
        if was is None or now is None:
            reasons.append(f"result {i} was {'added' if was is None else 'removed'}")
        elif not _only(returns=[now]).is_backward_compatible_with(_only(returns=[was])):
            reasons.append(f"result {i} {_differences(was, now)}")
    return reasons or ["a variable-length list (...) of arguments or results was added or removed"]


def _report(heading: str, old: _Schema, new: _Schema | None, reasons: Sequence[str]) -> None:
    print(f"{heading}: {_operator(old)}\n  old: {old}\n  new: {new or '(none)'}")
    for reason in reasons:
        print(f"  - {reason}")


def _check(
    baseline: dict[str, _Schema], current: dict[str, _Schema], allowlist: list[_Entry], today: date
) -> tuple[int, list[str]]:
    """Print the changes. Return the number of breaks, and what is out of date in the baseline or the allowlist."""
    breaks = 0
    stale = [f"{current[name]} is not in the baseline; run --dump" for name in sorted(current.keys() - baseline.keys())]
    used = set()
    for name, old in sorted(baseline.items()):
        new = current.get(name)
        if str(new) == str(old):
            continue
        if new is not None and _is_compatible(old, new):
            forward_compatible, why_not = new.check_forward_compatible_with(old)
            if not forward_compatible:
                _report("warning: not forward compatible", old, new, [why_not.strip() or "by torch's rules"])
            if _is_ours(old):  # torch's own may differ between the versions that one baseline serves.
                stale.append(f"{name} changed compatibly, but the baseline has its old schema; run --dump")
            continue
        reasons = _explain(old, new)
        entries = [entry for entry in allowlist if (entry.old, entry.new) == (str(old), str(new or ""))]
        excuse = max(entries, key=lambda entry: entry.expires, default=None)
        used.add(excuse)
        if excuse and today <= excuse.expires:
            _report("allowed", old, new, [*reasons, f"{excuse.where} allows it to {excuse.expires}: {excuse.reason}"])
            continue
        if excuse:
            reasons.append(f"the entry at {excuse.where} expired on {excuse.expires}")
        breaks += 1
        _report("BREAK", old, new, reasons)
    stale += [f"{e.where}: unused entry for {e.operator}; remove or correct it" for e in allowlist if e not in used]
    return breaks, stale


def _run(args: argparse.Namespace) -> int:
    first_dump = args.dump and not args.existing_schemas.exists()
    baseline = {} if first_dump else _read_schemas(args.existing_schemas)
    allowlist = _read_allowlist(args.allowlist)
    current = _read_schemas(args.new_schemas) if args.new_schemas else _live_schemas(baseline)
    breaks, stale = _check(baseline, current, allowlist, args.today)
    if args.dump and not breaks:
        try:
            args.existing_schemas.write_text("".join(f"{current[name]}\n" for name in sorted(current)), "utf-8")
        except OSError as error:
            raise _InputError(f"{args.existing_schemas}: {error.strerror}") from error
        print(f"wrote {len(current)} schemas to {args.existing_schemas}")
        return 0
    for message in stale:
        print(f"{'error' if args.strict else 'warning'}: {message}")
    print(f"{len(baseline)} schemas checked: {breaks} broken" + ("; the baseline was not written" if args.dump else ""))
    return int(breaks > 0 or (args.strict and len(stale) > 0))


def _main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--existing-schemas", type=Path, default=_HERE / "schemas.txt", metavar="F", help="default: compat/schemas.txt")
    add("--new-schemas", type=Path, metavar="F", help="default: the live registry")
    add("--allowlist", type=Path, default=_HERE / "allowlist.toml", metavar="F", help="default: compat/allowlist.toml")
    add("--today", type=date.fromisoformat, default=date.today(), metavar="YYYY-MM-DD", help="the date for expiry")
    add("--strict", action="store_true", help="also fail on an outdated baseline or an unused allowlist entry")
    add("--dump", action="store_true", help="write the new schemas over the existing ones, unless there is a break")
    try:
        return _run(parser.parse_args(argv))
    except _InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.path.append(str(_HERE.parent))  # Finds a package that is built in place but not installed.
    sys.exit(_main())
