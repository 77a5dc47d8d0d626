"""Runs the commands and the code of every guide, as a reader would type them.

A page's blocks run in order, in one empty folder. `guide_inputs` draws each input when a block
first names it. What happens to a block depends on its language:

- `sh`: each command must succeed.
- `console`: lines that start with `$ ` are commands, and the others are their output. A command
  must fail if its output has a line that starts with `Error:`, and must succeed otherwise.
- `python`: it is saved as a file if its first line is like `# name.py`, and executed otherwise.

A block does not run if `<!-- not run: REASON -->` stands on the line before it. The flags of its
`shardwright` commands are still checked.
"""

import contextlib
import functools
import io
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from beam_pipeline.cli import main
from tests.docs import guide_inputs
from tests.support.commands import in_one_process
from tests.support.detectors import tiny_preset
from tests.support.manual import DOCS

REFERENCE = {"options", "api", "output", "manifest", "augmentation", "performance"}
INTERNALS = {"architecture", "reliability"}
HAVE_THEIR_OWN_TESTS = {"tutorial", "recipes"}
PAGES = {page.stem for page in DOCS.glob("*.md")}
GUIDES = sorted(PAGES - REFERENCE - INTERNALS - HAVE_THEIR_OWN_TESTS)
# These pages show what the commands print for the drawn inputs. The others show real data.
OUTPUT_IS_COMPARED = {
    *("inputs", "containers", "annotations", "layouts", "splits"),
    *("updating", "buckets", "dataflow", "troubleshooting"),
}
# The pages call the folder in which the commands run by this name.
SHOWN_FOLDER = "/data"
SHELL_LANGUAGES = {"sh", "console"}
OTHER_LANGUAGES = {"python", "text", "json", "yaml", "csv", "sql", "xml"}
SHELL_PROGRAMS = {"cat", "cp", "echo", "head", "ls", "mkdir", "mv", "rm"}
MODEL_COMMANDS = {"train", "evaluate", "predict", "features"}

_BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    is_run: bool


class Command(NamedTuple):
    line: str
    # None if the page does not show the output.
    shown: str | None

    @property
    def words(self):
        return shlex.split(self.line, comments=True)


def blocks_in(markdown):
    return [Block(language, text, not mark) for mark, language, text in _BLOCK.findall(markdown)]


def commands_in(block):
    text = block.text.replace("\\\n", " ")
    if block.language == "sh":
        lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
        return [Command(line, shown=None) for line in lines]
    commands = []
    for part in re.split(r"(?m)^\$ ", text)[1:]:
        line, _, shown = part.partition("\n")
        commands.append(Command(line, shown))
    return commands


def shardwright(arguments):
    """The exit status, and both streams as a terminal would show them."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        status = main(arguments)
    return status, printed.getvalue()


def in_new_process(command):
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def shows(shown, printed):
    """Whether `shown` is the printed text, apart from measurements and lines that `...` cuts."""

    def lines(text):
        text = re.sub(r"\d[\d.,]* (s|bytes|kB|MB|cores?)\b", "MEASURED", text)
        # The last column of a summary compares the bytes of shards.
        text = re.sub(r"(?m) 1\.\d{3}$", " MEASURED", text)
        text = re.sub("─+", "─", text)
        return [" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip()]

    pattern = "".join("(?:.*\n)*" if line == "...\n" else re.escape(line) for line in lines(shown))
    return re.fullmatch(pattern, "".join(lines(printed))) is not None


def shrunk(arguments):
    """The arguments with a tiny backbone and one epoch, if the command runs a model."""
    command = arguments[0]
    if command not in MODEL_COMMANDS and "--backbone" not in arguments:
        return arguments
    import jax

    jax.devices()  # All eight, for the tests that follow in this process.
    arguments = list(arguments)
    if arguments[:2] == ["train", "detector"]:
        arguments += ["--backbone", str(tiny_preset("tiny_preset")), "--pixel_range", "0..1"]
    elif "--backbone" in arguments or command == "features":
        arguments += ["--backbone", guide_inputs.tiny_backbone(), "--pixel_range", "0..1"]
    if command in MODEL_COMMANDS:
        arguments += ["--cpu_devices=1", "--batch_size=4"]
    if command == "train":
        arguments += ["--epochs=1"]
    return arguments


def outputs_of(words):
    outputs = {words[at + 1] for at, word in enumerate(words) if word == "--output"}
    if words[:2] == ["shardwright", "convert"] and not words[2].startswith("-"):
        outputs.add(words[3])
    return outputs


class Reader:
    """Follows one page in the current folder."""

    def __init__(self, compares_output, buckets=None):
        self.compares_output = compares_output
        # The real address for each one that the page shows.
        self.buckets = buckets or {}
        self.variables = {"__name__": "guide"}

    def follow(self, markdown):
        for block in blocks_in(markdown):
            if block.is_run and block.language == "python":
                self.run_python(block.text)
            elif block.is_run and block.language in SHELL_LANGUAGES:
                for command in commands_in(block):
                    self.check(command)

    def run_python(self, code):
        file_name = re.match(r"# (\w+\.py)\n", code)
        if file_name:
            Path(file_name[1]).write_text(code)
            return
        guide_inputs.draw_missing(re.findall(r'"([^"\n]+)"', code))
        exec(self.with_real_buckets(code), self.variables)

    def check(self, command):
        status, printed = self.run(command)
        report = f"$ {command.line}\n{printed}"
        must_fail = bool(re.search(r"(?m)^Error:", command.shown or ""))
        assert bool(status) == must_fail, f"The exit status is {status}:\n{report}"
        if self.compares_output and command.shown is not None:
            assert shows(command.shown, printed), f"The page shows other output than:\n{report}"

    def run(self, command):
        """The exit status, and the output with the names that a page uses."""
        line = self.with_real_buckets(command.line)
        words = shlex.split(line, comments=True)
        may_run = words[0] in {"shardwright", *SHELL_PROGRAMS} and "--runner" not in line
        assert may_run, f"Mark this command's block as not run: {command.line}"
        guide_inputs.draw_missing(word for word in words[1:] if word not in outputs_of(words))
        if words[0] != "shardwright":
            status, printed = in_new_process(["bash", "-c", line])
        elif words[1] == "export":  # It needs Keras on TensorFlow.
            status, printed = in_new_process(in_one_process([words[1:]]))
        else:
            status, printed = shardwright(shrunk(words[1:]))
        for shown, real in {SHOWN_FOLDER: str(Path.cwd()), **self.buckets}.items():
            printed = printed.replace(real, shown)
        return status, printed

    def with_real_buckets(self, text):
        for shown, real in self.buckets.items():
            text = text.replace(shown, real)
        return text


def buckets_for(markdown, request):
    """A stand-in on loopback for each bucket that the page's running blocks name."""
    code = "".join(block.text for block in blocks_in(markdown) if block.is_run)
    buckets = {}
    for shown, fixture in {"gs://BUCKET": "fake_bucket", "s3://BUCKET": "s3_bucket"}.items():
        if shown in code:
            bucket = request.getfixturevalue(fixture)
            guide_inputs.upload_photos(bucket)
            buckets[shown] = bucket.url
    return buckets


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_can_be_followed(guide, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    markdown = (DOCS / f"{guide}.md").read_text()
    reader = Reader(guide in OUTPUT_IS_COMPARED, buckets_for(markdown, request))
    reader.follow(markdown)


@pytest.mark.parametrize("guide", GUIDES)
def test_no_block_of_a_guide_is_overlooked(guide):
    markdown = (DOCS / f"{guide}.md").read_text()
    blocks = blocks_in(markdown)
    assert 2 * len(blocks) == markdown.count("```"), "A fence must start its line."
    assert {block.language for block in blocks} <= SHELL_LANGUAGES | OTHER_LANGUAGES
    assert sum(not block.is_run for block in blocks) == markdown.count("<!-- not run")


@functools.cache
def flags_of(*command):
    status, help_text = shardwright([*command, "--help"])
    assert status == 0, help_text
    return set(re.findall(r"--\w+", help_text))


@functools.cache
def flags_of_beam():
    from apache_beam.options.pipeline_options import PipelineOptions

    return {f"--{name}" for name in PipelineOptions([]).get_all_options()}


def unknown_flags(markdown):
    """The flags that no command has, among the blocks that do not run."""
    unknown = set()
    for block in blocks_in(markdown):
        if block.is_run or block.language not in SHELL_LANGUAGES:
            continue
        for command in commands_in(block):
            if command.line.startswith("shardwright "):
                words = command.words
                name = words[1:3] if words[1] == "train" else words[1:2]
                used = {word.partition("=")[0] for word in words if word.startswith("--")}
                unknown |= used - flags_of(*name) - flags_of_beam()
    return unknown


@pytest.mark.parametrize("guide", GUIDES)
def test_commands_that_cannot_run_have_real_flags(guide):
    assert not unknown_flags((DOCS / f"{guide}.md").read_text())


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("sh\nshardwright inspect nowhere", "exit status is 1"),
        ("console\n$ echo fine\nError: it fails", "exit status is 0"),
        ("console\n$ echo 3 images\n4 images", "other output"),
        ("console\n$ echo -e 'one\\ntwo'\none", "other output"),
        ("console\n$ echo -e 'one\\ntwo'\n...\none", "other output"),
        ("sh\ntrue", "not run"),
    ],
)
def test_a_wrong_page_is_noticed(block, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match=complaint):
        Reader(compares_output=True).follow(f"```{block}\n```\n")


def test_a_misspelt_flag_is_noticed():
    command = "shardwright convert a b --image_sise 8 --image_size=8 --project P"
    assert unknown_flags(f"<!-- not run: a test -->\n```sh\n{command}\n```\n") == {"--image_sise"}
