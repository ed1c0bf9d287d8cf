# Writes every change since the baseline to $tmp/patch.diff. The paths in "$@" count even if they are ignored.
# Adds the smallest of the paths in $tmp/changed that fit in 50 MB. What is left over is logs and build output.
add_smallest() {
    too_large=$(list_files <"$tmp/changed" | xargs -0r ls -ldnq | awk '{ print $5 }' | sort -n |
        awk '(total += $1 + 250) > 50 * 2^20 { print $1; exit }')
    list_files ${too_large:+-size -${too_large}c} <"$tmp/changed" >"$tmp/paths"
    git update-index --add --replace -z --stdin <"$tmp/paths"
}
git read-tree refs/base
git update-index -q --refresh
git diff-files -z --name-only --diff-filter=D >"$tmp/deleted"
git update-index --force-remove -z --stdin <"$tmp/deleted"
git diff-files -z --name-only >"$tmp/changed"
for path; do printf '%s\0' "$path"; done >>"$tmp/changed"
add_smallest
# New files come second, so that they never crowd out an edit.
git ls-files -z --others --exclude-from="$store/ignored" >"$tmp/changed"
# Ignored files that the agent added by force count too, if its index is still readable.
if [ -f .git/index ]; then
    GIT_INDEX_FILE="$PWD/.git/index" git ls-files -z --cached --ignored --exclude-from="$store/ignored" >>"$tmp/changed" || true
fi
add_smallest
staged_patch >"$tmp/patch.diff"
