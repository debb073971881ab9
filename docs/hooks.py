"""MkDocs hooks that fill in the generated parts of the site.

They are asked for in comments, which a plain Markdown viewer hides. `<!-- api: NAME -->` becomes
the docstrings of that object, and `<!-- settings -->` the tables of all settings.
"""

import atexit
import re
import shutil
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from mkdocs.plugins import event_priority

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("core", "components", "envs", "pipelines", "recipes")
API = re.compile(r"^<!-- api: (\S+)(.*) -->$", re.M)
LINK = re.compile(r"(?<!!)\[([^\]]+)\]\(([^)#:]+)[^)]*\)")


@event_priority(100)  # before mkdocstrings reads sys.path
def on_config(config):
    """Copy the source under the name `commrl`, whatever the clone is called."""
    scratch = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, Path(scratch, "commrl", folder))
    Path(scratch, "commrl", "__init__.py").touch()
    sys.path.insert(0, scratch)
    config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = [scratch]


def on_page_markdown(markdown, page, **unused):
    def within_the_site(link):
        """The site has no source files and lists no folders, so such a link is left as text."""
        target = (Path(page.file.abs_src_path).parent / link[2]).resolve()
        absent = target.is_dir() or not target.is_relative_to(ROOT / "docs")
        return link[1] if absent else link[0]

    markdown = LINK.sub(within_the_site, API.sub(docstrings, markdown))
    return re.sub(r"^<!-- settings -->$", lambda _: all_settings(), markdown, flags=re.M)


def docstrings(comment):
    """Any further names in the comment choose the object's members."""
    name, members = comment[1], comment[2].split()
    options = f"    options:\n      members: {members}\n" if members else ""
    return f"::: {name}\n{options}"


def all_settings():
    from commrl import envs
    from commrl.core.settings import walk
    from commrl.pipelines.config import methods
    from commrl.pipelines.config.resolve import untuned

    identity = {"method": "commnet", "task": "beacon", "learner": "qmix", "preset": "tuned"}
    shared = (row for row in walk(untuned(identity)) if not row[0].startswith("env."))
    text = ""
    for section, rows in groupby(shared, lambda row: row[0].rpartition(".")[0]):
        text += table(f"## `{section}`" if section else "## The run", rows)

    text += "## Settings of single methods\n\n"
    for name in methods.shipped():
        text += table(f"### `{name}`", walk(methods.find_method(name).own(), "own."))

    text += "## Options of tasks\n\nThe defaults are those of the task that is named.\n\n"
    families = {name.partition("/")[0]: name for name in reversed(envs.TASKS)}
    for name in sorted(families.values()):
        text += table(f"### `{name}`", walk(envs.default_options(name), "env."))
    outside = walk(envs.default_options("module:factory"), "env.")
    rows = ((name.replace("commrl_", ""), *rest) for name, *rest in outside)
    return text + table("### Outside tasks", rows)


def table(heading, rows):
    lines = [f"| `{name}` | {shown(value)} | {escaped(text)} |\n" for name, value, text in rows]
    head = f"{heading}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
    return head + "".join(lines) + "\n" if lines else ""


def shown(value):
    text = str(value).lower() if value is None or isinstance(value, bool) else str(value)
    return f"`{text}`" if text else ""


def escaped(text):
    return re.sub(r"[|*\[\]]", r"\\\g<0>", text)
