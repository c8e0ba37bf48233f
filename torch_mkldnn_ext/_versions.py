"""The versions of torch that the package supports, and how they differ. setup.py reads this file without torch."""

MINORS = ("2.13", "2.14", "2.15", "2.16")


def minor_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def why_unsupported(version: str) -> str:
    """An empty string if the version is supported."""
    if minor_of(version) in MINORS:
        return ""
    is_newer = [*map(int, minor_of(version).split("."))] > [*map(int, MINORS[-1].split("."))]
    return (
        f"This release of torch_mkldnn_ext works with torch {MINORS[0]} to {MINORS[-1]}, and this is torch {version}. "
        f"{'Upgrade torch_mkldnn_ext, or run' if is_newer else 'Run'}: pip install 'torch=={MINORS[-1]}.*'"
    )


def library_name(version: str) -> str:
    """The extension uses torch's private C++ interface, so each minor version has a library of its own."""
    return f"_C_{minor_of(version).replace('.', '_')}"
