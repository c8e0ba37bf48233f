"""The schema checker names every break, and the committed baseline matches the live registry."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).resolve().parents[2] / "compat" / "check_backward_compatibility.py"
main = runpy.run_path(str(SCRIPT))["_main"]

OPERATOR = "mkldnn_ext::mkldnn_convolution_backward_weights"
REST = "Tensor grad_output, Tensor self, int[] padding, int[] stride, int[] dilation, int groups, bool bias_defined"
OLD = f"{OPERATOR}(int[] weight_size, {REST}) -> (Tensor, Tensor)"
NEW = f"{OPERATOR}(Tensor weight, {REST}) -> (Tensor, Tensor)"
OTHER = "mkldnn_ext::other(Tensor x) -> Tensor"


def entry(**changes):
    fields = {
        "operator": f'"{OPERATOR}"',
        "old": f'"{OLD}"',
        "new": f'"{NEW}"',
        "reason": '"the gradient follows the dtype of the weight"',
        "expires": "2030-06-30",
    }
    return "[[allow]]\n" + "".join(f"{key} = {value}\n" for key, value in (fields | changes).items() if value)


@pytest.fixture
def run(capsys):
    def run(*args):
        status = main([str(arg) for arg in args])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def check(run, tmp_path):
    def check(old, new, *flags, allowlist="", today="2030-01-01"):
        files = {
            "existing-schemas": ("old.txt", old),
            "new-schemas": ("new.txt", new),
            "allowlist": ("a.toml", allowlist),
        }
        for name, text in files.values():
            if text is not None:
                (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return run(*(f"--{flag}={tmp_path / name}" for flag, (name, _) in files.items()), "--today", today, *flags)

    return check


def test_weight_size_to_weight_fails_then_is_excused_then_expires(check):
    status, output = check(OLD, NEW)
    assert status == 1
    assert f"BREAK: {OPERATOR}\n  old: {OLD}\n  new: {NEW}\n" in output
    assert "argument 1 'weight_size' was renamed to 'weight' and changed type from int[] to Tensor" in output

    status, output = check(OLD, NEW, "--strict", allowlist=entry(), today="2030-06-30")
    assert status == 0
    assert "the gradient follows the dtype of the weight" in output

    status, output = check(OLD, NEW, allowlist=entry(), today="2030-07-01")
    assert status == 1
    assert "a.toml:1 expired on 2030-06-30" in output


@pytest.mark.parametrize(
    ("old", "new", "reasons"),
    [
        ("(int a, int b) -> ()", "(int b) -> ()", ["argument 1 'a' was removed", "argument 2 'b' moved to position 1"]),
        ("(int a) -> ()", "(int a, int b) -> ()", ["argument 2 'b' was added without a default"]),
        ("(int a) -> ()", "(int b=0, int a=0) -> ()", ["argument 1 'a' moved to position 2"]),
        ("(int a=1) -> ()", "(int a=2) -> ()", ["argument 1 'a' changed its default from 1 to 2"]),
        ("(int a=1) -> ()", "(int a) -> ()", ["argument 1 'a' lost its default of 1"]),
        ("(int a) -> ()", "(*, int a) -> ()", ["argument 1 'a' became keyword-only"]),
        ("(int? a, int b) -> ()", "(int a, int? b) -> ()", ["argument 1 'a' changed type from int? to int"]),
        ("(bool[3] a) -> ()", "(bool[2] a) -> ()", ["argument 1 'a' changed type from bool[3] to bool[2]"]),
        ("(Tensor a) -> ()", "(Tensor(a!) a) -> ()", ["argument 1 'a' changed type from Tensor to Tensor(a!)"]),
        ("(*, Tensor(a!) o) -> ()", "(*, int k=0, Tensor(a!) p) -> ()", ["out argument 1 'o' was renamed to 'p'"]),
        ("() -> Tensor", "() -> Tensor?", ["result 1 changed type from Tensor to Tensor?"]),
        ("() -> Tensor", "() -> (Tensor, Tensor)", ["result 2 was added"]),
        ("() -> Tensor", "() -> ()", ["result 1 was removed"]),
        ("() -> ()", "(...) -> ()", ["a variable-length list (...) of arguments or results was added or removed"]),
        ("() -> ()", ".overload() -> ()", ["the operator was removed"]),
    ],
)
def test_a_break_is_explained_in_words(check, old, new, reasons):
    status, output = check(f"mkldnn_ext::f{old}", f"mkldnn_ext::f{new}")
    assert status == 1
    assert [line[4:] for line in output.splitlines() if line.startswith("  - ")] == reasons


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(Tensor a) -> Tensor", "( Tensor a )->Tensor"),
        ("(Tensor a) -> Tensor?", "(Tensor? a) -> Tensor"),
        ("(int[] a) -> ()", "(SymInt[] a) -> ()"),
    ],
)
def test_compatible_changes_pass(check, old, new):
    status, output = check(f"# comment\r\n\r\naten::f{old}\r\n", f"aten::f{new}", "--strict")
    assert status == 0
    assert "1 schemas checked: 0 broken" in output


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(Tensor a) -> ()", "(Tensor a, int b=1) -> ()"),
        ("(Tensor a) -> ()", "(Tensor a, *, Tensor? b=None) -> ()"),
        ("(Tensor a, *, Tensor(a!) out) -> ()", "(Tensor a, *, bool b=False, Tensor(a!) out) -> ()"),
    ],
)
def test_only_our_own_operators_may_gain_an_argument_with_a_default(check, old, new):
    assert check(f"mkldnn_ext::f{old}", f"mkldnn_ext::f{new}")[0] == 0
    for name in ("aten::f", "mkldnn::f"):
        status, output = check(name + old, name + new, "--dump")
        assert status == 1
        assert "argument 2 'b' was added, and the extension would ignore it" in output
        allowed = entry(operator=f'"{name}"', old=f'"{name}{old}"', new=f'"{name}{new}"')
        assert check(name + old, name + new, "--strict", allowlist=allowed)[0] == 0


def test_a_routed_operator_that_gained_an_argument_fails_in_the_live_registry(run, tmp_path):
    baseline, last = SCRIPT.with_name("schemas.txt").read_text(), ', *, str approximate="none"'
    (tmp_path / "old").write_text(baseline.replace(f"aten::gelu(Tensor self{last})", "aten::gelu(Tensor self)"))
    status, output = run("--existing-schemas", tmp_path / "old")
    assert status == 1
    assert "BREAK: aten::gelu\n" in output and "'approximate' was added" in output


def test_a_forward_compatibility_problem_is_a_warning(check):
    status, output = check("mkldnn_ext::f(Tensor a) -> ()", "mkldnn_ext::f(Tensor a, int[] b=[1, 2]) -> ()")
    assert status == 0
    assert "warning: not forward compatible: mkldnn_ext::f" in output


def test_an_entry_excuses_only_its_own_change(check):
    status, output = check(OLD, NEW.replace("int groups", "float groups"), allowlist=entry())
    assert status == 1
    assert "a.toml:1: unused entry" in output

    overload = [schema.replace("(", ".out(", 1) for schema in (OLD, NEW)]
    status, output = check(f"{OLD}\n{overload[0]}", f"{NEW}\n{overload[1]}", allowlist=entry())
    assert status == 1
    assert f"allowed: {OPERATOR}\n" in output
    assert f"BREAK: {OPERATOR}.out\n" in output


def test_an_entry_may_excuse_a_removal_and_be_spaced_freely(check):
    assert check(OLD, "", allowlist=entry())[0] == 1
    assert check(OLD, "", allowlist=entry(old='"""\n' + OLD.replace(", ", ",\n    ") + '\n"""', new='""'))[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "allowlist", "message"),
    [
        (NEW, NEW, entry(), f"a.toml:1: unused entry for {OPERATOR}"),
        (OLD, NEW, entry(expires="2020-01-01") + entry(), "a.toml:1: unused entry"),
        (NEW, f"{NEW}\n{OTHER}", "", f"{OTHER} is not in the baseline"),
        (OTHER, OTHER.replace(" x", " x, int y=0"), "", "mkldnn_ext::other changed compatibly"),
    ],
    ids=["unused", "superseded", "new operator", "extended operator"],
)
def test_stale_files_are_reported_and_fail_a_strict_run(check, old, new, allowlist, message):
    for flags, expected in ([], 0), (["--strict"], 1):
        status, output = check(old, new, *flags, allowlist=allowlist)
        assert status == expected
        assert message in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "new.txt: No such file"),
        (f"{NEW}\n\nnot a schema", "new.txt:3: cannot parse"),
        ("aten::f", "new.txt:1: cannot parse"),
        (f"{NEW} {NEW}", "new.txt:1: cannot parse"),
        (f"{NEW}\n{OLD}", f"new.txt:2: a second schema for {OPERATOR}"),
        (b"\n\xff", "new.txt:2: not UTF-8"),
    ],
)
def test_an_unreadable_schema_file_is_named_with_its_line(check, text, message):
    status, output = check(NEW, text)
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("oops\n", "Expected '='"),
        ("[[alow]]", "unexpected 'alow'"),
        (entry(reason=None), "the entry has no 'reason'"),
        (entry(reason='" "'), "'reason' is empty"),
        (entry(expires='"2030-01-01"'), "'expires' must be an unquoted date"),
        (entry(expires="2030-01-01T00:00:00"), "'expires' must be an unquoted date"),
        (entry(until="1"), "unknown key 'until'"),
        (entry(old='"f("'), "cannot parse"),
        (entry(operator='"mkldnn_ext::.*"'), f"'old' is a schema of {OPERATOR}, not of mkldnn_ext::.*"),
    ],
)
def test_an_unreadable_allowlist_is_named_with_its_line(check, text, message):
    status, output = check(OLD, NEW, allowlist=entry() + text)
    assert status == 2
    assert f"a.toml:7: {message}" in output


def test_dump_writes_a_sorted_baseline_but_never_over_a_break(check, tmp_path):
    baseline = tmp_path / "old.txt"
    assert check(None, f"{OTHER}\n{OLD}", "--dump")[0] == 0
    assert baseline.read_text() == f"{OLD}\n{OTHER}\n"
    assert check(None, f"{OTHER}\n{NEW}", "--dump")[0] == 1
    assert baseline.read_text() == f"{OLD}\n{OTHER}\n"
    assert check(None, f"{OTHER}\n{NEW}", "--dump", allowlist=entry())[0] == 0
    assert baseline.read_text() == f"{NEW}\n{OTHER}\n"


def test_the_script_exits_with_the_status_from_any_directory(tmp_path):
    (tmp_path / "old").write_text(OTHER)
    (tmp_path / "new").write_text("")
    command = [sys.executable, SCRIPT, "--existing-schemas", "old", "--new-schemas", "new"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "BREAK: mkldnn_ext::other" in result.stdout


def test_live_registry_matches_the_committed_baseline(run):
    status, output = run("--strict")
    assert status == 0, output


def test_live_registry_is_the_public_and_the_watched_operators(run, tmp_path):
    from torch_mkldnn_ext._native import watched_operators

    assert run("--dump", "--existing-schemas", tmp_path / "dump")[0] == 0
    dumped = {line.partition("(")[0] for line in (tmp_path / "dump").read_text().splitlines()}
    public = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("mkldnn_ext::")}
    assert OPERATOR in public
    assert dumped == public | set(watched_operators())


def test_live_registry_names_a_watched_operator_that_torch_lacks(run, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_mkldnn_ext._native.watched_operators", lambda: ["aten::gone"])
    for baseline, expected, message in (
        ("aten::gone() -> ()", 1, "BREAK: aten::gone"),
        ("", 2, "no operator aten::gone"),
    ):
        (tmp_path / "old").write_text(baseline)
        status, output = run("--existing-schemas", tmp_path / "old")
        assert status == expected
        assert message in output
