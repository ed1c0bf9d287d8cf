"""Optional dependencies, checked without importing them."""

from importlib.util import find_spec

EXTRAS = {
    "swe": ("swebench",),
    "mimo": ("openpyxl", "PIL", "playwright", "pypdf", "docx", "pptx"),
    "math": ("math_verify",),
    "hub": ("huggingface_hub",),
    "run": ("httpx2",),
    "ray": ("ray",),
}


def missing_extra(extra: str, *modules: str) -> str | None:
    """The end of a sentence that gives the install command, if any of `modules` is absent."""
    if all(find_spec(module) for module in modules):
        return None
    return f"needs the `{extra}` extra: run `pip install '.[{extra}]'` in the taskbay checkout"
