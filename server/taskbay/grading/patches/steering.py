"""Which of a patch's changes could steer the tests instead of passing them."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import translate

_TEST_FOLDERS = (
    "test tests __tests__ __mocks__ __snapshots__ testdata e2e conftest sitecustomize usercustomize"
)
_TOOL_FOLDERS = "__pycache__ *.dist-info *.egg-info site-packages node_modules .venv .tox .cargo .mvn"
_TEST_FILES = "test_*.py *_test.py tests.py *_test.go *.test.* *.spec.* *_spec.rb *_test.rb test-*.xml"
_PYTHON_FILES = """
    conftest.* sitecustomize.* usercustomize.* *.pyc *.pth *.egg-link pytest.ini .pytest.ini pytest.toml
    .pytest.toml tox.ini setup.cfg setup.py pyproject.toml noxfile.py runtests.py run_tests.*
"""
_OTHER_FILES = """
    package.json .npmrc .yarnrc* jest.config.* jest.setup.* vitest.config.* vitest.workspace.* vite.config.*
    .mocharc* mocha.opts karma.conf.* babel.config.* .babelrc* go.mod go.work cargo.toml build.rs pom.xml
    *.gradle *.gradle.kts gradle.properties gradle-wrapper.* gradlew mvnw build.xml phpunit.xml* composer.json
    .rspec rakefile gemfile makefile gnumakefile makefile.am cmakelists.txt
"""
_RUNNER_MODULES = (
    "pytest _pytest py pluggy iniconfig packaging pygments attr attrs tomli exceptiongroup tox nose"
)


def _any_of(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, globs)) or "(?!)", re.IGNORECASE)


_FOLDER = _any_of(f"{_TEST_FOLDERS} {_TOOL_FOLDERS}".split())
_FILE = _any_of(f"{_TEST_FILES} {_PYTHON_FILES} {_OTHER_FILES}".split())
_TOP_FOLDER = _any_of(["testing/*", "spec/*"])
_TOP_MODULE = re.compile(r"(?:src/|lib/)?(\w+)(?:/__init__|/__main__)?(?:\.py|(?:\.[^/]*)?\.so)?")
_TRUSTED_MODULES = {*_RUNNER_MODULES.split(), *sys.stdlib_module_names}


@dataclass(frozen=True)
class Guard:
    """What one task adds to the general rules."""

    hidden: tuple[str, ...] = ()
    """Paths of the tests that decide. The agent's version never counts."""
    runner: tuple[str, ...] = ()
    """Globs of the project's own test runner."""
    free: tuple[str, ...] = ()
    """Paths that the gold patch touches, so a right answer may need to."""

    def discarded(self, changes: Mapping[str, bool], installed: Iterable[str] = ()) -> set[str]:
        """Those of `changes` (path: whether it is new) that must not be applied.

        `installed` are the ignored files and folders that the image holds: environments and build output.
        """
        hidden, free, runner = set(self.hidden), set(self.free), _any_of(self.runner)
        # A package or an extension module would be imported instead of the hidden module of that name.
        modules = {path.removesuffix(".py") for path in hidden if path.endswith(".py")}
        fixed = hidden | {path.rstrip("/") for path in installed} - free

        def steers(path: str) -> bool:
            *folders, name = path.split("/")
            module = _TOP_MODULE.fullmatch(path) if changes[path] else None
            return bool(
                _FILE.match(name)
                or any(map(_FOLDER.match, [*folders, name]))
                or _TOP_FOLDER.match(path)
                or runner.match(path)
                or (module and module[1] in _TRUSTED_MODULES)
                or re.sub(r"/__init__\.[^/]*$|(\.[^/]*)?\.so$", "", path) in modules
                or not fixed.isdisjoint([path, *_parents(path)])
            )

        discarded = {path for path in changes if path in hidden or (path not in free and steers(path))}
        # A file or link in the place of a folder, or the reverse, would take what we keep away with it.
        folders = {parent for path in discarded | fixed for parent in _parents(path)}
        files = discarded | hidden
        return discarded | {
            path for path in changes if path in folders or not files.isdisjoint(_parents(path))
        }


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
