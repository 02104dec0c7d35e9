"""Writes docs/api.md from the signatures and docstrings of the public names."""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
OUTPUT_PATH = ROOT / "docs" / "api.md"
HEADER = """# API reference

This page is generated from the docstrings by `tools/generate_api_reference.py`. The command
`dclmdb train --method NAME --help` lists the settings, and [Ops](ops.md) has `torch.ops.dclmdb`."""

# Each section's import paths within the package.
SECTIONS = {
    "Models and data": "Recommender read_interactions measure InputError UnknownIdError",
    "Explanations": "inference.described_explanations.DescribedExplanation",
    "Torch modules": "nn.* ops.use_backend ops.backend_name",
    "Methods": """methods.BaseMethod methods.Method methods.Job methods.Fitted methods.Batch
        methods.Rows methods.View methods.setting methods.register data.dataset.Dataset
        model.scorer.Scorer""",
    "Components": """methods.blend.Blend model.components.Component model.components.Retriever
        model.components.FeatureSet model.components.Feature model.queries.QueryBatch
        ranking.ranker.Ranker methods.blend.ranking_data.RankingDataset""",
}
# For these classes, only the listed members are documented; the other methods are internal.
SELECTED_MEMBERS = {
    "BaseMethod": "fit defaults",
    "Blend": "train_ranker",
    "Dataset": "train weights popularity",
    "Job": "",
    "Method": "loss views initialise ranking_vectors prior",
    "QueryBatch": "positives",
    "RankingDataset": "",
    "Rows": "scores part_scores",
    "Scorer": "",
}
SECTION_TITLES = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}


def format_signature(function: griffe.Function) -> str:
    """Returns the parameter list in parentheses, with defaults and without annotations."""
    parts: list[str] = []
    for parameter in function.parameters:
        kind = parameter.kind
        if kind is griffe.ParameterKind.keyword_only and not any(x[0] == "*" for x in parts):
            parts.append("*")
        if kind in (griffe.ParameterKind.var_positional, griffe.ParameterKind.var_keyword):
            stars = "*" if kind is griffe.ParameterKind.var_positional else "**"
            parts.append(stars + parameter.name)
        elif parameter.name not in ("self", "cls"):
            default = "" if parameter.default is None else f"={parameter.default}"
            default = "=..." if default.startswith("=_") else default  # a private constant
            parts.append(parameter.name + default)
    return f"({', '.join(parts)})"


def format_text(text: str) -> str:
    """Escapes angle brackets outside code spans, which Markdown would read as HTML."""
    return re.sub(r"(`[^`]*`)|<", lambda match: match[1] or r"\<", text)


def iterate_docstring_blocks(docstring: griffe.Docstring) -> Iterator[str]:
    """Yields a Markdown paragraph or list for each section of a Google-style docstring."""
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in docstring.parse("google", **options):
        if (kind := section.kind.value) == "text":
            yield format_text(section.value)
        elif kind in SECTION_TITLES:
            yield f"{SECTION_TITLES[kind]}:\n\n" + "\n".join(
                f"- `{entry.annotation if kind == 'raises' else entry.name}`: "
                + format_text(" ".join(entry.description.split()))
                for entry in section.value
            )
        else:
            descriptions = (" ".join(entry.description.split()) for entry in section.value)
            yield format_text(f"{kind.capitalize()}: {' '.join(descriptions)}")


def iterate_object_blocks(name: str, definition: griffe.Object, level: int) -> Iterator[str]:
    """Yields the heading and docstring of `definition`, followed by those of its members."""
    yield f"{'#' * level} `{name}`"
    function = definition.members.get("__init__") if definition.is_class else definition
    if function and function.is_function:
        yield f"`{definition.name}{format_signature(function)}`"
    if definition.docstring:
        yield from iterate_docstring_blocks(definition.docstring)
    if not definition.is_class:
        return
    members = definition.all_members if definition.name == "Recommender" else definition.members
    if (selected := SELECTED_MEMBERS.get(definition.name)) is not None:
        members = {member: definition.all_members[member] for member in selected.split()}
    for member_name, member in members.items():
        if member.docstring and not member_name.startswith("_"):
            yield from iterate_object_blocks(f"{definition.name}.{member_name}", member, level + 1)


def render_reference() -> str:
    """Returns the text of docs/api.md. It parses the package without importing it."""
    package = griffe.load("dclmdb_ext", search_paths=[ROOT], allow_inspection=False)
    blocks = [HEADER]
    for title, paths in SECTIONS.items():
        blocks.append(f"## {title}")
        for path in paths.split():
            module, _, name = path.rpartition(".")
            for full_path in (
                [f"{module}.{x}" for x in package[module].exports] if name == "*" else [path]
            ):
                blocks += iterate_object_blocks(f"dclmdb_ext.{full_path}", package[full_path], 3)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
