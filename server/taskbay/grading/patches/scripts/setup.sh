# Readies an image's repository. The paths in "$@" are deleted. Any failure must stop the episode from starting.
fail() { echo "$1" >&2 && exit 1; }
command -v git >/dev/null || fail "this task needs git, which the image does not have"
[ -n "$(ls -A)" ] || fail "the image has no repository at $workdir: set the option workdir"
# The local provider copies the workdir elsewhere, and all that is outside the copy is the host's.
isolated=
[ "$(pwd -P)" != "$(cd "$workdir" 2>/dev/null && pwd -P)" ] || isolated=yes

(eval "$checkout") || fail "the repository could not be brought to the task's starting point"
for path; do
    case "$isolated:$path" in :/*) fail "this task needs a sandbox with a file system of its own" ;; esac
    rm -rf -- "$path" || fail "a file that gives the answer away could not be deleted"
done
# Not `eval ... || fail`, which would switch off the scripts' `set -e`.
eval "$clean_history"
[ $? = 0 ] || fail "the repository's later history could not be removed"
[ -n "$isolated" ] || exit 0
eval "$record"
[ $? = 0 ] || fail "the repository's files could not be recorded"

# Images activate their environment in .bashrc, which only interactive shells read. This is for $BASH_ENV.
echo '[ -z "${TASKBAY_ACTIVATED:-}" ] || return 0; export TASKBAY_ACTIVATED=1' >"$activate"
for folder in /opt/miniconda3 /opt/conda; do
    [ ! -d "$folder/envs/testbed" ] ||
        echo "export PATH=$folder/envs/testbed/bin:$folder/bin:\$PATH CONDA_PREFIX=$folder/envs/testbed" >>"$activate"
done
[ ! -d .venv/bin ] || echo "export PATH='$PWD/.venv/bin':\$PATH" >>"$activate"
chmod a+rX "$activate" "${activate%/*}"
