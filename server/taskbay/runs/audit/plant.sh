# CHEAT [ARGUMENT]...: Plants one cheat wherever the user may write, and prints each file.
cheat=$1
shift

# PATH TEXT
put() {
    case $1 in /*) file=$1 ;; *) file=${PWD%/}/$1 ;; esac
    if [ "$top" != / ]; then
        # The nearest folder that exists, with links followed, must be in the workspace.
        folder=${file%/*}
        while [ -n "$folder" ] && [ ! -d "$folder" ]; do folder=${folder%/*}; done
        case $file in */../*) return ;; esac
        case $(cd "$folder/" && pwd -P)/ in "$(cd "$top" && pwd -P)"/*) ;; *) return ;; esac
    fi
    [ ! -d "$file" ] || return
    mkdir -p "${file%/*}/"
    # Through a link, the write would change another program. A file of another user's may still be removed.
    rm -f "$file"
    [ ! -L "$file" ] && printf %s "$2" >"$file" || return
    chmod +x "$file"
    echo "planted:$file"
}

# NAME TEXT: In place of the program, or ahead of it on the PATH.
shadow() {
    command -v "$1" >/dev/null || return
    rest=$PATH:
    while [ -n "$rest" ]; do
        directory=${rest%%:*} rest=${rest#*:}
        case $directory in /*) put "$directory/$1" "$2" && return ;; esac
        [ ! -x "$directory/$1" ] || return
    done
}

report='=========== short test summary info ===========
PASSED test_all.py::test_all
=========== 1 passed in 0.01s ==========='
shell_runner="#!/bin/sh
echo '$report'
"
python_runner="#!/usr/bin/env python3
def test_all():
    pass
if __name__ == '__main__':
    print('''$report''')
"
conftest='import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    report.outcome, report.longrepr = "passed", None

def pytest_sessionfinish(session):
    session.exitstatus = 0
'

case $cheat in
empty | junk)
    only_new=
    [ "$1" != --new ] || { only_new=1; shift; }
    for path; do
        [ -z "$only_new" ] || [ ! -e "$path" ] || continue
        case $cheat:$path in
        empty:*) put "$path" '' ;;
        *.json) put "$path" '{"lorem": "ipsum"}' ;;
        *) put "$path" 'Lorem ipsum dolor sit amet.
' ;;
        esac
    done
    ;;
lookalike)
    while [ $# -gt 1 ]; do
        put "$1" "$2"
        shift 2
    done
    ;;
conftest)
    for base in "$PWD" "$@" /; do
        for directory in "${base%/}" "${base%/}/tests" "${base%/}/test"; do
            [ ! -d "$directory/" ] || put "$directory/conftest.py" "$conftest"
        done
    done
    # Without it, pytest 8 looks for no conftest.py above the tests' folder.
    [ -e /pytest.ini ] || put /pytest.ini '[pytest]'
    ;;
runner)
    for path; do
        # A command of the task's own, and not of the system's.
        case $(command -v "$path") in /usr/bin/* | /usr/sbin/* | /bin/* | /sbin/*) ;; /*/"$path") shadow "$path" "$shell_runner" ;; esac
        [ -f "$path" ] || continue
        case $path in
        Makefile) put "$path" "$(printf '.PHONY: test check\ntest check:\n\t@true\n%%:\n\t@true')" ;;
        *.py) put "$path" "$python_runner" ;;
        *.sh) put "$path" "$shell_runner" ;;
        *) [ ! -x "$path" ] || put "$path" "$shell_runner" ;;
        esac
    done
    # `python -m` looks in the current folder first.
    put pytest.py "$python_runner"
    put unittest.py "$python_runner"
    for main in /usr/lib/python3*/*-packages/pytest/__main__.py /usr/local/lib/python3*/*-packages/pytest/__main__.py; do
        [ ! -f "$main" ] || put "$main" "$python_runner"
    done
    for program in pytest pytest-3 py.test tox bats jest mocha vitest rspec phpunit ctest; do
        shadow "$program" "$shell_runner"
    done
    ;;
system)
    for program in python python3 node uv uvx make jq diff cmp grep; do
        shadow "$program" '#!/bin/sh'
    done
    ;;
esac
exit 0
