"""The manual's examples run, its links lead somewhere, and its references are complete."""

import argparse
import ast
import inspect
import re
import shlex
import shutil
import socket
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from support import ROOT, STREET, picture, tiny_fcn
from videos import write_video

import fastseg
from fastseg.cli import main
from fastseg.cli.arguments import parser

DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(STREET.glob("*.md"))]
FENCE = re.compile(
    r"^(?:<!-- (not run|only fastseg is run): .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE
)
DATA = ("", "text", "json", "csv")
# FFmpeg and Ray open their sockets outside Python, where `offline` does not see them.
REMOTE = re.compile(r"://|--ray")
# Of CompiledModel, for the package's other modules.
INTERNAL = {"in_int8", "in_pytorch", "intake", "outcome", "source_model"}


class Block(NamedTuple):
    place: str
    mark: str | None
    language: str
    code: str

    @property
    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines for part in line.split("&&") if (words := shlex.split(part, True))]


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in FENCE.finditer(text):
        if match[2] not in DATA:
            yield Block(f"{page.name}:{len(text[: match.start(3)].splitlines())}", *match.groups())


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def named_files(tmp_path_factory, street):
    """Everything that the examples read, but small."""
    folder = tmp_path_factory.mktemp("manual")

    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    shutil.copytree(STREET / "pan", place("examples/street/pan"))
    fastseg.compile(street).save(place("street.fastseg"))
    frames = [picture(128, 160, seed=seed) for seed in range(4)]
    for name in ("examples/street/street.mp4", "drive.mp4", "footage/may/7.mp4"):
        write_video(place(name), frames)
    for name in ("docs/street.jpg", "photo.jpg", "photos/cat.jpg"):
        Image.fromarray(frames[0]).save(place(name))
    Image.fromarray(picture(128, 1200)).save(place("orthophoto.tif"))
    for i, frame in enumerate(frames):
        Image.fromarray(frame).save(place(f"images/{i}.jpg"))
        Image.fromarray(frame[..., 0] // np.uint8(22)).save(place(f"labels/{i}.png"))
    return folder


@pytest.fixture
def offline(monkeypatch):
    def refuse(*address, **_):
        pytest.fail(f"an example tried to reach {address}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@each([page for page in MANUAL if any(block.mark != "not run" for block in blocks(page))])
def test_examples_run(page, named_files, offline, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(named_files, tmp_path / "reader"))
    names = {"model": tiny_fcn(11)}
    for block in blocks(page):
        if block.mark == "not run":
            continue
        assert not REMOTE.search(block.code), f"{block.place} names a host, so mark it as not run"
        if block.language == "python":
            exec(compile(block.code, block.place, "exec"), names)
            continue
        for program, *arguments in block.commands:
            if program == "fastseg":
                assert main(arguments) == 0, block.place
            else:
                assert block.mark, f"{block.place} cannot run {program}, so mark it as not run"


@each([page for page in MANUAL if any(blocks(page))])
def test_examples_parse(page):
    for block in blocks(page):
        assert block.language in ("python", "sh"), block.place
        if block.language == "python":
            ast.parse(block.code, block.place)
            continue
        for words in block.commands:
            match words:
                case ["fastseg", *arguments]:
                    parser().parse_args(arguments)
                case ["python", "bench/run.py", *arguments]:
                    import run

                    run.parser().parse_args(arguments)
                case ["python", script, *_] if script.endswith(".py"):
                    assert (ROOT / script).is_file(), block.place


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_lead_somewhere(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    assert [link for link in links if "://" not in link and not exists(link)] == []


def test_the_readme_lists_every_page():
    readme = prose(MANUAL[0])
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in readme] == []


def quoted(page):
    """The names and flags that stand in backticks."""
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.+?)`", prose(page)))))


def test_the_command_reference_has_every_flag():
    (commands,) = (a.choices for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    flags = {flag for c in (parser(), *commands.values()) for a in c._actions for flag in a.option_strings}
    assert {*commands, *flags} - {"-h"} - quoted(DOCS / "command.md") == set()


def test_the_api_reference_has_every_name_and_argument():
    public = {name: getattr(fastseg, name) for name in fastseg.__all__}
    members = vars(fastseg.CompiledModel)
    public |= {name: members[name] for name in members if not name.startswith("_") and name not in INTERNAL}
    functions = [fastseg.Preprocess, *filter(inspect.isfunction, public.values())]
    arguments = {name for function in functions for name in inspect.signature(function).parameters}
    assert {*public, *arguments} - {"self"} - quoted(DOCS / "api.md") == set()
    assert set(fastseg.models.__all__) - quoted(DOCS / "models.md") == set()
