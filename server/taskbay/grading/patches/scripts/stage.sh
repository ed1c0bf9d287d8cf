# Tries $tmp/$name.diff on the baseline, and lists what it would change in $tmp/$name.changes.
# The work tree is not touched. There is no fuzz, which could put a hunk in the wrong place.
applies_to() {
    start=$1
    git read-tree "$start" || exit 1
    for leniency in "" "--recount --ignore-space-change"; do
        git apply --cached --whitespace=nowarn $reverse $leniency "$tmp/$name.diff" && return
        [ $? -le 128 ] || exit 1 # Git was killed.
    done
    return 1
}
tree_of() { git read-tree --empty && git update-index -z --index-info <"$store/$1" && git write-tree --missing-ok; }
changes="git --literal-pathspecs diff-index --cached -z --no-abbrev --no-renames"

if applies_to refs/base; then
    $changes --raw refs/base
# Another harness's `git diff` starts at the image's commit or index, and so repeats the image's own edits.
elif [ -f "$store/committed" ] && { applies_to "$(tree_of committed)" || applies_to "$(tree_of staged)"; } 2>/dev/null; then
    $changes --name-only "$start" >"$tmp/touched"
    xargs -0r $changes --raw refs/base -- <"$tmp/touched"
else
    exit 3
fi >"$tmp/$name.changes"
git read-tree refs/base
git ls-files -z --others --ignored --directory --exclude-from="$store/ignored" >"$tmp/installed"
