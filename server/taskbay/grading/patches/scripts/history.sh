# Replaces each repository under the workdir with one that holds only HEAD's history and the tags on it.
# Building anew, instead of deleting what we can think of, leaves no ref, reflog, stash or stray object behind.
# With $new_root set, or with no repository, history becomes one commit of the work tree.
set -eu
export HOME=/nonexistent XDG_CONFIG_HOME=/nonexistent GIT_CONFIG_NOSYSTEM=1 LC_ALL=C
export GIT_NO_REPLACE_OBJECTS=1 GIT_GRAFT_FILE=/nonexistent
old() { git --git-dir=.git "$@"; }
fresh=.git.fresh
new() { git --git-dir=$fresh --work-tree=. "$@"; }

copy_history() {
    old for-each-ref --merged HEAD --format='create %(refname) %(objectname)' refs/tags >"$fresh/tags"
    head=$(old rev-parse --verify HEAD)
    { echo "$head" && cut -d' ' -f3 "$fresh/tags"; } |
        old pack-objects -q --revs --indexed-objects --window=0 "$fresh/objects/pack/pack" >/dev/null
    new update-ref --stdin <"$fresh/tags"
    if branch=$(old symbolic-ref -q HEAD); then
        new symbolic-ref HEAD "$branch"
        new update-ref HEAD "$head"
    else
        echo "$head" >"$fresh/HEAD"
    fi
    old ls-files -z --stage >"$fresh/entries"
    new update-index -z --index-info <"$fresh/entries"
    rm "$fresh/tags" "$fresh/entries"
}

commit_work_tree() {
    if [ -e .git ]; then old ls-files -z | new update-index --add --remove -z --stdin; fi
    printf '\n%s\n' __pycache__/ >>$fresh/info/exclude
    new add --all -- . ":!$fresh"
    new symbolic-ref HEAD refs/heads/main
    GIT_AUTHOR_DATE='2000-01-01T00:00:00Z' GIT_COMMITTER_DATE='2000-01-01T00:00:00Z' \
        new -c user.name=taskbay -c user.email=taskbay@example.invalid -c gc.auto=0 \
        commit --quiet --allow-empty --message='Initial commit'
}

copy_settings() {
    shared=$(old rev-parse --git-common-dir)
    [ ! -f "$shared/info/exclude" ] || cp "$shared/info/exclude" "$fresh/info/"
    [ ! -f "$shared/shallow" ] || [ -n "$new_root" ] || cp "$shared/shallow" "$fresh/"
    old config --local --get-regexp '^(user|submodule)\.|^core\.(filemode|autocrlf)$' | while read -r key value; do
        new config "$key" "${value:-true}"
    done
}

# The folders that the old repository keeps its objects in, which may lie anywhere.
list_stores() {
    shared=$(cd "$(old rev-parse --git-common-dir)" && pwd -P)
    [ ! -f "$shared/objects/info/alternates" ] || while IFS= read -r folder || [ -n "$folder" ]; do
        (cd "$shared/objects" && cd "$folder" && pwd -P) 2>/dev/null || true
    done <"$shared/objects/info/alternates"
    [ -d .git ] && [ ! -L .git ] || echo "$shared/objects"
}

rebuild() {
    git init --quiet --bare --template= $fresh
    mkdir $fresh/info
    new config core.bare false
    if [ -e .git ]; then
        copy_settings
        list_stores
    fi
    if [ -e .git ] && [ -z "$new_root" ]; then copy_history; else commit_work_tree; fi >&2
    rm -rf $fresh/logs
    chown -R "$(ls -ndL . | awk '{print $3 ":" $4}')" $fresh 2>/dev/null || true
    rm -rf .git
    mv $fresh .git
}

# Only a sandbox with a file system of its own may reach outside the workdir.
if [ -n "$isolated" ]; then
    top=$PWD
    until [ -e "$top/.git" ] || [ -z "$top" ]; do top=${top%/*}; done
    cd "${top:-.}"
fi
# Innermost first, as a submodule's objects lie in its parent's .git. Broken ones are test fixtures.
stores=$(
    set -e
    find . -name node_modules -prune -o -name .git -print -prune | sed 's/\.git$//' | sort -r | while IFS= read -r folder; do
        if [ "$folder" != ./ ] && git --git-dir="$folder.git" rev-parse -q --verify HEAD >/dev/null 2>&1; then
            (cd "$folder"; new_root=; rebuild)
        fi
    done
    rebuild
)
[ -z "$isolated" ] || printf '%s\n' "$stores" | while IFS= read -r folder; do
    case "$folder" in "$(pwd -P)"/.git/*) ;; */objects) rm -rf "$folder" ;; esac
done
