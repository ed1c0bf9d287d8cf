# Records the work tree and its ignore rules in $store, before the agent can change either.
(
    unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES
    git init --quiet --bare --template= "$store"
    : >"$tmp/tracked"
    if [ -d .git ]; then
        # Copying packed objects is far quicker than compressing the files again.
        echo 'HEAD^{tree}' | git --git-dir=.git pack-objects -q --revs --indexed-objects --window=0 "$store/objects/pack/pack" >/dev/null
        git --git-dir=.git ls-files -z >"$tmp/tracked"
        git --git-dir=.git ls-files -z --stage >"$store/staged"
        git --git-dir=.git ls-tree -z -r HEAD >"$store/committed"
    fi
)
export GIT_OBJECT_DIRECTORY="$store/objects"
unset GIT_ALTERNATE_OBJECT_DIRECTORIES
mkdir -p "$store/info"
echo '* -text !eol !crlf !diff !filter !ident !working-tree-encoding' >"$store/info/attributes"

# Every folder's rules in one file, parents first, as later rules win.
{
    awk 1 .git/info/exclude 2>/dev/null || true
    find . \( -name .git -o -name node_modules \) -prune -o -name .gitignore -type f -print |
        sed 's/\.gitignore$//' | sort | while IFS= read -r folder; do
        folder=$(printf %s "${folder#.}" | sed 's/[][*?\\]/\\&/g') awk '
            { sub(/\r$/, "") }
            /^(#| *$)/ { next }
            {
                negation = sub(/^!/, "") ? "!" : ""
                depth = /\/.*[^ ]/ ? "" : "**/"
                sub(/^\//, "")
                print negation ENVIRON["folder"] depth $0
            }' <"$folder.gitignore"
    done
    printf '%s\n' __pycache__/ '*.py[co]' '*.egg-info/' '.*_cache/' .hypothesis/ .tox/ .venv/ /venv/ node_modules/
} >"$store/ignored"

git ls-files -z --others --exclude-from="$store/ignored" >"$tmp/untracked"
cat "$tmp/tracked" "$tmp/untracked" | list_files >"$tmp/paths"
git update-index --add --replace -z --stdin <"$tmp/paths"
git update-ref refs/base "$(git write-tree)"
chmod -R a+rX "$store"
rm -r "$tmp"
