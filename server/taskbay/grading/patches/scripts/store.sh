# Points git at an index of its own in $tmp, and at our own repository in $store, whose `refs/base` is the
# work tree as the agent found it. Nothing in .git, in a git config or in .gitattributes has a say.
set -eu
mkdir -p "$tmp/objects"
export HOME=/nonexistent XDG_CONFIG_HOME=/nonexistent GIT_CONFIG_NOSYSTEM=1 LC_ALL=C
export GIT_DIR="$store" GIT_WORK_TREE="$PWD" GIT_INDEX_FILE="$tmp/index"
export GIT_OBJECT_DIRECTORY="$tmp/objects" GIT_ALTERNATE_OBJECT_DIRECTORIES="$store/objects"

# The files and links at the paths on stdin that pass find's tests in "$@". A missing path has none.
# A folder is a nested repository, whose files count like any others.
list_files() {
    xargs -0r printf './%s\0' | tests="$*" xargs -0r sh -c \
        'find "$@" -name .git -prune -o \( -type f -o -type l \) $tests -print0 2>/dev/null; [ $? -le 1 ]' sh
}

staged_patch() {
    git diff-index --cached --patch --binary --full-index --no-renames refs/base
}
